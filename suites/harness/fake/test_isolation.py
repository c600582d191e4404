"""Each thread rank is its own. Process ranks run the same tests, as the oracle."""

import contextlib
import io
import logging
import os
import pickle
import random
import subprocess
import sys
import warnings
from unittest import mock

import cloudpickle
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import loss_parallel
from torch.nn.attention import SDPBackend, sdpa_kernel

import rankwise
from rankwise.fake.scheduler import DRIVER
from rankwise.fake.state import Environment
from rankwise.plugin import pytest_internals

on_both = pytest.mark.ranks(3, backend=["threads", "gloo"], only=True)

LOGGER = logging.getLogger("suites.isolation")
QUIET = logging.getLogger("suites.quiet")
CAUGHT_BEYOND_ROOT = pytest_internals.captures_loggers_that_do_not_propagate()

# How to read each setting, and how to change it.
SETTINGS = {
    "dtype": (torch.get_default_dtype, lambda: torch.set_default_dtype(torch.float64)),
    "device": (lambda: torch.empty(0).device, lambda: torch.set_default_device("meta")),
    "grad mode": (torch.is_grad_enabled, lambda: torch.set_grad_enabled(False)),
    "deterministic": (
        torch.are_deterministic_algorithms_enabled,
        lambda: torch._C._set_deterministic_algorithms(True),
    ),
    "precision": (
        torch.get_float32_matmul_precision,
        lambda: torch.set_float32_matmul_precision("medium"),
    ),
    "anomalies": (torch.is_anomaly_enabled, lambda: torch.set_anomaly_enabled(True)),
    "module hooks": (
        lambda: torch.nn.Identity()("input"),
        lambda: torch.nn.modules.module.register_module_forward_hook(lambda *_: "hooked"),
    ),
    "environment": (lambda: os.environ.get("OWN"), lambda: os.environ.update(OWN="yes")),
    "directory": (os.getcwd, lambda: os.chdir("/")),
    "path": (lambda: list(sys.path), lambda: sys.path.append("/nowhere")),
    "excepthook": (lambda: sys.excepthook, lambda: setattr(sys, "excepthook", print)),
    "stdin": (lambda: sys.stdin, lambda: setattr(sys, "stdin", io.StringIO())),
    "filters": (lambda: list(warnings.filters), lambda: warnings.filterwarnings("error", "own")),
    "level": (lambda: LOGGER.isEnabledFor(5), lambda: LOGGER.setLevel(5)),
    "handlers": (lambda: len(LOGGER.handlers), lambda: LOGGER.addHandler(logging.NullHandler())),
    "handlers, in place": (
        lambda: len(QUIET.handlers),
        lambda: QUIET.handlers.append(logging.NullHandler()),
    ),
    "propagation": (lambda: QUIET.propagate, lambda: setattr(QUIET, "propagate", False)),
    "removed variable": (
        lambda: os.environb.get(b"ROLE_NAME"),
        lambda: os.environ.pop("ROLE_NAME"),
    ),
    "root handlers": (
        lambda: len(logging.root.handlers),
        lambda: logging.root.addHandler(logging.NullHandler()),
    ),
}


def change_each_setting_on_rank_1():
    changed = []
    for name, (read, change) in SETTINGS.items():
        before = read()
        dist.barrier()
        if dist.get_rank() == 1:
            change()
        dist.barrier()
        if read() != before:
            changed.append(name)
    return changed


def draw_across_handovers():
    draws = []
    for count in (1, 2, 0, 3, 1):
        # After an odd count, both numpy and random keep a spare normal deviate.
        draws += np.random.randn(count).tolist() + torch.randn(count).tolist()
        draws += [random.gauss(0, 1) for _ in range(count)]
        dist.barrier()
    if dist.get_rank() == 1:
        np.random.set_bit_generator(np.random.PCG64(7))
    dist.barrier()
    return draws + np.random.randn(3).tolist()


