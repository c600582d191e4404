"""Cases where the obvious way to run an op on pieces gives a wrong result."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn
from torch.nn.utils import rnn

import rankwise
import shardwise as sw
from suites.runtime.tensor.oracle import (
    assert_matches,
    counting,
    every_placement,
    mesh_of,
    seeded,
    spread,
    warnings_as,
)

pytestmark = pytest.mark.usefixtures("on_the_gpu")

INF = float("inf")


@pytest.mark.ranks(2, 4)
def test_the_mean_of_uneven_and_empty_shards(world_size):
    x = sw.distribute(torch.arange(12.0).view(3, 4), mesh_of(world_size), [sw.Shard(0)])
    assert x.mean().item() == 5.5


@pytest.mark.ranks(2, only=True)
def test_a_number_is_added_to_a_pending_sum_once(rank):
    x = sw.ShardedTensor.from_local(torch.tensor([20.0, 25.0][rank]), mesh_of(2), [sw.Partial()])
    assert (x + 10).item() == 55
    assert x.add_(10).item() == 55
    assert x.placements == (sw.Partial(),)


@pytest.mark.ranks(2)
def test_linear_ops_leave_a_sum_pending(world_size):
    mesh, whole = mesh_of(world_size), counting(2, 3)
    x = spread(whole, mesh, [sw.Partial()])

    def linear(x):
        return torch.cat([(x * 2 - x / 4).t(), -x.t()]).reshape(3, 4)[1:].mean(0)

    with rankwise.calls() as calls:
        result = linear(x)
    assert str(calls) == ""
    assert_matches(result, linear(whole), mesh)


@pytest.mark.ranks(3)
def test_a_pending_sum_is_taken_before_ops_that_only_look_linear(world_size):
    mesh = mesh_of(world_size)
    cases = [
        (torch.float32, lambda x: x * 2.0),
        (torch.float32, lambda x: x * INF),
        (torch.float32, lambda x: x / 2),
        (torch.float32, lambda x: x / 0),
        (torch.float32, lambda x: x * torch.tensor(INF)),
        (torch.float32, lambda x: x * x),
        (torch.float32, lambda x: 1 / x),
        (torch.float32, lambda x: torch.ones_like(x) + x.new_ones(4)),
        (torch.float32, lambda x: (x / 2).sum(dtype=torch.int64)),
        (torch.int64, lambda x: x // 2),
        (torch.int64, lambda x: torch.div(x, 2, rounding_mode="trunc")),
        (torch.int64, lambda x: (x - 1).bool()),
        (torch.int8, lambda x: (x * 50).sum()),
        (torch.uint8, lambda x: x * 0.5),
    ]
    for dtype, function in cases:
        whole = counting(4, dtype=dtype)
        assert_matches(function(spread(whole, mesh, [sw.Partial()])), function(whole), mesh)


@pytest.mark.ranks(2)
def test_type_promotion_follows_numbers_types_and_the_default_dtype(world_size):
    mesh, whole = mesh_of(world_size), counting(3, dtype=torch.int32)
    x = sw.distribute(whole, mesh, [sw.Shard(0)])
    try:
        for default in (torch.float32, torch.float64):
            torch.set_default_dtype(default)
            for other in (1, 1.0, True, 1j, torch.tensor(1), torch.tensor([1]), torch.tensor(1.0)):
                assert_matches(x * other, whole * other, mesh)
                assert_matches((x > 1) * other, (whole > 1) * other, mesh)
            assert_matches(x.sqrt(), whole.sqrt(), mesh)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.ranks(2)
def test_half_precision_reductions_do_not_overflow_on_the_way(world_size):
    mesh, whole = mesh_of(world_size), torch.full((64,), 4096, dtype=torch.float16)
    x = sw.distribute(whole, mesh, [sw.Shard(0)])
    assert_matches(x.mean(), whole.mean(), mesh)
    assert_matches(x.norm(), whole.norm(), mesh)


@pytest.mark.ranks(2, 3)
def test_float16_addends_do_not_overflow_where_the_sum_does_not(world_size):
    mesh, ids = mesh_of(world_size), torch.zeros(6, dtype=torch.int64)
    whole = torch.tensor([[4e4, 1]] * 3 + [[-4e4, 1]] * 3, dtype=torch.float16)
    functions = [
        lambda x: x.sum(),
        lambda x: x.float().sum(0, dtype=torch.float16),
        lambda x: x.T @ torch.ones_like(x),
        lambda x: x[:, 0].dot(x[:, 1]),
        lambda x: F.linear(x.T, torch.ones_like(x).T, whole[0]),
    ]
    x = spread(whole, mesh, [sw.Shard(0)])
    for function in functions:
        assert function(whole).isfinite().all()
        assert_matches(function(x), function(whole), mesh)

    # Torch's own backward kernels add in float16 on the CPU, so the expected sums are written out.
    table, bias = (torch.ones(shape, dtype=torch.float16) for shape in [(1, 2), (2,)])
    table, bias = (spread(t.requires_grad_(), mesh, [sw.Replicate()]) for t in (table, bias))
    F.embedding(spread(ids, mesh, [sw.Shard(0)]), table).backward(x)
    F.layer_norm(torch.ones_like(x), (2,), torch.ones_like(bias), bias).backward(x)
    assert table.grad.tolist() == [[0, 6]]
    assert bias.grad.tolist() == [0, 6]


@pytest.mark.ranks(4, only=True)
def test_a_float16_sum_that_is_already_pending_does_not_overflow(rank):
    mesh, whole = mesh_of(4), torch.zeros(8, dtype=torch.float16)
    addend = torch.full_like(whole, 4e4 if rank < 2 else -4e4)
    x = sw.ShardedTensor.from_local(addend, mesh, [sw.Partial()])
    assert x.view(2, 4).clone().placements == (sw.Partial(),)
    assert_matches(x.redistribute([sw.Shard(0)]), whole, mesh)
    for function in (torch.neg, torch.sum, torch.mean, lambda x: x * 2, lambda x: x + x):
        assert_matches(function(x), function(whole), mesh)


@pytest.mark.ranks(3, device="cpu")
def test_ops_that_read_indices_from_memory_take_sharded_ones(world_size):
    mesh, whole, indices = mesh_of(world_size), counting(5, 2, 3), torch.tensor([1, 3])
    x = spread(whole, mesh, [sw.Shard(0)])
    for placements in every_placement(1, mesh):
        sharded = spread(indices, mesh, placements)
        for pieces in (x.tensor_split(sharded), torch.tensor_split(whole, sharded)):
            assert [p.tolist() for p in pieces] == [p.tolist() for p in whole.tensor_split(indices)]

    torch.manual_seed(0)
    layers = [nn.GRU(3, 2), nn.LSTM(3, 2), nn.RNN(3, 2), nn.RNN(3, 2, nonlinearity="relu")]
    for layer in layers:
        with warnings_as("ignore"):
            packed = [rnn.pack_padded_sequence(steps, [5, 2]) for steps in (x, whole)]
            padded = [rnn.pad_packed_sequence(layer.double()(steps)[0])[0] for steps in packed]
        torch.testing.assert_close(*padded)


@pytest.mark.ranks(3)
def test_out_keeps_its_placements(world_size):
    mesh, whole = mesh_of(world_size), counting(4, 4)
    calls = [
        lambda x, out: torch.add(x, x, alpha=2, out=out),
        lambda x, out: torch.mul(x, 3, out=out),
        lambda x, out: torch.mm(x, x, out=out),
    ]
    with warnings_as("ignore"):
        for call in calls:
            expected = call(whole, torch.empty_like(whole))
            for source in every_placement(2, mesh):
                x = spread(whole, mesh, source)
                torch.testing.assert_close(call(x, torch.empty(0, dtype=whole.dtype)), expected)
                for target in every_placement(2, mesh):
                    out = spread(-whole, mesh, target)
                    assert call(x, out) is out
                    assert out.placements == target
                    assert_matches(out, expected, mesh)


@pytest.mark.ranks(1, 3)
def test_random_ops_draw_what_rank_zero_would_draw_unsharded(rank, world_size):
    mesh, whole = mesh_of(world_size), counting(5, 4)
    draws = [
        lambda x: F.dropout(x, 0.5),
        lambda x: F.dropout(x.t(), 0.5),
        lambda x: torch.randn_like(x),
        lambda x: x.clone().uniform_(),
        lambda x: torch.nn.init.kaiming_normal_(x.clone()),
        lambda x: torch.multinomial(x, 2),
    ]
    with warnings_as("ignore"):
        for placements in every_placement(2, mesh):
            torch.manual_seed(0)
            expected = [draw(whole) for draw in draws]
            torch.manual_seed(rank)
            for draw, plain in zip(draws, expected, strict=True):
                assert_matches(draw(spread(whole, mesh, placements)), plain, mesh)


@pytest.mark.ranks(2, device="cpu")
def test_an_op_with_no_rule_is_right_and_warns_once(world_size):
    mesh, whole = mesh_of(world_size), counting(5, 2)
    x = sw.distribute(whole, mesh, [sw.Shard(0)])
    with pytest.warns(UserWarning) as caught:
        rolled = [x.roll(shift, 0) for shift in (1, 1, 2)]
    assert_matches(rolled[2], whole.roll(2, 0), mesh)
    (warning,) = caught
    assert warning.filename == __file__
    assert_expected_inline(
        str(warning.message),
        """shardwise has no sharding rule for aten.roll.default, so every rank gathers the inputs and computes all of it. The result is right, but costs the whole tensor's memory.""",
    )


