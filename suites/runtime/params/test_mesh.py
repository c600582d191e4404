"""With `mesh=`, everyday calls on parameters give the unsharded program's results."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import shardwise as sw
from suites.runtime.params.twins import STRATEGIES, Twins, line, mlp

pytestmark = pytest.mark.ranks(3)


def matrices():
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.Tanh(), nn.Linear(8, 2, bias=False))


def assert_same(twins, **tolerance):
    torch.testing.assert_close(
        sw.full_state_dict(twins.model), twins.plain.state_dict(), **tolerance
    )


def whole_batch(ranks):
    return torch.randn(3 * ranks, 4, generator=torch.Generator().manual_seed(0))


@pytest.mark.filterwarnings("ignore:shardwise has no sharding rule")
@pytest.mark.parametrize("kind", [torch.optim.Adafactor, torch.optim.Muon, torch.optim.LBFGS])
def test_any_optimiser_trains_and_resumes(kind, rank, world_size, shared_tmp_path):
    def make(model):
        options = {"max_iter": 3} if kind is torch.optim.LBFGS else {"lr": 0.05}
        return kind(model.parameters(), **options)

    def step(model, optimizer, batch, ranks):
        def closure():
            optimizer.zero_grad()
            loss = model(batch).square().mean()
            loss.backward()
            loss = loss.detach()
            if ranks > 1:  # LBFGS decides by the loss, so it must be that of the whole batch
                dist.all_reduce(loss)
            return loss / ranks

        optimizer.step(closure)

    # In float64, as Muon rounds to bfloat16, which would magnify the order of a float32 sum.
    twins = Twins(lambda: matrices().double(), ["0"], mesh=line())
    batch, oracle, optimizer = (
        whole_batch(world_size).double(),
        make(twins.plain),
        make(twins.model),
    )
    for _ in range(2):
        step(twins.plain, oracle, batch, 1)
        step(twins.model, optimizer, batch.chunk(world_size)[rank], world_size)
        assert_same(twins)
        sw.save(shared_tmp_path, twins.model, optimizer)
        optimizer = make(twins.model)
        sw.load(shared_tmp_path, twins.model, optimizer)


def test_an_optimiser_with_state_and_hooks_from_before_sharding():
    twins = Twins(matrices, mesh=line())
    twins.model, seen = copy.deepcopy(twins.plain).to(twins.device), []
    optimizers = [torch.optim.Adagrad(model.parameters()) for model in (twins.model, twins.plain)]
    twins.model[0].weight.register_hook(lambda grad: seen.append(grad.shape))
    sw.shard_module(twins.model, mesh=twins.mesh)
    twins.backward()
    for optimizer in optimizers:
        optimizer.step()
    twins.check()
    assert seen == [(8, 4)]


@pytest.mark.filterwarnings("error")
def test_torchs_clipping_and_a_penalty_on_norms():
    def penalised(model, x, rank):
        return model(x).square().mean() + 0.1 * sum(p.norm() for p in model.parameters())

    twins = Twins(lambda: mlp(4, 5, 2), ["0"], loss=penalised, mesh=line())
    twins.backward()
    ours, theirs = (
        nn.utils.clip_grad_norm_(model.parameters(), 0.01) for model in (twins.model, twins.plain)
    )
    torch.testing.assert_close(ours.full_tensor().cpu(), theirs)
    twins.check()


def test_state_dict_is_the_models_own_and_torch_checkpoints_it(shared_tmp_path):
    twins = Twins(lambda: mlp(4, 5, 1), ["0"], mesh=line())
    dcp.save(twins.model.state_dict(), checkpoint_id=shared_tmp_path)
    for value in twins.model.state_dict().values():
        value.zero_()
    assert not any(value.any() for value in sw.full_state_dict(twins.model).values())
    dcp.load(twins.model.state_dict(), checkpoint_id=shared_tmp_path)
    twins.check()
    twins.train(1)
    twins.model.load_state_dict(twins.plain.state_dict())
    twins.check()
    with pytest.raises(TypeError, match=r"shardwise\.save"):
        torch.save(twins.model.state_dict(), shared_tmp_path / str(dist.get_rank()))


class Tied(nn.Module):
    """Its head is the weight of a layer that is a unit."""

    def __init__(self, head=F.linear):
        super().__init__()
        self.embedding, self.head = nn.Embedding(4, 5), head

    def forward(self, x):
        weight = self.embedding.weight
        assert (weight.shape, weight.dtype) == ((4, 5), torch.float32)
        return self.head(self.embedding(x.argmax(1)), weight)


def test_a_parent_that_reads_an_inner_units_weight():
    for strategy in STRATEGIES:
        twins = Twins(Tied, ["embedding"], strategy=strategy, mesh=line())
        with sw.no_sync(twins.model):
            twins.backward()
        twins.train()


def test_a_parents_write_to_an_inner_units_weight_is_reported():
    twins = Twins(lambda: Tied(lambda x, weight: weight.clamp_(0, 1)), ["embedding"], mesh=line())
    with torch.no_grad(), pytest.warns(UserWarning, match="is lost"):
        twins.model(twins.batch(0))


def test_a_read_that_cannot_be_gathered_is_refused():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            return x @ weight.T

        @staticmethod
        def backward(ctx, gradient):
            return None, gradient.new_ones(4, 5)

    twins = Twins(lambda: Tied(Product.apply), ["embedding"], mesh=line())
    with pytest.raises(RuntimeError, match=r"passed it to an autograd\.Function"):
        twins.model(twins.batch(0)).sum().backward()


@pytest.mark.ranks(2, 3, only=True)
def test_a_parameter_meets_a_ranks_own_batch_only_through_full_tensor(rank):
    def build():
        model = nn.Linear(4, 4)
        model.temperature = nn.Parameter(torch.tensor(2.0))
        return model

    def loss(model, x, rank):
        weight, temperature = (
            p.full_tensor() if isinstance(p, sw.ShardedTensor) else p
            for p in (model.weight, model.temperature)
        )
        return (F.linear(model(x), weight) / temperature).square().mean()

    twins = Twins(build, loss=loss, mesh=line())
    mine = twins.batch(rank).to(twins.device)
    for use in (
        lambda: F.linear(mine, twins.model.weight),
        lambda: mine / twins.model.temperature,
        lambda: (mine.sum() + twins.model.weight.norm()).square().backward(),
    ):
        with pytest.raises(ValueError, match="differs between ranks"):
            use()
    twins.train()


@pytest.mark.ranks(4, only=True, device="accelerator")
def test_hybrid_sharding_trains_and_resumes_in_another_shape(rank, rank_device, shared_tmp_path):
    square = init_device_mesh("cpu", (2, 2))
    for strategy, offload in zip(STRATEGIES, (True, False, False), strict=True):
        options = {"strategy": strategy, "cpu_offload": offload, "device": rank_device}
        twins = Twins(lambda: mlp(4, 5, 1), ["0"], mesh=square, **options)
        with sw.no_sync(twins.model):
            twins.backward()
        norm = nn.utils.clip_grad_norm_(twins.plain.parameters(), 0.1)
        torch.testing.assert_close(sw.clip_grad_norm_(twins.model, 0.1).cpu(), norm)
        twins.train()
        with sw.summon_full_params(twins.model, rank0_only=True, writeback=False):
            assert isinstance(twins.model[0][0].weight, sw.ShardedTensor) == (rank != 0)
    sw.save(shared_tmp_path, twins.model)
    for form in ({"mesh": DeviceMesh("cpu", [[3, 0], [1, 2]])}, {"mesh": line()}, {}):
        resumed = Twins(lambda: mlp(4, 5, 1), ["1"], **form)
        sw.load(shared_tmp_path, resumed.model)
        resumed.plain.load_state_dict(twins.plain.state_dict())
        resumed.train(1)


@pytest.mark.ranks(4, only=True)
def test_a_mesh_of_only_some_ranks_saves_and_loads(rank, shared_tmp_path):
    mesh = init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("stage", "replicate", "shard"))
    stage = rank // 2
    models = []
    for seed in (stage, 9):
        torch.manual_seed(seed)
        models.append(mlp(4, 3))
    expected = copy.deepcopy(models[0].state_dict())
    for model in models:
        sw.shard_module(model, mesh=mesh["replicate", "shard"])
    sw.save(shared_tmp_path / str(stage), models[0], torch.optim.SGD(models[0].parameters()))
    sw.load(shared_tmp_path / str(stage), models[1])
    torch.testing.assert_close(sw.full_state_dict(models[1]), expected)


@pytest.mark.ranks(3, device="accelerator")
@pytest.mark.parametrize("offload", [False, True])
def test_a_model_built_on_meta_draws_what_the_unsharded_one_does(offload, rank, rank_device):
    def build():
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
        model[2].weight = model[0].weight
        return model

    def initialise(model, seed):
        torch.manual_seed(seed)
        for layer in model:
            layer.reset_parameters()

    twins = Twins(build, mesh=line(), device=rank_device)
    with torch.device("meta"):
        twins.model = model = build()
        for module in (model[0], model):
            sw.shard_module(module, mesh=twins.mesh, device=rank_device, cpu_offload=offload)
    initialise(model, 0)
    with pytest.raises(RuntimeError, match="to_empty"):
        model(twins.batch(0))
    with pytest.raises(ValueError, match="to_empty"):
        sw.load_full_state_dict(model, twins.plain.state_dict())

    model.to_empty(device=rank_device)
    resting = torch.device("cpu") if offload else rank_device
    assert model[2].weight is model[0].weight
    assert (model[0].weight.device, model[1].running_mean.device) == (resting, rank_device)
    initialise(model, rank)
    drawn = build().to(resting)
    drawn[2].weight = drawn[0].weight
    initialise(drawn, 0)
    twins.plain.load_state_dict(drawn.state_dict())
    twins.train()


def test_meshes_that_cannot_be_used(world_size):
    mesh, model = line(), matrices()
    taken = matrices()
    taken[0].weight = nn.Parameter(sw.distribute(taken[0].weight, mesh, [sw.Shard(0)]))
    for module, options, message in [
        (model, {"mesh": mesh, "group": dist.group.WORLD}, "Pass only mesh="),
        (model, {"mesh": dist.group.WORLD}, "Pass a DeviceMesh"),
        (model, {"mesh": init_device_mesh("cpu", (1, 1, world_size))}, "has 3 dimensions"),
        (taken, {}, "To shard it further, pass mesh="),
        *[(taken, {"mesh": mesh}, "Use two dimensions of one mesh")] * (world_size > 1),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            sw.shard_module(module, **options)
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
