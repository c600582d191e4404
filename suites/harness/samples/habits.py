"""What people expect of pytest, in ranked tests. Each name says how the test should end."""

import logging
import os
import random
import subprocess
import sys
import threading
import types
import unittest
import warnings

import numpy
import pytest
import torch
import torch.distributed as dist

import rankwise

ranked = pytest.mark.ranks(2)
settings = types.SimpleNamespace(value="original")
PYTEST_PID = int(os.environ.setdefault("PYTEST_PID", str(os.getpid())))


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def note(line):
    with open("journal.txt", "a") as journal:
        print(line, file=journal)


# It comes first, as pytest-rerunfailures 14 never tears down the fixtures that a rerun finds.
@ranked
@pytest.mark.flaky(reruns=1)
def test_passed_on_the_rerun(rank):
    flag = f"tried-{dist.get_backend()}"
    if rank == 1 and not os.path.exists(flag):
        open(flag, "w").close()
        os._exit(3)


@pytest.fixture(scope="session")
def ordinary():
    note("ordinary up")
    yield
    note("ordinary down")


def test_passed_ordinary_before(ordinary):
    assert not dist.is_initialized()


@ranked
@pytest.mark.parametrize("value", [threading.Lock(), (n for n in "ab")], ids=["lock", "generator"])
def test_passed_unpicklable(value):
    assert len(set(gathered(type(value).__name__))) == 1


@pytest.fixture(scope="session")
def of_session(rank, world_size):
    return gathered(rank)


@pytest.fixture(scope="module")
def of_module(rank, of_session, rank_device):
    yield [rank, *of_session]
    dist.barrier()


@ranked
class TestScopes:
    @pytest.fixture(autouse=True)
    def remember(self, rank, of_module):
        self.mine = rank
        dist.barrier()
        yield
        assert gathered(self.mine) == [0, 1]

    def test_passed_fixtures_of_every_scope(self, rank, of_module):
        dist.barrier()
        assert (self.mine, of_module) == (rank, [rank, 0, 1])


@pytest.fixture(scope="module")
def port():
    note(f"port in pytest: {os.getpid() == PYTEST_PID}")
    return 1234


@pytest.fixture(scope="module")
@rankwise.once
def server(port):
    note("server up")
    yield {"port": port, "pid": os.getpid()}
    note("server down")


@pytest.mark.ranks(1, 2)
def test_passed_once(server):
    assert server == {"port": 1234, "pid": PYTEST_PID}


@pytest.fixture
@rankwise.once
def unsendable():
    return threading.Lock()


@ranked
def test_setup_error_once_cannot_be_pickled(unsendable):
    raise AssertionError("never runs")


@ranked
def test_passed_monkeypatch(rank, monkeypatch, tmp_path):
    monkeypatch.setattr(settings, "value", rank)
    monkeypatch.setenv("HABIT", str(rank))
    monkeypatch.chdir(tmp_path)
    dist.barrier()
    assert (settings.value, os.environ["HABIT"], os.getcwd()) == (rank, str(rank), str(tmp_path))


@ranked
def test_passed_capsys(rank, capsys):
    print("before", rank)
    dist.barrier()
    print("after", rank)
    assert capsys.readouterr().out == f"before {rank}\nafter {rank}\n"


@ranked
def test_passed_capfd(rank, capfd):
    os.write(1, b"%d" % rank)
    dist.barrier()
    assert capfd.readouterr().out == str(rank)


@ranked
def test_passed_caplog(rank, caplog):
    with caplog.at_level(logging.INFO, "habits"):
        dist.barrier()
        logging.getLogger("habits").info("from %d", rank)
        dist.barrier()
    assert caplog.messages == [f"from {rank}"]


@ranked
def test_passed_raises_and_warns(rank):
    with pytest.warns(UserWarning, match=f"rank {rank}") as caught, pytest.raises(KeyError):
        dist.barrier()
        warnings.warn(f"rank {rank}", stacklevel=1)
        dist.barrier()
        raise KeyError
    assert len(caught) == 1


@ranked
def test_passed_warning_in_the_summary():
    warnings.warn("seen by every rank", FutureWarning, stacklevel=1)


@ranked
def test_failed_warning_as_error(rank):
    if rank == 1:
        warnings.warn("turned into an error", ResourceWarning, stacklevel=1)


@ranked
def test_passed_folders(rank, tmp_path, shared_tmp_path):
    assert len(set(gathered(tmp_path))) == 2
    assert list(tmp_path.iterdir()) == []
    (shared_tmp_path / str(rank)).touch()
    dist.barrier()
    assert sorted(path.name for path in shared_tmp_path.iterdir()) == ["0", "1"]


@ranked
def test_passed_seeds(record_property):
    draws = gathered((torch.rand(1).item(), random.random(), numpy.random.rand()))
    assert all(mine != theirs for mine, theirs in zip(*draws, strict=True))
    record_property("draws", draws)


