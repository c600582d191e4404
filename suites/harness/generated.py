"""Seeded programs that are valid by construction, and the same with one call altered on one rank.

A program is a list of steps in one order for all ranks, each of which takes part in some. That
cannot deadlock.
"""

import asyncio
import random
import threading
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import rankwise

COLLECTIVES = ["all_reduce", "broadcast", "reduce", "all_gather", "scatter", "barrier"]
STEPS = [
    *["collective"] * 5,
    *["message", "fan_in", "any_then_named", "subgroup", "local_group", "handled_timeout"],
    *["unchecked", "other_worlds", "from_a_loop", "bare"],
]
# What can be altered in each kind of step.
ALTERATIONS = {
    "collective": ["dtype", "shape", "op", "leave", "transposed", "gaps", "sparse", "reduce_op"],
    "fan_in": ["dtype", "shorter"],
    "any_then_named": ["dtype", "shorter"],
    "bare": ["dtype", "reduce_op", "leave"],
}
ON_PROCESSES_ONLY = ("from_a_loop", "bare")


class Step(NamedTuple):
    kind: str
    one: int  # a sender, or the rank that acts alone
    other: int
    op: str = "all_reduce"
    in_subgroup: bool = False
    deferred: bool = False
    transposed: bool = False
    from_any: bool = False


class Program(NamedTuple):
    size: int
    steps: list
    target: int  # the step that a mutant alters, on the rank `one` of that step
    alteration: str

    @property
    def culprit(self):
        return self.steps[self.target].one

    @property
    def verdict(self):
        """What its mutant must get. A message that does not fit is the fault of both its ends."""
        step = self.steps[self.target]
        blamed = {step.one} if step.kind in ("collective", "bare") else {step.one, step.other}
        kind = "deadlock" if self.alteration == "leave" else "mismatch"
        return kind, ",".join(map(str, sorted(blamed)))


def draw(seed, on_processes):
    rng = random.Random(seed)
    size = rng.choice([3, 4])  # so that there is a majority against one rank

    def possible(kinds):
        return [kind for kind in kinds if on_processes or kind not in ON_PROCESSES_ONLY]

    def step():
        kind, pair = rng.choice(possible(STEPS)), rng.sample(range(size), 2)
        return Step(kind, *pair, rng.choice(COLLECTIVES), *(rng.random() < 0.4 for _ in range(4)))

    steps = [step() for _ in range(rng.randint(2, 8))]
    kind = rng.choice(possible(["collective", "collective", *ALTERATIONS]))
    alteration = rng.choice(ALTERATIONS[kind])
    op = rng.choice(COLLECTIVES[:3]) if alteration not in ("sparse", "reduce_op") else "all_reduce"
    deferred = alteration != "leave" and rng.random() < 0.4
    target = rng.randint(0, len(steps))
    steps.insert(target, Step(kind, *rng.sample(range(size), 2), op, deferred=deferred))
    return Program(size, steps, target, alteration)


class Left(Exception):
    """The altered rank leaves the test early."""


def perform(program, folder, mutant=False):
    performer = Performer(program.size, folder)
    with suppress(Left):
        for index, step in enumerate(program.steps):
            altered = mutant and index == program.target and performer.rank == step.one
            performer.how, performer.index = program.alteration if altered else None, index
            if index == program.target:
                performer.settle()  # else the culprit could abort before another rank gets there
            getattr(performer, step.kind)(step)
        performer.settle()