def test_a_setting_changes_on_one_rank_alone():
    changed = rankwise.run(change_each_setting_on_rank_1, ranks=3, backend="threads")
    assert changed == [[], list(SETTINGS), []]


def test_random_numbers_are_those_of_process_ranks():
    expected = rankwise.run(draw_across_handovers, ranks=3, backend="gloo", seed=5)
    assert rankwise.run(draw_across_handovers, ranks=3, backend="threads", seed=5) == expected
    assert set(expected[0]).isdisjoint(expected[1])


@on_both
def test_a_child_process_gets_its_ranks_environment(rank, monkeypatch):
    if rank:
        monkeypatch.setenv("OWN", f"rank {rank}")
    dist.barrier()
    seen = subprocess.run(["sh", "-c", 'printf "$RANK,$OWN"'], capture_output=True, text=True)
    assert seen.stdout == (f"{rank},rank {rank}" if rank else "0,")


@on_both
def test_a_ranks_environment_can_be_pickled():
    assert pickle.loads(cloudpickle.dumps(os.environ)) == os.environ


def set_a_variable_during_a_handover():
    """As a helper thread may, at the first line after the next rank's variables are in place."""
    environment = Environment()
    environment.leave(DRIVER)
    drivers = os.environ._data

    def interrupt(frame, event, argument):
        if os.environ._data is not drivers:
            os.environ["MEANWHILE"] = "yes"
        return interrupt

    sys.settrace(interrupt)
    environment.enter(0)
    sys.settrace(None)
    assert os.environ["MEANWHILE"] == "yes"
    environment.leave(0)
    environment.enter(1)
    return subprocess.check_output("echo ${MEANWHILE-no}", shell=True)


def test_a_variable_that_is_set_during_a_handover_stays_with_one_rank():
    assert rankwise.run(set_a_variable_during_a_handover, ranks=1, backend="gloo") == [b"no\n"]


@on_both
def test_output_warnings_and_logs_are_caught_by_their_own_rank(rank, capsys, caplog):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        dist.barrier()
        warnings.warn("the same on every rank", stacklevel=1)
        print("printed by", rank)
        LOGGER.warning("logged by %d", rank)
        with contextlib.redirect_stderr(io.StringIO()) as redirected:
            dist.barrier()
            print(rank, file=sys.stderr)
            dist.barrier()

    assert [str(warning.message) for warning in caught] == ["the same on every rank"]
    assert capsys.readouterr().out == f"printed by {rank}\n"
    assert caplog.messages == [f"logged by {rank}"]
    assert redirected.getvalue() == f"{rank}\n"


@pytest.fixture
def cut_off_on_rank_1(rank):
    QUIET.propagate = rank != 1
    yield
    QUIET.propagate = True


@on_both
def test_a_logger_that_one_rank_cuts_off_from_the_root_is_caught_as_pytest_would(
    rank, cut_off_on_rank_1, caplog
):
    dist.barrier()
    QUIET.warning("logged by %d", rank)
    dist.barrier()
    caught = rank != 1 or CAUGHT_BEYOND_ROOT
    assert caplog.messages == ([f"logged by {rank}"] if caught else [])


@on_both
def test_a_handler_added_in_place_is_unseen_by_ranks_that_had_never_looked(rank):
    logger, own = logging.getLogger("suites.unread"), logging.NullHandler()
    if rank == 1:
        logger.handlers.append(own)
    dist.barrier()
    assert logger.handlers == ([own] if rank == 1 else [])
    logger.removeHandler(own)


@on_both
def test_handlers_that_were_mocked_are_the_ranks_own_afterwards(rank):
    logger, own = logging.getLogger("suites.mocked"), logging.NullHandler()
    with mock.patch.object(logger, "handlers", []) if rank == 1 else contextlib.nullcontext():
        dist.barrier()
    if rank == 1:
        logger.handlers.append(own)
    dist.barrier()
    assert logger.handlers == ([own] if rank == 1 else [])
    logger.removeHandler(own)


