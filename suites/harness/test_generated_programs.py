"""Generated programs pass, and with one call broken, its rank is blamed."""

import pytest
import torch
import torch.distributed as dist
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import rankwise

COLLECTIVES = ["all_reduce", "broadcast", "all_gather", "reduce", "barrier"]
BREAKS = ["dtype", "shape", "op", "leave"]


@st.composite
def programs(draw):
    """Steps in one order for all ranks, each taking part in some: that cannot deadlock."""
    size = draw(st.integers(3, 4))
    ranks = st.integers(0, size - 1)
    groups = [list(range(size)), sorted(draw(st.sets(ranks, min_size=2)))]
    collective = st.fixed_dictionaries(
        {
            "op": st.sampled_from(COLLECTIVES),
            "group": st.integers(0, 1),
            "length": st.integers(1, 4),
            "deferred": st.booleans(),
        }
    )
    message = st.fixed_dictionaries(
        {
            "op": st.just("message"),
            "pair": st.lists(ranks, min_size=2, max_size=2, unique=True),
            "length": st.integers(1, 4),
            "from_any": st.booleans(),
        }
    )
    steps = draw(st.lists(collective | message, min_size=2, max_size=8))
    # The step to break is one that all ranks take, so that there is a majority against the one.
    at = draw(st.integers(0, len(steps)))
    target = {"op": draw(st.sampled_from(COLLECTIVES[:-1])), "group": 0, "length": 2}
    steps.insert(at, {**target, "deferred": draw(st.booleans())})
    return size, groups, steps, (draw(ranks), at, draw(st.sampled_from(BREAKS)))


def perform(groups, steps, broken=(None, None, None)):
    rank, handles, works = dist.get_rank(), [dist.group.WORLD, dist.new_group(groups[1])], []
    for index, step in enumerate(steps):
        how = broken[2] if broken[:2] == (rank, index) else None
        if how == "leave":
            return None
        data = torch.ones(
            step["length"] + (how == "shape"), dtype=torch.int32 if how == "dtype" else None
        )
        if step["op"] == "message":
            source, destination = step["pair"]
            if rank == source:
                dist.send(data, destination, tag=index)
            elif rank == destination:
                dist.recv(data, None if step["from_any"] else source, tag=index)
        elif rank in (members := groups[step["group"]]):
            op = "barrier" if how == "op" else step["op"]
            arguments = {
                "all_reduce": [data],
                "broadcast": [data, members[0]],
                "reduce": [data, members[-1]],
                "all_gather": [[data.clone() for _ in members], data],
                "barrier": [],
            }[op]
            options = {"group": handles[step["group"]], "async_op": step["deferred"]}
            works.append(getattr(dist, op)(*arguments, **options))
    for work in filter(None, works):
        work.wait()
    return rank


@pytest.mark.parametrize("backend", ["gloo", "threads"])
@settings(
    max_examples=20,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate, Phase.shrink],
)
@given(programs())
def test_a_program_passes_until_one_call_is_broken(backend, program):
    size, groups, steps, broken = program
    options = {"ranks": size, "backend": backend, "timeout": 60}
    assert rankwise.run(perform, groups, steps, **options) == list(range(size))
    with pytest.raises(rankwise.RankFailure) as failure:
        rankwise.run(perform, groups, steps, broken, **options)
    kind = "deadlock" if broken[2] == "leave" else "mismatch"
    assert (failure.value.kind, failure.value.blamed) == (kind, (broken[0],)), str(failure.value)
