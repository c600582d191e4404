"""Tests that inject faults. `test_inject.py` says what must come of each."""

import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import rankwise

both = pytest.mark.ranks(2, backend=["gloo", "threads"], timeout=120)
on_gloo = pytest.mark.ranks(2, backend="gloo", timeout=120)
alone = pytest.mark.ranks(1, backend="threads")


def save(root, step):
    folder = root / f"step{step}"
    folder.mkdir(exist_ok=True)
    torch.save(step, folder / f"{dist.get_rank()}.pt")
    dist.barrier()
    if dist.get_rank() == 0:
        (folder / "done").touch()
    dist.barrier()


def resume(root, careful):
    folders = [each for each in root.glob("step*") if not careful or (each / "done").exists()]
    return torch.load(max(folders) / f"{dist.get_rank()}.pt")


def save_twice(root, attempt, careful, fault, **narrowing):
    if attempt == 0:
        save(root, 1)
        with rankwise.inject(fault, **narrowing):
            save(root, 2)
    assert resume(root, careful) in (1, 2)


@both
def test_torn_save(shared_tmp_path, rank_attempt):
    print(f"attempt {rank_attempt}")
    save_twice(shared_tmp_path, rank_attempt, False, "kill", rank=1, at=range(3, 99))


@both
def test_careful_save(shared_tmp_path, tmp_path, rank_attempt):
    assert os.environ["TORCHELASTIC_RESTART_COUNT"] == str(rank_attempt)
    save_twice(shared_tmp_path, rank_attempt, True, "kill", rank=0, at=[3, 6])


@both
def test_dies_of_an_error(shared_tmp_path, rank_attempt):
    save_twice(shared_tmp_path, rank_attempt, True, "error", rank=1, at=[3, 4])


@on_gloo
def test_swallows_an_error(shared_tmp_path, rank):
    file = shared_tmp_path / f"{rank}.txt"
    with rankwise.inject("error", rank=1, at=2):
        try:
            file.write_text("1")
        except OSError as error:
            print(error)
        int(file.read_text())


@both
def test_looks_then_deletes(shared_tmp_path, rank):
    stale = shared_tmp_path / "stale"
    if rank == 0:
        stale.touch()
    dist.barrier()
    with rankwise.inject("delay", seconds=2):
        time.sleep(0.5 * rank)
        if stale.exists():
            stale.unlink()


@pytest.mark.ranks(3, backend="gloo")
@pytest.mark.parametrize("fault", ["kill", "error"])
def test_handlers_finish_down_a_chain(shared_tmp_path, rank, rank_attempt, fault):
    """Rank 2 waits for rank 1, which waits for rank 0."""

    def save_slowly():
        time.sleep(0.3)
        (shared_tmp_path / f"rescued{rank}").touch()

    if rank_attempt == 1:
        assert sorted(os.listdir(shared_tmp_path)) == ["rescued1", "rescued2"]
        return
    try:
        with rankwise.inject(fault, rank=0):
            if rank > 0:
                dist.recv(torch.ones(1), rank - 1)
            if rank < 2:
                dist.send(torch.ones(1), rank + 1)
    except RuntimeError:
        if rank > 0:
            threading.Thread(target=save_slowly).start()
        raise


@on_gloo
@pytest.mark.parametrize("handler", ["asserts", "crashes"])
def test_bad_handler(handler):
    try:
        with rankwise.inject("kill", rank=1):
            dist.barrier()
    except RuntimeError:
        assert handler != "asserts"
        os.kill(os.getpid(), signal.SIGKILL)


@on_gloo
def test_hangs_after_the_restart(rank, rank_attempt):
    with rankwise.inject("kill", rank=1):
        if rank_attempt == 0 or rank == 0:
            dist.barrier()


@pytest.mark.ranks(2, backend="gloo", init=False)
def test_own_group_and_ddp():
    dist.init_process_group("gloo")
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    with rankwise.inject("kill", rank=0):
        model(torch.ones(1, 2)).sum().backward()


class TestCase(rankwise.RankTestCase):
    ranks = 2
    backend = "gloo"

    def test_restarts(self):
        with rankwise.inject("kill", rank=1):
            dist.barrier()
        self.assertEqual(self.rank_attempt, 0)

    def test_survives(self):
        with rankwise.inject("error", rank=1):
            dist.barrier()


def note_process(name):
    with open("processes.log", "a") as file:
        print(name, os.getpid(), file=file)


def delayed_barrier():
    with rankwise.inject("delay", seconds=0.001):
        dist.barrier()


@alone
@pytest.mark.parametrize("name", ["plain", "hidden", "plain_again"])
def test_among_reused_ranks(name):
    note_process(name)
    if name == "hidden":
        delayed_barrier()


@alone
def test_beside_reused_ranks(rank_attempt):
    note_process("evident")
    delayed_barrier()


@alone
def test_no_point():
    with rankwise.inject("kill"):
        Path(__file__).read_text()


@alone
def test_no_with():
    rankwise.inject("kill")
    dist.barrier()


@alone
def test_past_the_end():
    with rankwise.inject("kill", at=2):
        dist.barrier()
