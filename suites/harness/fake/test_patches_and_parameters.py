"""Patches and parameters are each thread rank's own. Process ranks are the oracle."""

import os
import sys
import threading
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import rankwise

on_both = pytest.mark.ranks(3, backend=["threads", "gloo"], only=True)


class Base:
    @staticmethod
    def name():
        return "base"


class Derived(Base):
    pass


class Slotted:
    __slots__ = ("value",)

    def __init__(self):
        self.value = "plain"


SHARED = SimpleNamespace(value="plain", other="plain")
TABLE = {"kept": 0, "changed": 0}
INSTANCE, SLOTTED = Derived(), Slotted()

# How to read each thing, and a patcher for it that all ranks share.
PATCHES = {
    "attribute": (lambda: SHARED.value, mock.patch.object(SHARED, "value", "patched")),
    "created": (lambda: hasattr(SHARED, "new"), mock.patch.object(SHARED, "new", create=True)),
    "multiple": (lambda: dict(vars(SHARED)), mock.patch.multiple(SHARED, value=1, other=2)),
    "static": (lambda: Base().name(), mock.patch.object(Base, "name", return_value="patched")),
    "inherited": (lambda: "name" in vars(Derived), mock.patch.object(Derived, "name")),
    "instance": (lambda: list(vars(INSTANCE)), mock.patch.object(INSTANCE, "name")),
    "slot": (lambda: SLOTTED.value, mock.patch.object(SLOTTED, "value", "patched")),
    "dict": (lambda: dict(TABLE), mock.patch.dict(TABLE, changed=1, added=1)),
    "cleared": (lambda: dict(TABLE), mock.patch.dict(TABLE, clear=True)),
    "environment": (lambda: dict(os.environ), mock.patch.dict(os.environ, OWN="yes")),
    "modules": (lambda: "absent" in sys.modules, mock.patch.dict("sys.modules", absent=None)),
    "stream": (lambda: sys.stdin is None, mock.patch("sys.stdin", None)),
}


@on_both
def test_a_patch_holds_on_the_ranks_that_entered_it_until_each_leaves(rank):
    for name, (read, patcher) in PATCHES.items():
        before = read()
        dist.barrier()
        if rank:
            patcher.start()
        dist.barrier()
        assert (read() != before) == (rank > 0), name
        dist.barrier()
        if rank == 1:
            mock.patch.stopall()
        dist.barrier()
        assert (read() != before) == (rank == 2), name
        dist.barrier()
        patcher.stop()
        dist.barrier()
        assert read() == before, name


@mock.patch.dict(TABLE, changed=1)
@mock.patch.object(SHARED, "value")
def call_a_mock(value):
    dist.barrier()
    SHARED.value(dist.get_rank())
    TABLE["changed"] += dist.get_rank()
    dist.barrier()
    return [call.args for call in value.call_args_list], TABLE["changed"]


def call_a_mock_and_look_again():
    return *call_a_mock(), SHARED.value, TABLE["changed"]


def test_a_decorator_gives_each_rank_its_own_mock_without_pytest():
    results = rankwise.run(call_a_mock_and_look_again, ranks=3, backend="threads")
    assert results == [([(rank,)], 1 + rank, "plain", 0) for rank in range(3)]


@on_both
def test_mock_and_monkeypatch_nest(rank):
    with mock.patch.object(SHARED, "value", ("outer", rank)):
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(SHARED, "value", ("middle", rank))
            with mock.patch.object(SHARED, "value", ("inner", rank)):
                dist.barrier()
                assert SHARED.value == ("inner", rank)
            dist.barrier()
            assert SHARED.value == ("middle", rank)
        dist.barrier()
        assert SHARED.value == ("outer", rank)
    dist.barrier()
    assert SHARED.value == "plain"


@dataclass(frozen=True)
class Case:
    content: object


class Pair(NamedTuple):
    first: object
    second: object


def trainee():
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    model.lock, model.library = LOCK, torch
    return model, torch.optim.SGD(model.parameters(), lr=1)


SENTINEL, LOCK, EMPTY, DEFAULT_CASE = object(), threading.Lock(), [], Case(["setting"])
NOT_A_LEAF = torch.ones(1, requires_grad=True) * 2


@pytest.fixture(scope="module", params=[torch.zeros(2)])
def from_fixture(request):
    return request.param


@on_both
@pytest.mark.parametrize(("model", "optimizer"), [trainee()])
@pytest.mark.parametrize(
    "values", [{"list": [], "case": Case(torch.zeros(1)), "pair": Pair(np.zeros(1), set())}]
)
@pytest.mark.parametrize("kept", [[SENTINEL, LOCK, EMPTY, DEFAULT_CASE, NOT_A_LEAF]])
def test_each_rank_changes_its_own_parameters(rank, model, optimizer, values, kept, from_fixture):
    model(torch.tensor([rank + 1.0])).backward()
    optimizer.step()
    values["list"].append(rank)
    values["case"].content.add_(rank)
    values["pair"].first[0] += rank
    values["pair"].second.add(rank)
    from_fixture += rank
    kept.append(rank)
    dist.barrier()

    assert model.weight.item() == -(rank + 1)
    assert values == {"list": [rank], "case": Case(rank), "pair": (rank, {rank})}
    assert from_fixture.tolist() == [rank, rank]
    assert model.lock is LOCK
    originals = [SENTINEL, LOCK, EMPTY, DEFAULT_CASE, NOT_A_LEAF, rank]
    assert list(map(id, kept)) == list(map(id, originals))


class Uncopyable(torch.nn.Module):
    def __deepcopy__(self, memo):
        raise TypeError("not to be copied")


@pytest.mark.ranks(2, backend="threads", only=True)
@pytest.mark.parametrize("values", [[Uncopyable(), torch.zeros(1)]])
def test_a_parameter_that_cannot_be_copied_is_shared(rank, values):
    values[1] += rank
    addresses = [None] * 2
    dist.all_gather_object(addresses, id(values[0]))
    assert addresses[0] == addresses[1]
    assert values[1] == rank
