"""What the tests do. PROGRAM, TESTS and RANKS in the environment say which, and how many."""

import ctypes
import os
import resource
import time

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

RANKS = int(os.environ.get("RANKS", "2"))


def all_reduce(rank):
    dist.all_reduce(total := torch.ones(4))
    assert total.tolist() == [RANKS] * 4


def weighed_all_reduce(rank):
    all_reduce(rank)
    with open(os.environ["STOPWATCH"], "a") as file:
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, "kB", file=file)


def ddp_step(rank):
    all_reduce(rank)
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    model(torch.full((1, 4), float(rank))).sum().backward()
    assert model.module.weight.grad.unique().tolist() == [(RANKS - 1) / 2]


def asserts_while_the_other_waits(rank):
    assert rank == 0
    dist.barrier()


def returns_before_a_collective(rank):
    if rank == 0:
        dist.all_reduce(torch.ones(4))


def all_reduce_against_broadcast(rank):
    dist.broadcast(torch.ones(4), 0) if rank else dist.all_reduce(torch.ones(4))


def shapes_differ(rank):
    dist.all_reduce(torch.ones(4 + 4 * rank))


def float32_against_int32(rank):
    dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank else torch.float32))


def sum_against_max(rank):
    dist.all_reduce(torch.ones(4), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)


def both_receive_first(rank):
    dist.recv(torch.ones(4), 1 - rank)


def groups_in_opposite_order(rank):
    groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
    for group in reversed(groups) if rank else groups:
        dist.all_reduce(torch.ones(4), group=group)


def exits_with_0(rank):
    if rank == 1:
        os._exit(0)


def segfaults_at_the_end(rank):
    if rank == 1:
        ctypes.string_at(0)


def one_skips_and_one_fails(rank):
    if rank == 0:
        pytest.skip("on rank 0")
    raise ValueError("on rank 1")


def raises_is_unmet(rank):
    with pytest.raises(ZeroDivisionError):
        _ = 1 / rank


FAULTS = [
    *(asserts_while_the_other_waits, returns_before_a_collective, all_reduce_against_broadcast),
    *(shapes_differ, float32_against_int32, sum_against_max, both_receive_first),
    *(groups_in_opposite_order, exits_with_0, segfaults_at_the_end, one_skips_and_one_fails),
    raises_is_unmet,
]


def perform(rank):
    program = globals()[os.environ["PROGRAM"]]
    if program in FAULTS:
        dist.barrier()
        with open(os.environ["STOPWATCH"], "a") as file:
            print(time.time(), "fault", file=file)
    program(rank)


def with_tests(cls):
    """Give a class as many test methods as are wanted."""
    for number in range(int(os.environ["TESTS"])):

        def test(self):
            self.perform()

        test.__name__ = f"test_{number}"
        setattr(cls, test.__name__, test)
    return cls
