"""What would take a shard for the whole parameter is made right, or is refused."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import rankwise
import shardwise as sw
from suites.runtime.devices import gpu
from suites.runtime.params.twins import STRATEGIES, Twins, forms, mlp

pytestmark = pytest.mark.ranks(2, only=True)


def matrix():
    return nn.Linear(4, 8, bias=False)


class Normalised(torch.optim.Optimizer):
    """Divides each gradient by its norm over `dims`, which it may sum over the ranks."""

    def __init__(self, parameters, lr=0.0, dims=None, communicates=False):
        super().__init__(parameters, {"lr": lr, "dims": dims, "communicates": communicates})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                squares = parameter.grad.square().sum(group["dims"], keepdim=True)
                if group["communicates"]:
                    dist.all_reduce(squares)
                parameter.sub_(group["lr"] * parameter.grad / squares.sqrt())


def test_optimisers_that_mix_rows_are_refused_for_plain_shards():
    twins = Twins(matrix)
    twins.backward()
    for kind in (torch.optim.Adafactor, torch.optim.Muon, torch.optim.LBFGS, Normalised):
        with pytest.raises(TypeError, match=f"{kind.__name__} is not element-wise.*mesh="):
            kind(twins.model.parameters()).step(lambda: 0.0)
    twins.check()


def test_optimisers_that_are_right_on_plain_shards_keep_working():
    for strategy, ours, theirs in [
        ("full_shard", {"dims": 1}, {"dims": 1}),
        ("full_shard", {"communicates": True}, {}),
        ("no_shard", {}, {}),
    ]:
        twins = Twins(matrix, strategy=strategy)
        twins.backward()
        state = torch.get_rng_state()
        with rankwise.calls() as calls:
            Normalised(twins.model.parameters(), 0.1, **ours).step()
        assert len(str(calls).splitlines()) == ("communicates" in ours)
        assert torch.equal(torch.get_rng_state(), state)
        Normalised(twins.plain.parameters(), 0.1, **theirs).step()
        twins.check()


def test_an_optimiser_that_has_state_for_whole_parameters():
    model = matrix()
    optimizer = torch.optim.Adagrad(model.parameters())
    sw.shard_module(model)(torch.ones(4)).sum().backward()
    with pytest.raises(RuntimeError, match="Make the optimiser after sharding, or pass mesh="):
        optimizer.step()


@pytest.mark.filterwarnings("error")
def test_grad_scaler_skips_a_step_on_every_rank_when_one_row_overflows():
    for form, fused in itertools.product(forms(), (False, True)):
        twins, scales = Twins(matrix, **form), []
        for model in (twins.plain, twins.model):
            scaler = torch.amp.GradScaler(model.weight.device.type)
            optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=fused)
            for factor in (1e36, 1, 1):
                loss = (model(twins.batch(0)).cpu() * torch.tensor([factor] + [1.0] * 7)).mean()
                scaler.scale(loss.to(model.weight.device)).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
            scales.append(scaler.get_scale())
        assert scales == [2**15] * 2
        twins.check()


def test_ddp_around_shards_or_tables_is_refused_before_it_writes():
    bags = sw.EmbeddingBags([sw.Table("a", rows=6, dim=2, features=["a"])])
    inners = [sw.shard_module(matrix(), **form) for form in forms()]
    inners += [sw.shard_embeddings(bags, {"a": plan}) for plan in ("row_wise", "table_wise")]
    for inner in inners:
        before = sw.full_state_dict(inner)
        with pytest.raises(ValueError, match=r"would overwrite the shards of 0\..*mesh="):
            DistributedDataParallel(nn.Sequential(inner, nn.Linear(2, 1)))
        torch.testing.assert_close(sw.full_state_dict(inner), before)


@pytest.mark.ranks(4, only=True)
def test_groups_that_cross(rank):
    mesh = init_device_mesh("cpu", (2, 2))
    twins = Twins(matrix, group=mesh.get_group(1))
    with pytest.raises(ValueError, match="For hybrid sharding, pass both a 2-D mesh="):
        sw.shard_module(nn.Sequential(twins.model), strategy="no_shard", group=mesh.get_group(0))

    # DDP across the groups averages like shards, which is right.
    replicated = DistributedDataParallel(twins.model, process_group=mesh.get_group(0))
    replicated(twins.batch(rank)).sum().backward()
    (sum(twins.plain(twins.batch(r)).sum() for r in range(4)) / 4).backward()
    torch.testing.assert_close(
        twins.model.weight.grad.cpu(), twins.plain.weight.grad.chunk(2)[rank % 2]
    )


def test_save_pretrained_writes_only_whole_weights():
    class Pretrained(nn.Sequential):
        def save_pretrained(self):
            return {key: value.clone() for key, value in self.state_dict().items()}

    for form in forms():
        twins = Twins(lambda: Pretrained(matrix()), **form)
        with pytest.raises(RuntimeError, match=r"one rank's shard of 0\.weight"):
            twins.model.save_pretrained()
        with sw.summon_full_params(twins.model):
            torch.testing.assert_close(
                twins.model.save_pretrained(), twins.plain.state_dict(), check_device=False
            )


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(mlp(4, 4) for _ in range(2))

    def forward(self, x, choices):
        return [self.experts[choice](x) for choice in choices]


@pytest.mark.ranks(2, only=True, device="accelerator")
def test_ranks_that_run_different_units_of_one_size(rank, rank_device):
    for form, strategy, device in itertools.product(forms(), STRATEGIES, ("cpu", rank_device)):
        options = {"strategy": strategy, "device": device, "param_dtype": torch.bfloat16, **form}
        model = Twins(Mixture, ["experts.0", "experts.1"], **options).model
        x = torch.ones(4, device=device)
        if strategy != "no_shard":
            with pytest.raises(RuntimeError, match="Ranks ran different sharded modules"):
                model.experts[rank](x)
        outputs = model(x, [0, 1])
        with pytest.raises(RuntimeError, match="Ranks ran different sharded modules"):
            outputs[rank].sum().backward()


@pytest.mark.ranks(4, only=True)
def test_replicas_that_run_different_units(rank):
    model = Twins(Mixture, ["experts.0", "experts.1"], mesh=init_device_mesh("cpu", (2, 2))).model
    with pytest.raises(RuntimeError, match="Ranks ran different sharded modules"):
        model.experts[rank // 2](torch.ones(4, device=gpu())).sum().backward()
