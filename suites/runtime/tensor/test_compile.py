"""torch.compile traces through sharded tensors, collectives included."""

import pytest
import torch

import shardwise as sw
from suites.runtime.tensor.oracle import assert_matches, counting, mesh_of, seeded, spread

pytestmark = [pytest.mark.ranks(2), pytest.mark.usefixtures("on_the_gpu")]


def compiled(function, fullgraph=True):
    return torch.compile(function, backend="aot_eager", fullgraph=fullgraph)


def test_values_and_gradients_as_shapes_and_placements_change(world_size):
    mesh = mesh_of(world_size)

    def function(x, w):
        return (x @ w).softmax(0).reshape(x.shape[0] * 2), x.mean()

    graph = compiled(function)
    for rows, placement in [(4, sw.Shard(0)), (5, sw.Shard(0)), (5, sw.Shard(1))]:
        plains = [seeded(rows, 3).requires_grad_(), seeded(3, 2).requires_grad_()]
        shardeds = [spread(plain, mesh, [placement]) for plain in plains]
        results, expected = graph(*shardeds), function(*plains)
        for outputs in (results, expected):
            (outputs[0].square().sum() + outputs[1]).backward()
        for result, plain in zip(results, expected, strict=True):
            assert_matches(result, plain, mesh)
        for sharded, plain in zip(shardeds, plains, strict=True):
            assert_matches(sharded.grad, plain.grad, mesh)


def test_the_public_methods_inside_a_compiled_function(world_size):
    mesh, plain = mesh_of(world_size), counting(4, 2).requires_grad_()
    x = spread(plain, mesh, [sw.Shard(0)])

    def by_columns(x):
        return x.redistribute([sw.Shard(1)])

    if torch.__version__ < "2.13":  # its Dynamo accepts only DTensor's placements there
        by_columns = torch.compiler.disable(by_columns)

    def function(x):
        moved = by_columns(x * 2)
        joined = sw.ShardedTensor.from_local(moved.to_local(), mesh, [sw.Shard(1)], shape=(4, 2))
        return joined.square().full_tensor().sum()

    loss, expected = compiled(function, fullgraph=False)(x), (plain * 2).square().sum()
    torch.testing.assert_close(loss, expected)
    torch.autograd.backward([loss, expected])
    assert_matches(x.grad, plain.grad, mesh)


def test_an_op_whose_errors_the_ranks_would_share(world_size):
    mesh, whole = mesh_of(world_size), counting(5, dtype=torch.int64)
    x = spread(whole, mesh, [sw.Shard(0)])
    assert_matches(compiled(lambda x: 7 // x)(x), 7 // whole, mesh)


@pytest.mark.filterwarnings("ignore:shardwise has no sharding rule for aten.as_strided")
def test_writes_and_gathered_views_across_the_graphs_edge(world_size):
    mesh, plain = mesh_of(world_size), counting(4, 2)
    x = spread(plain, mesh, [sw.Shard(0)])
    row, plain_row = x[3], plain[3]

    def write(x):
        x[3].add_(1)
        return x.sum()

    assert_matches(compiled(write)(x), write(plain), mesh)
    assert_matches(compiled(lambda row: row * 2)(row), plain_row * 2, mesh)

    compiled(lambda x: x[2])(x).zero_()
    plain[2].zero_()
    assert_matches(x, plain, mesh)

    with pytest.raises(RuntimeError, match="cannot write to an input that is a gathered view"):
        compiled(lambda row: row.add_(1))(row)
    assert_matches(x, plain, mesh)
