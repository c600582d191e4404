"""Which buffers of a call may share memory, and what may become of one while the call runs."""

import time

import pytest
import torch
import torch.distributed as dist

from suites.gpus.backends import NCCL
from suites.gpus.test_nccl_order import batch, full, only_virtual

pytestmark = pytest.mark.ranks(2, backend=NCCL, only=True)


def coalesced(*calls):
    with dist._coalescing_manager():
        for call, *tensors in calls:
            call(*tensors)


def test_the_part_that_stays_on_a_rank_may_be_in_place(rank):
    parts = list(full(rank).chunk(2))
    dist.gather(parts[rank], parts if rank == 1 else None, 1)
    dist.scatter(parts[rank], parts if rank == 0 else None, 0)
    assert [part[0].item() for part in parts] == [0, 0]

    sent, received = [full(rank), full(rank)], [full(-1), full(-1)]
    received[rank] = sent[rank]
    dist.all_to_all(received, sent)
    assert [part[0].item() for part in received] == [0, 1]

    uneven = list(full(rank).split([1, 3]))
    dist.all_gather(uneven, uneven[rank])
    coalesced((dist.all_reduce, uneven[0]), (dist.all_reduce, uneven[1]))
    assert torch.cat(uneven).tolist() == [0, 2, 2, 2]


def test_even_lists_go_through_a_copy(rank):
    parts = [full(rank), full(rank)]
    dist.all_gather(parts, parts[1 - rank])
    dist.reduce_scatter(parts[1 - rank], parts)
    assert parts[1 - rank].tolist() == [2 * rank] * 4


def test_a_batch_may_use_neighbours_and_send_a_tensor_twice(rank):
    dist.all_reduce(whole := full(rank))
    mine, first, second, own = whole.add_(rank).chunk(4)
    batch(
        *[(dist.isend, mine, 1 - rank)] * 2,
        (dist.irecv, first, 1 - rank),
        (dist.irecv, second, 1 - rank),
        (dist.isend, own, rank),
        (dist.irecv, own, rank),
    )
    assert whole.tolist() == [1 + rank, 2 - rank, 2 - rank, 1 + rank]


def test_a_batch_may_receive_twice_into_one_dummy_number(rank):
    dummy = full(rank)[:1]
    batch(*[(dist.irecv if rank else dist.isend, dummy, 1 - rank)] * 2)
    assert dummy.item() == 0


@only_virtual  # real NCCL takes these, and gives wrong values
@pytest.mark.filterwarnings("ignore:.*is deprecated")
def test_any_other_overlap_with_an_output_is_refused(rank):
    x, y, whole = full(1), full(1), torch.ones(8, device="cuda")
    gather = dist.all_gather_into_tensor
    dist.all_reduce(x)
    for call in (
        lambda: dist.all_to_all([x, x], [y, y]),
        lambda: dist.gather(y, [x, x], rank),
        lambda: dist.gather(x, [x, y] if rank else [y, x], rank),
        lambda: dist.scatter(x, [x, y] if rank else [y, x], rank),
        lambda: dist.all_gather([x[:1], x[:3]], y[: 1 + 2 * rank]),
        lambda: coalesced((dist.all_reduce, x), (dist.all_reduce, x[1:])),
        lambda: coalesced((gather, whole, x), (gather, x, y[:2])),
    ):
        with pytest.raises(ValueError, match="shares memory"):
            call()
    with pytest.raises(ValueError, match="share memory"):
        batch(*[(dist.isend, y, rank), (dist.irecv, x, rank)] * 2)


def test_a_view_may_grow_the_storage_of_a_result_that_has_not_arrived(rank):
    dist.all_reduce(tensor := full(1))
    torch.cuda.synchronize()
    time.sleep(0.3 * rank)
    dist.all_reduce(tensor[2:])
    assert tensor[:2].resize_(1000)[:4].tolist() == [2, 2, 4, 4]
