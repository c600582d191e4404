"""The collectives of a training step, so that one more is a failing diff."""

import pytest
import torch
from expecttest import assert_expected_inline
from torch.utils.checkpoint import checkpoint

import rankwise
import shardwise as sw
from suites.runtime.params.twins import Twins, line, mlp

pytestmark = pytest.mark.ranks(2, only=True, device="accelerator")


def step(device, forward=lambda model, x: model(x), **options):
    """Three units, of 20, 30 and 14 parameters. The second step must be like the first.

    Each rank's part ends with a tag of 32 elements.
    """
    model = Twins(lambda: mlp(4, 4, 6, 2), ["0", "1", "2"], device=device, **options).model
    steps = []
    for _ in range(2):
        with rankwise.calls() as calls:
            forward(model, torch.ones(1, 4, device=device)).sum().backward()
        steps.append(str(calls))
    assert steps[0] == steps[1]
    return steps[0]


def test_full_shard(rank_device):
    assert_expected_inline(
        step(rank_device),
        """\
all_gather_into_tensor float32[42]
all_gather_into_tensor float32[47]
all_gather_into_tensor float32[39]
all_gather_into_tensor float32[39]
all_gather_into_tensor float32[47]
reduce_scatter_tensor SUM float32[82]
all_gather_into_tensor float32[42]
reduce_scatter_tensor SUM float32[98]
reduce_scatter_tensor SUM float32[88]""",
    )


def test_full_shard_on_the_cpu():
    assert_expected_inline(
        step("cpu"),
        """\
all_to_all_single float32[84]
all_to_all_single float32[94]
all_to_all_single float32[78]
all_to_all_single float32[78]
all_to_all_single float32[94]
all_to_all_single float32[82]
all_to_all_single float32[84]
all_to_all_single float32[98]
all_to_all_single float32[88]""",
    )


def test_shard_grad_op_in_mixed_precision(rank_device):
    dtypes = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32}
    assert_expected_inline(
        step(rank_device, strategy="shard_grad_op", **dtypes),
        """\
all_gather_into_tensor bfloat16[42]
all_gather_into_tensor bfloat16[47]
all_gather_into_tensor bfloat16[39]
reduce_scatter_tensor SUM float32[82]
reduce_scatter_tensor SUM float32[98]
reduce_scatter_tensor SUM float32[88]""",
    )


def test_no_shard(rank_device):
    assert_expected_inline(
        step(rank_device, strategy="no_shard"),
        """\
all_reduce SUM float32[48]
all_reduce SUM float32[64]
all_reduce SUM float32[54]""",
    )


def test_a_mesh_adds_no_collective(rank_device):
    assert step(rank_device, mesh=line()) == step(rank_device)


def test_offload_adds_no_collective(rank_device):
    assert step(rank_device, cpu_offload=True) == step(rank_device)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_each_unit_adds_no_collective(reentrant, rank_device):
    def forward(model, x):
        for layer in model:
            x = checkpoint(layer, x.requires_grad_(), use_reentrant=reentrant)
        return x

    assert sorted(step(rank_device, forward).splitlines()) == sorted(step(rank_device).splitlines())


def test_a_kept_unit_called_twice_is_gathered_and_reduced_once(rank_device):
    layer = sw.shard_module(mlp(4, 4), strategy="shard_grad_op", device=rank_device)
    model = sw.shard_module(torch.nn.Sequential(layer, layer))
    with rankwise.calls() as calls:
        model(torch.ones(1, 4, device=rank_device)).sum().backward()
    assert len(str(calls).splitlines()) == 2


def test_the_next_gather_starts_before_a_unit_computes(rank_device):
    model = Twins(lambda: mlp(4, 4, 6, 2), ["0", "1", "2"], device=rank_device).model
    gathers = []

    def count(*_):
        gathers.append(str(calls).count("all_gather"))

    for layer in model:
        layer[0].register_forward_hook(count)
        layer[0].register_forward_hook(lambda _, __, output: output.register_hook(count) and None)
    with rankwise.calls() as calls:
        model(torch.ones(1, 4, device=rank_device)).sum().backward()
    assert gathers == [2, 3, 3, 5, 6, 6]
