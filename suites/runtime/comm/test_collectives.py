"""The uneven collectives, on both of their routes, against slices of a tensor all ranks know."""

import pytest
import torch
import torch.distributed as dist

from shardwise import comm

pytestmark = pytest.mark.ranks(1, 2, 3, device="accelerator")


def size_lists(ranks):
    uneven = [(3 * rank + 2) % 5 for rank in range(ranks)]
    # The last is large enough to travel by sends.
    return [[4] * ranks, [0] * ranks, uneven, [0] * (ranks - 1) + [7], [300_000, *uneven[1:]]]


def test_uneven_and_empty_shares(rank, world_size, rank_device):
    for device in ("cpu", rank_device):
        for sizes in size_lists(world_size):
            whole = (torch.arange(sum(sizes)) % 1000).float().to(device)
            mine = whole.split(sizes)[rank]
            factor = sum(range(1, world_size + 1))
            scaled = whole * (rank + 1)
            pending = [
                (comm.all_gather(mine, sizes), whole),
                (comm.reduce_scatter(scaled, sizes), mine * factor),
                (comm.reduce_scatter(scaled.clone(), sizes, consume=True), mine * factor),
                (comm.all_reduce(scaled), whole * factor),
                (
                    comm.exchange(scaled, sizes, [sizes[rank]] * world_size),
                    torch.cat([mine * (sender + 1) for sender in range(world_size)]),
                ),
            ]
            for result, expected in reversed(pending):
                assert torch.equal(result.wait(), expected)
                assert result.wait() is result.wait()
            assert torch.equal(scaled, whole * (rank + 1)), "the input must be left as it was"


def test_sizes_are_by_rank_in_the_group(rank, world_size):
    members = list(range(world_size))[-2:]
    group = dist.new_group(members)
    if rank in members:
        sizes = [200_000 + member for member in members]
        gathered = comm.all_gather(torch.full([200_000 + rank], rank), sizes, group).wait()
        assert torch.equal(gathered, torch.tensor(members).repeat_interleave(torch.tensor(sizes)))


def test_sizes_that_do_not_fit_are_refused(world_size):
    with pytest.raises(ValueError, match="Pass one for each rank"):
        comm.all_gather(torch.ones(1), [1] * (world_size + 1))
    with pytest.raises(ValueError, match="call for 1 elements here, but got 2"):
        comm.all_gather(torch.ones(2), [1] * world_size)


def test_one_ranks_bad_input_raises_on_all(rank, world_size):
    with pytest.raises(TypeError, match="no good"), comm.all_or_none():
        if rank == world_size - 1:
            raise TypeError("no good")
    comm.require_same(["a", 1], "a list")
    if world_size > 1:
        with pytest.raises(ValueError, match=r"a list: rank 0 has 0, but rank \d+ has \d+"):
            comm.require_same(["a", rank], "a list")
