"""Subclasses of torch's test cases, written for torch's launcher. Nothing here knows rankwise."""

import ctypes
import multiprocessing
import os
import sys
import time
import unittest
import warnings
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal import common_distributed
from torch.testing._internal.common_distributed import (
    TEST_SKIPS,
    DynamoDistributedMultiProcTestCase,
    MultiProcessTestCase,
    MultiThreadedTestCase,
    requires_gloo,
    requires_ucc,
    skip_if_lt_x_gpu,
)
from torch.testing._internal.common_utils import (
    SEED,
    instantiate_parametrized_tests,
    parametrize,
    skip_but_pass_in_sandcastle,
)
from torch.testing._internal.distributed._tensor.common_dtensor import (
    DTensorTestBase,
    LocalDTensorTestBase,
    with_comms,
)

common_distributed.TIMEOUT_OVERRIDE["test_endless"] = 0.5
IMPORTED_BY = os.getpid()


def note(what):
    with (Path(__file__).parent / "journal.txt").open("a") as file:
        print(what, file=file)


@pytest.fixture
def noted_fixture():
    note("fixture")
    yield
    note("fixture ended")


class Base(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def join(self):
        store = dist.FileStore(self.file_name, self.world_size)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.world_size)
        dist.barrier()


@instantiate_parametrized_tests
class Passes(Base):
    @requires_gloo()
    @parametrize("value", [1, 5])
    def test_sum(self, value):
        self.join()
        total = torch.tensor(value)
        dist.all_reduce(total)
        self.assertEqual(total.item(), 2 * value)
        print("summed on", self.rank)

    def test_forked_from_the_template(self):
        assert os.getpid() != IMPORTED_BY

    def test_every_rank_has_torchs_seed(self):
        expected = torch.rand(3, generator=torch.Generator().manual_seed(SEED))
        self.assertEqual(torch.rand(3), expected)

    def test_second_group(self):
        self.join()
        dist.destroy_process_group()
        self.file_name += "-second"
        self.join()
        Path(self.file_name).unlink(missing_ok=True)

    def test_exit_zero(self):
        sys.exit(0)

    def test_warning(self):
        warnings.warn("from a rank", UserWarning, stacklevel=1)

    def test_timeout_on_purpose(self):
        self.join()
        group = dist.new_group()
        expecting = self.assertRaises(RuntimeError) if self.rank == 0 else nullcontext()
        work = dist.all_reduce(torch.ones(1), group=group, async_op=True) if self.rank == 0 else 0
        with expecting:
            work and work.wait(timedelta(milliseconds=50))

    def test_peer_leaves_on_purpose(self):
        self.join()
        if self.rank == 0:
            with pytest.raises(RuntimeError, match="by peer"):
                dist.recv(torch.ones(1), 1)

    def test_failure_caught_by_try(self):
        self.join()
        if self.rank == 0:
            try:
                dist.all_reduce(torch.ones(1))
            except RuntimeError:
                return
            self.fail("rank 1 never joined")

    @unittest.expectedFailure
    def test_expected_failure(self):
        self.assertEqual(self.rank, 0)

    @pytest.mark.xfail(strict=True)
    def test_xfail(self):
        self.assertEqual(self.rank, 0)


class Skips(Base):
    @skip_if_lt_x_gpu(8)
    def test_too_few_gpus(self): ...

    def test_exit_code(self):
        self.join()
        if self.rank == 0:
            sys.exit(TEST_SKIPS["small_worldsize"].exit_code)
        dist.barrier()

    def test_in_the_rank(self):
        self.skipTest("the rank's own reason")

    @skip_but_pass_in_sandcastle("the decorator's reason")
    def test_decorated(self): ...

    @requires_ucc()
    def test_missing_backend(self): ...


class Fails(Base):
    def test_assertion(self):
        self.join()
        self.assertEqual(self.rank, 0, "only rank 0 gets past this")
        dist.barrier()

    def test_unmet_raises(self):
        with pytest.raises(ZeroDivisionError):
            1 / self.rank

    def test_segfault(self):
        if self.rank == 1:
            ctypes.string_at(0)

    def test_hard_exit(self):
        if self.rank == 1:
            os._exit(0)

    def test_exit_code(self):
        sys.exit(3 * self.rank)

    def test_dtypes_differ(self):
        self.join()
        with self.assertRaises(RuntimeError):
            torch.ones(2) @ torch.ones(3)
        try:
            dist.all_reduce(torch.ones(1, dtype=[torch.float32, torch.int32][self.rank]))
        except KeyError:
            pass
        except Exception:
            print("about to be raised again")
            raise

    def test_early_return(self):
        self.join()
        if self.rank == 0:
            dist.barrier()

    def test_one_skips_and_one_fails(self):
        if self.rank == 0:
            self.skipTest("rank 0 has nothing to do")
        self.fail()

    def test_subtest(self):
        for number in range(3):
            with self.subTest(number=number):
                self.assertLess(number + self.rank, 3)

    async def test_coroutine(self): ...

    def test_endless(self):
        while True:
            time.sleep(1)

    @unittest.expectedFailure
    def test_crash_is_no_expected_failure(self):
        if self.rank == 1:
            os._exit(1)

    @unittest.expectedFailure
    def test_unexpected_success(self): ...


