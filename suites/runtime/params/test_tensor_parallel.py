"""Sharding over one dimension of a mesh, on top of tensor parallelism over another."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import shardwise as sw

pytestmark = pytest.mark.ranks(4, only=True, device="accelerator")

PLAN = {"up.weight": sw.Shard(0), "up.bias": sw.Shard(0), "down.weight": sw.Shard(1)}


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, sw.ShardedTensor) else tensor


class Block(nn.Module):
    """Its 5 hidden features are cut into 3 and 2, and those into 2, 1, 1 and 1."""

    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(4), nn.Linear(4, 5), nn.Linear(5, 4)

    def forward(self, x):
        hidden = checkpoint(self.up, self.norm(x), use_reentrant=False)
        return x + whole(self.down(hidden.tanh()))


def build(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 4), Block(), nn.Linear(4, 2))


def cut_block(model, mesh):
    for name, placement in PLAN.items():
        path, _, attribute = name.rpartition(".")
        layer = model[1].get_submodule(path)
        spread = sw.distribute(getattr(layer, attribute), mesh["tp"], [placement])
        setattr(layer, attribute, nn.Parameter(spread))
    return model


def parallelise(model, mesh, **options):
    """The first layer is a unit that has no tensor parallelism of its own."""
    cut_block(model, mesh)
    for module in (model[0], model[1], model):
        sw.shard_module(module, mesh=mesh["dp"], **options)
    return model


def batch(index):
    return torch.randn(3, 4, generator=torch.Generator().manual_seed(index))


@pytest.fixture
def mesh():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


def step(model, optimizer, batches):
    torch.stack([model(x).square().mean() for x in batches]).mean().backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
    return whole(norm).cpu()


def momentum(model):
    return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)


@pytest.mark.parametrize(
    ("names", "strategy"), [(("dp", "tp"), "full_shard"), (("tp", "dp"), "no_shard")], ids=str
)
def test_trains_and_resumes_on_meta(names, strategy, rank, rank_device, shared_tmp_path):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=names)
    sharded = strategy == "full_shard"
    options = {"strategy": strategy, "cpu_offload": sharded, "device": rank_device}
    plain, model = build(0), parallelise(build(rank), mesh, **options)
    oracle, optimizer = momentum(plain), momentum(model)
    if sharded:
        assert len(model[1].up.weight.to_local()) == (2 if rank == 0 else 1)

    def step_both(model, optimizer):
        mine = batch(mesh["dp"].get_local_rank()).to(rank_device)
        expected = step(plain, oracle, [batch(0), batch(1)])
        torch.testing.assert_close(step(model, optimizer, [mine]), expected)

    step_both(model, optimizer)
    sw.save(shared_tmp_path, model, optimizer)
    with torch.device("meta"):
        model = build(0)
    parallelise(model, mesh, **options).to_empty(device=rank_device)
    optimizer = momentum(model)
    sw.load(shared_tmp_path, model, optimizer)
    step_both(model, optimizer)
    torch.testing.assert_close(sw.full_state_dict(model), plain.state_dict())


def test_mixed_precision(mesh, rank_device):
    dtypes = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32}
    model = parallelise(build(0), mesh, device=rank_device, **dtypes)
    # The oracle has the same tensor parallelism, and so rounds its sums alike.
    cast = cut_block(build(0).to(rank_device, torch.bfloat16), mesh)
    inputs = [batch(index).to(rank_device) for index in range(2)]
    losses = [cast(x.bfloat16()).square().sum() for x in inputs]
    each = [torch.autograd.grad(loss, list(cast.parameters())) for loss in losses]

    position = mesh["dp"].get_local_rank()
    loss = model(inputs[position]).square().sum()
    torch.testing.assert_close(loss, losses[position], rtol=0, atol=0)
    loss.backward()
    for parameter, *grads in zip(model.parameters(), *each, strict=True):
        mean = sum(whole(grad).float() for grad in grads) / 2
        torch.testing.assert_close(parameter.grad.full_tensor(), mean)


def test_summoned_parameters_are_whole(mesh, rank, rank_device):
    plain, model = build(0), parallelise(build(0), mesh, device=rank_device, cpu_offload=True)
    model(batch(0).to(rank_device)).sum().backward()
    plain(batch(0)).sum().backward()
    assert_close = functools.partial(torch.testing.assert_close, check_device=False)
    with sw.summon_full_params(model, with_grads=True), torch.no_grad():
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            assert type(ours) is nn.Parameter
            assert_close((ours, ours.grad), (theirs, theirs.grad))
            ours.neg_(), theirs.neg_()
        assert_close(model(batch(1).to(rank_device)), plain(batch(1)))
    with sw.summon_full_params(model, rank0_only=True, writeback=False):
        if rank == 0:
            assert_close(copy.deepcopy(model.state_dict()), plain.state_dict())
    assert_close(sw.full_state_dict(model), plain.state_dict())


def test_a_backward_that_bypasses_the_outputs_does_not_read_freed_memory(mesh):
    model, hidden = parallelise(build(0), mesh), []
    model[1].down.register_forward_hook(lambda module, args, output: hidden.append(output))
    model(batch(0))
    with pytest.raises(RuntimeError, match=r"memory was freed|modified by an inplace operation"):
        hidden[0].sum().backward()
