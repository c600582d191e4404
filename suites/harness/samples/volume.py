"""Ordinary tests measure the pytest process, and the template, around heavy ranked ones."""

import gc
import os
import sys
import tempfile
import tracemalloc
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

TESTS, CALLS = int(os.environ["TESTS"]), int(os.environ["CALLS"])
PYTEST = os.getpid()
HELD_BY_TEMPLATE = Path("held-by-template")


def note_what_the_template_holds():
    if os.getpid() != PYTEST:
        tracemalloc.start()
        HELD_BY_TEMPLATE.write_text(str(tracemalloc.get_traced_memory()[0]))


os.register_at_fork(after_in_parent=note_what_the_template_holds, after_in_child=tracemalloc.stop)


def usage(pid):
    status = dict(
        line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines()
    )
    return {
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
        "peak kB": int(status["VmHWM"].split()[0]),
    }


@pytest.fixture
def measure(record_property, tmp_path_factory):
    gc.collect()
    (template,) = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    folders = tempfile.gettempdir(), tmp_path_factory.getbasetemp()
    record_property("pytest", usage("self"))
    record_property("bytes in pytest", tracemalloc.get_traced_memory()[0])
    record_property("bytes in template", int(HELD_BY_TEMPLATE.read_text()))
    record_property("template", usage(template))
    record_property("files", sum(len(os.listdir(folder)) for folder in folders))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("ending", ["passes", "fails", "crashes"])
def test_warm_up(ending, rank):
    if ending == "crashes" and rank == 1:
        os._exit(0)
    assert ending != "fails"
    dist.barrier()


def test_before(measure):
    tracemalloc.start()  # the size of a process hides a leak that fills memory freed earlier
    assert not dist.is_initialized()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("number", range(TESTS))
def test_many(number, rank):
    if number % 20 == 0 and rank == 1:
        os._exit(0)
    dist.barrier()


def test_between(measure):
    tracemalloc.stop()
    assert not dist.is_initialized()


@pytest.mark.ranks(1)
def test_many_calls():
    tensor = torch.ones(1)
    for _ in range(CALLS):
        dist.all_reduce(tensor)


@pytest.mark.ranks(2)
def test_much_output(rank):
    print("first line")
    for _ in range(50):
        sys.stdout.write("x" * 1_000_000)
    print("\nlast line")
    assert rank == 0


def test_after(measure):
    assert not dist.is_initialized()