@pytest.fixture
def everyones_folders(rank, world_size, tmp_path):
    folders = [None] * world_size
    dist.all_gather_object(folders, tmp_path)
    yield folders
    total = torch.tensor(rank)
    dist.all_reduce(total)
    assert total == sum(range(world_size))


@on_both
def test_fixtures_are_set_up_and_torn_down_on_each_rank(rank, everyones_folders, tmp_path):
    assert everyones_folders[rank] == tmp_path
    assert len(set(everyones_folders)) == len(everyones_folders)


@pytest.mark.ranks(3, backend=["threads", "gloo"], device="sim")
def test_device_memory_counts_one_ranks_tensors(rank, world_size, rank_device):
    own = torch.ones(1024 * (rank + 1), device=rank_device)
    dist.all_reduce(own[:1024])
    dist.barrier()
    memory = rankwise.device_memory()
    assert memory.current == memory.peak == own.nbytes
    assert own[0] == world_size


@pytest.mark.ranks(4, backend=["threads", "gloo"], only=True)
def test_dtensor_plans_are_not_served_to_other_ranks():
    mesh = dist.init_device_mesh("cpu", (2, 2))
    whole = torch.arange(35.0).reshape(5, 7)
    # Split unevenly twice over, so the plan for gathering it depends on the rank.
    sharded = distribute_tensor(whole, mesh, [Shard(0), Shard(0)])
    assert torch.equal(sharded.full_tensor(), whole)
    assert (sharded * 2).device_mesh.get_coordinate() == mesh.get_coordinate()


@on_both
def test_a_rank_that_leaves_a_context_of_torch_does_not_end_it_for_the_others(rank):
    mesh = dist.init_device_mesh("cpu", (3,))
    logits, target = torch.arange(12.0).reshape(2, 6), torch.tensor([1, 4])
    sharded = distribute_tensor(logits, mesh, [Shard(1)])
    with loss_parallel():
        with sdpa_kernel(SDPBackend.MATH) if rank else contextlib.nullcontext():
            dist.barrier()
            assert torch.backends.cuda.flash_sdp_enabled() == (rank == 0)
            dist.barrier()
        loss = torch.nn.functional.cross_entropy(sharded, target).full_tensor()
    torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(logits, target))


@on_both
def test_comm_debug_mode_counts_one_ranks_calls():
    mesh = dist.init_device_mesh("cpu", (3,))
    sharded = distribute_tensor(torch.ones(6, 2), mesh, [Shard(0)])
    layer = torch.nn.Linear(2, 2)
    with CommDebugMode() as mode:
        dist.all_reduce(torch.ones(1))
        layer(sharded.redistribute(mesh, [Replicate()]).to_local())
    assert sorted(map(str, mode.get_comm_counts())) == [
        "c10d.allreduce_",
        "c10d_functional.all_gather_into_tensor",
    ]
    assert mode.get_total_counts() == 2


@pytest.mark.ranks(2, backend="threads", only=True)
def test_one_rank_at_a_time_can_profile(rank):
    for profiling in range(2):
        if rank == profiling:
            with torch.profiler.profile() as profile:
                torch.ones(2).cumsum(0)
                dist.barrier()
                dist.barrier()
            names = {event.name for event in profile.events()}
            assert "aten::cumsum" in names
            assert "aten::cumprod" not in names
        else:
            dist.barrier()
            torch.ones(2).cumprod(0)
            with pytest.raises(RuntimeError, match=f"rank {profiling} is profiling"):
                torch.profiler.profile().start()
            dist.barrier()
        dist.barrier()


@pytest.mark.ranks(2, backend=["threads", "gloo"], only=True)
def test_ranks_may_at_once_make_a_world_in_which_they_swap_numbers(rank, shared_tmp_path):
    dist.destroy_process_group()
    address = f"file://{shared_tmp_path}/store"
    sender = torch.tensor(rank)
    with rankwise.unchecked():
        dist.init_process_group("gloo", init_method=address, rank=1 - rank, world_size=2)
        dist.broadcast(sender, src=0)
    assert sender == 1
