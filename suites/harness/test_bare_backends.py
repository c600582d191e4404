"""A `ProcessGroupGloo` that the test builds is watched like any other group."""

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline

import rankwise


def build(path, members):
    if dist.get_rank() not in members:
        return None
    store = dist.FileStore(str(path), len(members))
    return dist.ProcessGroupGloo(store, members.index(dist.get_rank()), len(members))


@pytest.mark.ranks(2, backend="gloo", only=True)
def test_each_way_to_call_it_reads_as_the_call_on_a_group(rank, shared_tmp_path):
    backend, one = build(shared_tmp_path / "store", [0, 1]), torch.ones(2)
    many = [torch.ones(2), torch.ones(2)]
    options = dist.ReduceOptions()
    options.rootRank, options.reduceOp = 1, dist.ReduceOp.MIN
    with rankwise.calls() as calls:
        backend.allreduce(one).wait()
        backend.allreduce([one], dist.ReduceOp.MAX).wait()
        backend.reduce([one], opts=options).wait()
        backend.broadcast(tensor=one, root=1).wait()
        backend.allgather([many], [one]).wait()
        backend.gather(many if rank == 1 else [], one, 1).wait()
        backend.scatter([one], [many] if rank == 0 else []).wait()
        backend.alltoall_base(many[0], one, [1, 1], [1, 1]).wait()
        with pytest.raises(TypeError):
            backend.allreduce(["no tensor"])
        backend.barrier().wait()
    dist.barrier()
    assert_expected_inline(
        str(calls),
        """\
all_reduce SUM float32[2]
all_reduce MAX float32[2]
reduce MIN float32[2] to 1
broadcast float32[2] from 1
all_gather float32[2]
gather float32[2] to 1
scatter float32[2] from 0
all_to_all_single float32[2]
barrier""",
    )


@pytest.mark.ranks(2, backend="gloo", only=True)
def test_a_groups_own_backend_shares_its_order_of_calls(rank):
    total = torch.ones(1)
    if rank:
        dist.group.WORLD._get_backend(total.device).allreduce(total).wait()
    else:
        dist.all_reduce(total)
    assert total == 2


def both_receive_in_a_subset(path):
    backend = build(path, [2, 0])
    if backend:
        backend.recv([torch.ones(1)], 1 - backend.rank(), 0).wait()


def dtypes_differ_in_a_group_around_it(path):
    backend = build(path, [0, 1, 2])
    group, kind = dist.ProcessGroup(backend.rank(), 3), dist.ProcessGroup.BackendType.GLOO
    group._register_backend(torch.device("cpu"), kind, backend)
    group.allreduce(torch.ones(1, dtype=torch.int32 if backend.rank() == 1 else None)).wait()


@pytest.mark.parametrize(
    ("program", "verdict"),
    [
        (both_receive_in_a_subset, ("deadlock", (0, 2))),
        (dtypes_differ_in_a_group_around_it, ("mismatch", (1,))),
    ],
)
def test_its_faults_get_their_verdicts(tmp_path, program, verdict):
    with pytest.raises(rankwise.RankFailure) as caught:
        rankwise.run(program, tmp_path / "store", ranks=3, timeout=60)
    assert (caught.value.kind, caught.value.blamed) == verdict


@pytest.mark.ranks(2, backend="threads", only=True)
def test_thread_ranks_refuse_to_build_one(shared_tmp_path):
    with pytest.raises(RuntimeError, match='backend="gloo"'):
        build(shared_tmp_path / "store", [0, 1])
