"""Each test records the process that it ran in."""

import os
import threading
import time

import pytest
import torch
import torch.distributed as dist

import rankwise

pytestmark = pytest.mark.ranks(1, 2)


def note(line):
    if dist.get_rank() == 0:
        with open(f"journal-{dist.get_backend()}-{dist.get_world_size()}", "a") as journal:
            print(line, file=journal)


@pytest.fixture(scope="module")
def wide():
    note("module up")
    torch.rand(1)
    yield
    dist.barrier()
    note("module down")


@pytest.fixture(scope="class")
def narrower():
    note("class up")
    yield
    note("class down")


@pytest.fixture(autouse=True)
def where(rank, wide, record_property, tmp_path):
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "used").touch()
    if rank == 0:
        record_property("pid", os.getpid())
        record_property("draw", torch.rand(1).item())


class TestFirst:
    def test_a(self, narrower):
        dist.barrier()

    def test_b(self, narrower):
        with rankwise.calls() as calls:
            dist.barrier()
        assert str(calls) == "barrier"


def test_fails(rank):
    dist.barrier()
    dist.all_reduce(torch.ones(1 + rank))
    raise KeyError


def test_after_a_failure():
    pytest.skip("on purpose")


def test_after_a_skip():
    dist.all_reduce(torch.ones(1), async_op=True)


def test_after_unwaited_work():
    threading.Thread(target=lambda: time.sleep(600), daemon=True).start()


def test_after_a_leaked_thread():
    dist.barrier()


def test_last():
    dist.barrier()
