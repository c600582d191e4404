"""A view and its base see each other's writes, even where the view had to be gathered."""

import weakref

import pytest
import torch

import rankwise
import shardwise as sw
from suites.runtime.tensor.oracle import assert_matches, counting, every_placement, mesh_of, spread

pytestmark = [
    pytest.mark.ranks(1, 3),
    pytest.mark.usefixtures("on_the_gpu"),
    pytest.mark.filterwarnings("ignore:shardwise has no sharding rule"),
]

VIEWS = [
    lambda x: x[1],
    lambda x: x[1:, ::2],
    lambda x: x.view(-1)[3:9].view(2, 3).t(),
    lambda x: x.t()[1:][:, 1:][0],
    lambda x: x.diagonal(),
    lambda x: x.unfold(1, 2, 2),
    lambda x: x.as_strided((2, 2), (5, 2), 1),
    lambda x: x.chunk(2)[1].detach(),
    lambda x: x.data[0],
    lambda x: x.t().reshape(-1),  # a copy, which must stay one
]


def test_writes_reach_the_base_and_every_other_view(world_size):
    mesh = mesh_of(world_size)
    for placements in every_placement(2, mesh):
        plain, x = counting(4, 4), spread(counting(4, 4), mesh, placements)
        pairs = [(x, plain), *((view(x), view(plain)) for view in VIEWS)]
        for number, pair in enumerate(pairs):
            for tensor in pair:
                tensor.mul_(2).add_(number)
            assert_matches(x, plain, mesh)
        for sharded, expected in pairs:
            assert_matches(sharded, expected, mesh)


def test_one_op_writes_to_two_gathered_views_of_one_base(world_size):
    mesh, plain = mesh_of(world_size), counting(4, 4)
    x = sw.distribute(plain, mesh, [sw.Shard(0)])
    for base in (x, plain):
        torch.aminmax(base * 2, dim=0, out=(base[0], base[3]))
        torch._foreach_add_([base[1], base[2]], [1, 2])
    assert_matches(x, plain, mesh)


def test_a_view_of_a_piece_that_lies_in_another_order(world_size):
    mesh = mesh_of(world_size)
    local, plain = counting(2, 3).t(), counting(2, 3).t().repeat(world_size, 1)
    x = sw.ShardedTensor.from_local(local, mesh, [sw.Shard(0)])
    for base in (x, plain):
        base.view(-1).add_(torch.arange(base.numel()))
    assert_matches(x, plain, mesh)


def test_conjugate_views(world_size):
    mesh, plain = mesh_of(world_size), counting(4) * (1 + 2j)
    x = sw.distribute(plain, mesh, [sw.Shard(0)])
    views = [base.conj() for base in (x, plain)]
    for base, view in zip((x, plain), views, strict=True):
        view.add_(1j)
        base.mul_(2)
    assert_matches(x, plain, mesh)
    assert_matches(views[0] * x, views[1] * plain, mesh)


def test_only_to_local_shares_memory(world_size):
    mesh, plain = mesh_of(world_size), counting(4, 2)
    for placements in every_placement(2, mesh):
        x = spread(plain, mesh, placements)
        x.full_tensor().zero_()
        for target in every_placement(2, mesh):
            x.redistribute(target).zero_()
        x.to_local().mul_(2)
        assert_matches(x, plain * 2, mesh)


def test_a_write_across_the_border_does_not_spoil_a_gradient(world_size):
    mesh, leaf = mesh_of(world_size), counting(2).requires_grad_()
    saved = sw.ShardedTensor.from_local(leaf.exp(), mesh, [sw.Shard(0)]).mul_(2).exp2().log2()
    saved.to_local().mul_(3).sum().backward()
    torch.testing.assert_close(leaf.grad, 6 * leaf.detach().exp())


def test_assigning_data_and_casting_a_module(world_size):
    mesh, layer = mesh_of(world_size), torch.nn.Linear(2, 4, bias=False)
    layer.weight = torch.nn.Parameter(sw.distribute(counting(4, 2), mesh, [sw.Shard(0)]))
    layer.weight.data = sw.distribute(counting(3, 2) * 2, mesh, [sw.Shard(1)])
    assert_matches(layer.weight, counting(3, 2) * 2, mesh)
    assert_matches(layer.half().weight, counting(3, 2).half() * 2, mesh)


def test_a_views_own_write_does_not_gather_it_again(world_size):
    row = sw.distribute(counting(4, 2), mesh_of(world_size), [sw.Shard(0)])[1]
    with rankwise.calls() as calls:
        row.add_(1).mul_(2).to_local()
    assert str(calls) == ""


def test_pieces_are_freed_without_the_garbage_collector(world_size):
    x = sw.distribute(counting(4, 2), mesh_of(world_size), [sw.Shard(0)])
    piece = weakref.ref(x._local)
    torch.cat([x, x], 1)
    del x
    assert piece() is None