@pytest.mark.ranks(2)
def test_ops_with_unusual_outputs_or_hidden_writes(world_size):
    mesh, whole = mesh_of(world_size), counting(5, 3)
    x = sw.distribute(whole, mesh, [sw.Shard(0)])
    plain_stats = [torch.zeros(3).double(), torch.ones(3).double()]
    stats = [sw.distribute(stat, mesh, [sw.Shard(0)]) for stat in plain_stats]
    with warnings_as("ignore"):
        for limit in (3, 9):  # one plan, two shapes
            assert_matches(x[x > limit], whole[whole > limit], mesh)
        normal = F.batch_norm(x, *stats, training=True)
    assert_matches(normal, F.batch_norm(whole, *plain_stats, training=True), mesh)
    assert_matches(stats[0], plain_stats[0], mesh)
    assert torch.equal(x, whole)
    assert not torch.equal(x, whole.where(whole < 15, 0))


@pytest.mark.ranks(2)
def test_inference_mode_and_autocast(world_size):
    mesh, whole = mesh_of(world_size), counting(4, 4, dtype=torch.float32)
    x = sw.distribute(whole, mesh, [sw.Shard(0)])

    def layer(x):
        return F.layer_norm(F.linear(x, x[:2]), (2,)).reshape(-1).double()

    for mode in (torch.inference_mode, lambda: torch.autocast("cpu")):
        with mode(), warnings_as("error"):
            assert_matches(layer(x), layer(whole), mesh)