@pytest.mark.usefixtures("noted_fixture")
class Phases(Base):
    @classmethod
    def setUpClass(cls):
        note("setUpClass")

    def setUp(self):
        MultiProcessTestCase.setUp(self)
        note("setUp")
        (Path(__file__).parent / "store.txt").write_text(self.file_name)
        self.world_size = 3
        os.environ["FROM_SET_UP"] = self.file_name
        os.environ["MASTER_PORT"] = "1"
        self._spawn_processes()
        os.environ["FROM_SET_UP"] = "too late"

    def tearDown(self):
        note("tearDown")
        del os.environ["FROM_SET_UP"], os.environ["MASTER_PORT"]
        super().tearDown()

    @classmethod
    def _run(cls, rank, test_name, file_name, pipe, **kwargs):
        self = cls(test_name)
        self.rank, self.file_name, self.world_size = rank, file_name, 3
        self.join()
        self.run_test(test_name, pipe)
        note("after run_test")
        sys.exit(0)

    def test_order(self):
        self.assertEqual(os.environ["FROM_SET_UP"], self.file_name)
        self.assertEqual(os.environ["MASTER_PORT"], "1")
        self.assertNotIn("RANK", os.environ)
        self.assertEqual(multiprocessing.get_start_method(), "spawn")


class OwnRunTest(Base):
    def run_test(self, test_name, parent_pipe):
        try:
            getattr(self, test_name)()
        except unittest.SkipTest:
            sys.exit(TEST_SKIPS["generic"].exit_code)
        except Exception as error:
            parent_pipe.send(repr(error))
            sys.exit(self.TEST_ERROR_EXIT_CODE)

    def test_skip(self):
        self.skipTest("the reason behind the exit code")

    def test_error(self):
        self.assertTrue({0: "only rank 0"}[self.rank])


class BrokenSetUp(Base):
    def setUp(self):
        super().setUp()
        raise OSError("no data set")

    def test_it(self):
        time.sleep(600)


class BrokenTearDown(Base):
    def tearDown(self):
        super().tearDown()
        raise OSError("still mounted")

    def test_it(self): ...


class NeverSpawns(Base):
    def setUp(self):
        MultiProcessTestCase.setUp(self)

    def test_it(self):
        self.fail()


class NoDevices(Base):
    world_size = 0

    def test_it(self):
        self.fail()


class Tensors(DTensorTestBase):
    world_size = 3
    device_type = "cpu"

    @with_comms
    def test_gather(self):
        whole = torch.rand(6)
        sharded = distribute_tensor(whole, self.build_device_mesh(), [Shard(0)])
        self.assertEqual(sharded.full_tensor(), whole)

    @with_comms
    def test_error(self):
        assert self.rank != 2


class Local(LocalDTensorTestBase):
    def test_runs_in_the_pytest_process(self):
        assert os.getpid() == IMPORTED_BY


class Dynamo(DynamoDistributedMultiProcTestCase):
    world_size = 2

    def test_it(self):
        self.assertEqual(os.environ["WORLD_SIZE"], "2")
        assert os.getpid() != IMPORTED_BY


class ForksItself(Base):
    """From here on, classes that stay on torch's launcher. They fork, as spawning takes seconds."""

    def _spawn_processes(self):
        self._start_processes(multiprocessing.get_context("fork").Process)

    def test_it(self):
        assert multiprocessing.parent_process()


class ReadsProcesses(ForksItself):
    def tearDown(self):
        self.assertEqual([process.exitcode for process in self.processes], [0, 0])
        super().tearDown()


class Threads(MultiThreadedTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_threads()

    def test_it(self):
        assert os.getpid() == IMPORTED_BY


class ExitsOnPurpose(Base):
    world_size = 1

    def setUp(self):
        super().setUp()
        self.special_return_code_checks = {self.test_it.__wrapped__: 7}

    def test_it(self):
        os._exit(7)