@ranked
def test_passed_environment(rank):
    names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"
    dist.barrier()
    assert [os.environ.get(name) for name in names] == [str(rank), str(rank), "2", None]
    assert torch.get_num_threads() == 1


@ranked
def test_failed_with_output(rank):
    print("from every rank")
    print(f"\x00\x1b[31m only from {rank}", file=sys.stderr)
    subprocess.run(["echo", "from a child"], check=True)
    logging.getLogger("habits").warning("logged")
    dist.barrier()
    pytest.fail("on purpose \x07")


@ranked
@pytest.mark.skip(reason="by marker")
def test_skipped_by_marker():
    raise AssertionError("never runs")


@ranked
@pytest.mark.skipif(True, reason="by condition")
def test_skipped_by_condition():
    raise AssertionError("never runs")


@ranked
@pytest.mark.xfail(strict=True, raises=KeyError)
def test_xfailed_on_one_rank(rank):
    if rank == 1:
        raise KeyError
    dist.barrier()


@ranked
@pytest.mark.xfail(strict=True)
def test_xfailed_while_the_other_passes(rank):
    assert rank == 0


@ranked
@pytest.mark.xfail(raises=KeyError)
def test_failed_with_another_error_than_expected(rank):
    raise [KeyError, ValueError][rank]


@ranked
@pytest.mark.xfail(strict=True)
def test_failed_strict_xpass():
    dist.barrier()


@ranked
@pytest.mark.xfail
def test_xpassed():
    dist.barrier()


@ranked
def test_xfailed_by_call(rank):
    if rank == 0:
        pytest.xfail("known")
    dist.barrier()


if hasattr(pytest, "Subtests"):

    @ranked
    def test_failed_subtest(rank, subtests):
        for step in range(3):
            with subtests.test(step=step):
                dist.barrier()
                assert (step, rank) != (1, 1)


@pytest.fixture
def bad_setup(rank):
    assert rank == 0


@ranked
def test_setup_error(bad_setup):
    dist.barrier()


@pytest.fixture
def bad_teardown(rank):
    yield
    assert rank == 0


@ranked
def test_passed_then_teardown_error(bad_teardown):
    dist.barrier()


@ranked
def test_failed_then_teardown_error(bad_teardown):
    raise KeyError


@ranked
@pytest.mark.filterwarnings("error:async def functions")  # before 8.4, pytest warns and skips
async def test_failed_coroutine():
    pass


def hide(test):
    def hidden():
        return test()

    return hidden


@ranked
@hide
def test_failed_hidden_generator():
    yield


@pytest.mark.parametrize("case", [pytest.param(1, marks=pytest.mark.ranks(2))])
def test_setup_error_marker_on_a_parameter(case):
    raise AssertionError("never runs")


def test_setup_error_no_marker(rank):
    raise AssertionError("never runs")


@ranked
@pytest.mark.timeout(2, func_only=True)
def test_failed_by_pytest_timeout(rank):
    dist.barrier()
    while rank == 1:
        pass


@pytest.mark.ranks(2, timeout=20)
def test_failed_by_a_deadlock(rank):
    dist.recv(torch.ones(1), 1 - rank)


def only_ranks_run_this():
    return "covered"


@ranked
def test_passed_coverage(rank):
    if rank == 1:
        assert only_ranks_run_this() == "covered"


class TestCase(rankwise.RankTestCase):
    ranks = 2

    @classmethod
    def setUpClass(cls):
        cls.size = dist.get_world_size()

    def setUp(self):
        self.everyone = gathered(self.rank)

    def tearDown(self):
        dist.barrier()

    def test_passed_set_up_in_each_rank(self):
        self.assertEqual((self.everyone, self.size, self.world_size), ([0, 1], 2, 2))
        self.assertExpectedInline(str(self.rank_device), """cpu""")

    def test_failed_on_one_rank(self):
        self.assertEqual(self.rank, 0)
        gathered(self.rank)

    def test_skipped_on_one_rank(self):
        if self.rank == 1:
            self.skipTest("not here")
        gathered(self.rank)

    @unittest.expectedFailure
    def test_xfailed_on_one_rank(self):
        self.assertEqual(self.rank, 0)

    def test_passed_then_teardown_error(self):
        self.addCleanup(self.assertEqual, self.rank, 0)

    def test_passed_with_its_own_clean_up(self):
        self.addCleanup(self.everyone.clear)
        self.doCleanups()
        self.check(self.everyone)

    def check(self, emptied):  # which is also the name of a setting
        self.assertEqual((emptied, self.device), ([], f"device {self.rank}"))

    @property
    def device(self):
        return f"device {self.rank}"

    async def test_failed_coroutine(self):
        pass


def test_passed_ordinary_after(ordinary):
    assert settings.value == "original"
    assert "HABIT" not in os.environ