@pytest.mark.ranks(3)
def test_attention_and_embedding_under_every_placement(world_size):
    mesh, ids = mesh_of(world_size), torch.tensor([[0, 2], [2, 1], [1, 1], [0, 2]])
    sharded_ids, mask = sw.distribute(ids, mesh, [sw.Shard(0)]), seeded(4, 1, 3, 3)
    functions = [
        ((4, 2, 3, 2), lambda x: F.scaled_dot_product_attention(x, x * 2, x + 1, mask)),
        ((3, 2), lambda x: F.embedding(sharded_ids if isinstance(x, sw.ShardedTensor) else ids, x)),
        ((4, 3), lambda x: F.cross_entropy(x, torch.tensor([0, -100, 2, 1]))),
    ]
    for shape, function in functions:
        plain = seeded(*shape).requires_grad_()
        expected = function(plain)
        expected.square().sum().backward()
        for placements in every_placement(len(shape), mesh):
            x = spread(plain, mesh, placements)
            with warnings_as("error"):
                result = function(x)
                result.square().sum().backward()
            assert_matches(result, expected, mesh)
            assert_matches(x.grad, plain.grad, mesh)


@pytest.mark.ranks(2)
def test_values_reach_python_as_a_plain_tensors_do(world_size):
    whole = counting(3, 2)
    x = spread(whole, mesh_of(world_size), [sw.Shard(0)])
    assert f"{x.mean():.2f}" == "3.50"
    assert f"{x.mean()}" == repr(x.mean())  # which one rank may print alone
    assert x.tolist() == whole.tolist()


@pytest.mark.ranks(2)
def test_an_op_with_no_rule_may_take_conjugates_within_its_kernel(world_size):
    mesh, whole = mesh_of(world_size), torch.complex(seeded(3, 3), seeded(3, 3, seed=1))
    x = sw.distribute(whole, mesh, [sw.Shard(0)])
    with pytest.warns(UserWarning, match="no sharding rule"):
        inverse = torch.linalg.pinv(x)
    assert_matches(inverse, torch.linalg.pinv(whole), mesh)