class Performer:
    """One rank's part. Each kind of step is a method."""

    def __init__(self, size, folder):
        self.rank, self.size, self.folder = dist.get_rank(), size, folder
        self.how = self.index = None
        self.members, self.group = list(range(size)), None
        self.works = []

    def settle(self):
        while self.works:
            self.works.pop(0).wait()
        dist.barrier()

    def data(self, rows=2, transposed=False):
        if self.how == "leave":
            raise Left
        columns = 3 + (self.how == "shape") - (self.how == "shorter")
        tensor = torch.ones(rows, columns, dtype=torch.int32 if self.how == "dtype" else None)
        if transposed or self.how == "transposed":
            return tensor.t().contiguous().t()
        if self.how == "gaps":
            return tensor.repeat(1, 2)[:, ::2]
        return tensor.to_sparse() if self.how == "sparse" else tensor

    def reduce_op(self):
        return dist.ReduceOp.MAX if self.how == "reduce_op" else dist.ReduceOp.SUM

    def collective(self, step):
        members = self.members if step.in_subgroup else range(self.size)
        if self.rank not in members:
            return
        data, root = self.data(transposed=step.transposed), members[-1]
        parts = [data.clone() for _ in members] if step.op in ("all_gather", "scatter") else None
        op = "barrier" if self.how == "op" else step.op
        arguments = {
            "all_reduce": [data, self.reduce_op()],
            "broadcast": [data, root],
            "reduce": [data, root],
            "all_gather": [parts, data],
            "scatter": [data, parts if self.rank == root else None, root],
            "barrier": [],
        }[op]
        group = self.group if step.in_subgroup else None
        work = getattr(dist, op)(*arguments, group=group, async_op=step.deferred)
        self.works += [work] if step.deferred else []

    def message(self, step):
        if self.rank == step.one:
            dist.send(self.data(), step.other, tag=self.index)
        elif self.rank == step.other:
            dist.recv(self.data(), None if step.from_any else step.one, tag=self.index)

    def fan_in(self, step):
        if self.rank != step.other:
            dist.send(self.data(), step.other, tag=self.index)
            return
        for work in [dist.irecv(self.data(), tag=self.index) for _ in range(self.size - 1)]:
            work.wait()

    def any_then_named(self, step):
        if self.rank == step.other:
            header = dist.irecv(torch.ones(1), tag=self.index)
            dist.barrier()
            body = dist.irecv(self.data(), step.one, tag=self.index)
            header.wait()
            body.wait()
            return
        if self.rank == step.one:
            dist.send(torch.ones(1), step.other, tag=self.index)
        dist.barrier()
        if self.rank == step.one:
            dist.send(self.data(), step.other, tag=self.index)

    def subgroup(self, step):
        self.members = sorted([step.one, step.other])
        self.group = dist.new_group(self.members)

    def local_group(self, step):
        """Torch names it by how many groups the rank has, so it needs a world where all agree."""
        if self.group is None:
            group = dist.new_group(list(range(self.size)), use_local_synchronization=True)
            dist.barrier(group)

    def handled_timeout(self, step):
        group = dist.new_group()
        if self.rank == 0:
            with pytest.raises(RuntimeError):
                dist.monitored_barrier(group, timeout=timedelta(milliseconds=60))

    def unchecked(self, step):
        with rankwise.unchecked(), suppress(RuntimeError):  # which only thread ranks raise
            if self.rank == step.one:
                dist.send(torch.ones(2), step.other, tag=self.index)
            elif self.rank == step.other:
                dist.recv(torch.ones(2, dtype=torch.int32), step.one, tag=self.index)

    def other_worlds(self, step):
        def init(name, rank, size):
            path = self.folder / f"{name}-{self.index}"
            dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=size)

        self.settle()
        dist.destroy_process_group()
        if self.rank == step.one:
            if step.from_any:
                dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
            else:
                init("alone", 0, 1)
            dist.all_reduce(self.data())
            dist.destroy_process_group()
        init("all", self.rank, self.size)
        self.members, self.group = list(range(self.size)), None

    def from_a_loop(self, step):
        """The message that breaks a cycle comes from a thread that is parked in asyncio."""
        if self.rank == step.other:
            dist.recv(self.data(), step.one, tag=self.index)
            dist.send(self.data(), step.one, tag=self.index)
        elif self.rank == step.one:
            loop = asyncio.new_event_loop()
            loop.call_later(0.1, lambda: dist.send(self.data(), step.other, tag=self.index))
            thread = threading.Thread(target=loop.run_forever)
            thread.start()
            dist.recv(self.data(), step.other, tag=self.index)
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()

    def bare(self, step):
        store = dist.FileStore(str(self.folder / f"bare-{self.index}"), self.size)
        backend = dist.ProcessGroupGloo(store, (self.rank + step.other) % self.size, self.size)
        KEPT.append(backend)
        backend.allreduce(self.data(), self.reduce_op()).wait()


# A backend that is dropped closes its connections, which a slower rank may still be reading.
KEPT = []
