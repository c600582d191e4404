"""Models of awkward shapes train as they do unsharded."""

import collections
import dataclasses
import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from suites.runtime.params.twins import STRATEGIES, Twins, forms, local, mlp, my_rows

pytestmark = pytest.mark.ranks(2)


class Net(nn.Module):
    """Some parts, and a function of (self, x) to be the forward."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.run(self, *args, **kwargs)


def each_strategy(build, units=(), **options):
    for form, strategy in itertools.product(forms(), STRATEGIES):
        print(strategy, form)
        yield Twins(build, units, strategy=strategy, **form, **options)


def train(build, units=(), **options):
    for twins in each_strategy(build, units, **options):
        twins.train()


def square():
    return mlp(4, 4, 4)


@pytest.mark.ranks(1, 3, device="accelerator")
@pytest.mark.parametrize("offload", [False, True])
def test_nested_units(offload, rank_device):
    units = ["0.0", "0", "2"]
    train(lambda: mlp(4, 5, 7, 2), units, device=rank_device, cpu_offload=offload)


def test_ranks_start_from_rank_0s_values(rank):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Linear(4, 5)
        model.register_buffer("noise", torch.randn(3))
        model.register_buffer("mask", torch.rand(9) > 0.5)
        return model

    state = sw.full_state_dict(sw.shard_module(build(rank)))
    torch.testing.assert_close(state, build(0).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("form", [0, 1], ids=["mesh", "plain"])
def test_a_model_that_ran_and_got_an_optimiser_before_sharding(form):
    torch.manual_seed(0)
    model, x = square(), torch.ones(4)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    earlier = model(x).sum()
    earlier.backward()
    expected = {name: (p - p.grad).detach() for name, p in model.named_parameters()}
    sw.shard_module(model, **forms()[form])(x).sum().backward()
    optimizer.step()
    torch.testing.assert_close(sw.full_state_dict(model), expected)


@pytest.mark.parametrize("units", ["", "0", "210"])
def test_a_weight_tied_between_units_trains_as_one(units):
    def build():
        model = mlp(4, 4, 4, 4)
        model[2][0].weight = model[0][0].weight
        return model

    train(build, units)


def test_a_module_shared_by_a_unit_and_its_parent():
    def build():
        shared = nn.Linear(4, 4)
        return nn.Sequential(shared, nn.Sequential(shared, nn.Linear(4, 4)), shared)

    train(build, ["1"])


@pytest.mark.parametrize("frozen", ["0", "1", "1.0.bias"])
def test_frozen_parameters(frozen):
    def build():
        model = mlp(4, 5, 6, 2)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not name.startswith(frozen))
        return model

    train(build, ["0", "1", "2"])


def test_parameters_thawed_between_steps():
    for twins in each_strategy(square, ["0", "1"]):
        for trainable in (False, True):
            for model in (twins.model, twins.plain):
                model[1].requires_grad_(trainable)
            twins.train(1)


@pytest.mark.ranks(3)
def test_ranks_that_use_different_parameters():
    def pick(self, x, rank):
        # Rank 2 uses none of them, and no rank uses the last.
        return self.heads[rank](x) if rank < 2 else x * 2

    def build():
        heads = [Net(pick, heads=nn.ModuleList(nn.Linear(4, 4) for _ in range(3))) for _ in "ac"]
        return Net(
            lambda self, x, rank: self.c(self.b(self.a(x, rank)), rank),
            a=heads[0],
            b=nn.Linear(4, 4),
            c=heads[1],
        )

    train(build, "abc", loss=lambda model, x, rank: model(x, rank).square().mean())


def test_a_unit_called_twice_and_one_never_called():
    def build():
        return Net(lambda s, x: s.a(s.b(s.a(x))), idle=square(), a=square(), b=square())

    train(build, ["idle", "a", "b"])


def test_two_forwards_before_one_backward():
    train(square, ["0", "1"], loss=lambda model, x, rank: (model(x) * model(x + 1)).mean())


def test_units_whose_order_changes_from_step_to_step():
    def run(self, x):
        for name in self.order:
            x = getattr(self, name)(x)
        return x

    for twins in each_strategy(lambda: Net(run, a=square(), b=square(), c=square()), "abc"):
        for order in ("abc", "cba", "a", "abcab"):
            twins.model.order = twins.plain.order = order
            twins.train(1)


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Result:
    parts: dict
    label: str


def test_nested_outputs_and_keyword_inputs():
    def run(self, *, x):
        hidden = self.a(x)
        parts = {"pair": Pair(hidden, [self.b(hidden), hidden.argmax()]), "unused": self.c(x)}
        return Result(parts, "text"), None, hidden.detach()

    def loss(model, x, rank):
        result, _, detached = model(x=x)
        assert not detached.requires_grad
        return (result.parts["pair"].left * result.parts["pair"].right[0]).mean()

    train(lambda: Net(run, a=square(), b=square(), c=square()), ["b"], loss=loss)


def test_outputs_hidden_in_an_object():
    def build():
        return Net(lambda s, x: torch.distributions.Normal(s.a(x), 1.0), a=square())

    train(build, loss=lambda model, x, rank: model(x).log_prob(x).mean())


def test_an_output_that_is_a_view_of_a_parameter():
    def build():
        table = Net(lambda s, n: s.weight[:n], weight=nn.Parameter(torch.randn(8, 4)))
        return Net(lambda s, x: s.a(x * s.table(len(x))), a=square(), table=table)

    train(build, ["table", "a"])


def test_inputs_and_outputs_written_in_place():
    def build():
        inner = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4))
        return Net(lambda s, x: s.b(s.a(x[None])).mul_(2), a=nn.Linear(4, 4), b=inner)

    train(build, "ab")


@pytest.mark.ranks(1, 4)
def test_scalar_empty_and_one_row_parameters_of_several_dtypes():
    def build():
        return Net(
            lambda s, x: (s.row(x) * s.scale + s.wide.sum() + s.none.sum() + s.count).float(),
            row=nn.Linear(17, 1),
            scale=nn.Parameter(torch.tensor(2.0)),
            wide=nn.Parameter(torch.randn(3, 2, dtype=torch.float64).t()),
            none=nn.Parameter(torch.empty(0, 3)),
            count=nn.Parameter(torch.tensor([3]), requires_grad=False),
        )

    train(build, ["row"], width=17)


def test_layers_that_treat_their_parameters_specially():
    def run(self, x):
        x = self.lstm(x + self.table(x.argmax(1)))[0]
        return self.normed(self.attention(x, x, x)[0])

    def build():
        return Net(
            run,
            table=nn.Embedding(4, 4, sparse=True),
            lstm=nn.LSTM(4, 4),
            attention=nn.MultiheadAttention(4, 2),
            normed=nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
        )

    for twins in each_strategy(build, ["table", "lstm", "attention", "normed"]):
        for _ in range(2):
            twins.backward()
            twins.check()


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    saving = functools.partial(checkpoint, use_reentrant=reentrant)
    forwards = {
        "around a unit": lambda s, x: saving(s.b, saving(s.a, s.first(x))),
        "around two": lambda s, x: saving(lambda y: s.b(s.a(y)).sin(), s.first(x)),
        "around one twice": lambda s, x: saving(lambda y: s.a(s.a(y)), s.first(x)),
        "within a unit": lambda s, x: s.b(saving(s.first, s.a(x))),
        "around a unit and its parent's layer": lambda s, x: saving(
            lambda y: s.b(s.first(y)), s.a(s.first(x))
        ),
    }

    def build(run):
        return Net(run, first=mlp(4, 4), a=square(), b=mlp(4, 4))

    for label, run in forwards.items():
        print(label)
        for twins in each_strategy(functools.partial(build, run), ["a.0", "a", "b"]):
            twins.backward()
            twins.check()


def test_two_backward_passes_through_a_retained_graph():
    for twins in each_strategy(square, ["0", "1"]):
        for model in (twins.model, twins.plain):
            loss = model(twins.batch(0)).square().mean()
            loss.backward(retain_graph=True)
            loss.backward()
        twins.check()


def test_a_module_that_calls_backward_in_its_own_forward():
    def run(self, x):
        self.a(self.own(x)).sum().backward()
        return self.a(self.own(x))

    for twins in each_strategy(lambda: Net(run, own=square(), a=square()), ["a"]):
        for model in (twins.model, twins.plain):
            model(twins.batch(0)).square().sum().backward()
        twins.check()


def test_a_gradient_penalty():
    def penalty(model, x, rank):
        output = model(x.requires_grad_())
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return output.mean() + slope.square().mean()

    train(square, ["0", "1"], loss=penalty)


def test_transforms_of_torch_func_with_respect_to_inputs():
    def penalty(model, x, rank):
        slope = torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x)
        return slope.square().mean()

    train(square, ["0"], loss=penalty)


def test_generate_may_call_the_module_or_only_its_layers():
    class Generating(Net):
        generation_config = None

        @torch.no_grad()
        def generate(self, x):
            return self.a(self(self.own(x)))

    def build():
        return Generating(lambda s, x: s.own(s.a(x)), own=square(), a=square())

    for twins in each_strategy(build, ["a"]):
        x = twins.batch(0)
        torch.testing.assert_close(
            twins.model.generate(x.to(twins.device)).cpu(), twins.plain.generate(x)
        )
        twins.train(1)


def test_autograd_grad_gives_shards_and_leaves_grad_alone():
    twins = Twins(square, ["0", "1"])
    x = twins.batch(0)
    ours, theirs = (
        torch.autograd.grad(model(x).sum(), list(model.parameters()))
        for model in (twins.model, twins.plain)
    )
    torch.testing.assert_close(ours, tuple(map(my_rows, theirs)), check_device=False)
    twins.check()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.ranks(2, device="accelerator")
def test_evaluation_between_steps(mode, rank, rank_device):
    for twins in each_strategy(square, ["0", "1"], device=rank_device):
        twins.backward()
        with mode():
            output = twins.model(twins.batch(rank).to(rank_device))
            torch.testing.assert_close(output.cpu(), twins.plain(twins.batch(rank)))
        assert not output.requires_grad
        twins.train(1)


def test_batch_statistics_are_per_rank(rank):
    for twins in each_strategy(lambda: nn.Sequential(nn.BatchNorm1d(4), square()), ["0"]):
        twins.backward()
        twins.check()
        torch.testing.assert_close(
            twins.model[0].running_mean.cpu(), 0.1 * twins.batch(rank).mean(0)
        )


@pytest.mark.ranks(2, device="accelerator")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_mixed_precision_is_the_cast_model_with_float32_shards(dtype, world_size, rank_device):
    def build():
        return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))

    for offload, reduce_dtype in [(False, None), (True, torch.float32)]:
        options = {"param_dtype": dtype, "reduce_dtype": reduce_dtype, "cpu_offload": offload}
        for twins in each_strategy(build, ["0"], device=rank_device, **options):
            plain = twins.plain.to(rank_device)
            plain[0].to(dtype), plain[2].to(dtype)
            batches = [twins.batch(rank).to(rank_device) for rank in range(world_size)]
            losses = [plain(batch.to(dtype)).square().sum() for batch in batches]
            each = [torch.autograd.grad(loss, list(plain.parameters())) for loss in losses]
            loss = twins.model(batches[dist.get_rank()]).square().sum()
            torch.testing.assert_close(loss, losses[dist.get_rank()], rtol=0, atol=0)
            loss.backward()
            for shard, *grads in zip(twins.model.parameters(), *each, strict=True):
                assert shard.dtype == shard.grad.dtype == torch.float32
                grads = my_rows(torch.stack(grads, -1).cpu().float(), twins.strategy)
                # Each rank's term and each partial sum is rounded once, in the dtype of the sum.
                info = torch.finfo(reduce_dtype or dtype)
                bound = info.eps * (grads.abs().sum(-1) + world_size * info.smallest_normal)
                assert ((local(shard.grad).cpu() - grads.mean(-1)).abs() <= bound).all()


@pytest.mark.ranks(3)
def test_a_subgroup_trains_by_itself(rank, world_size):
    members = list(range(world_size))[-2:]
    group = dist.new_group(members)
    if rank not in members:
        with pytest.raises(ValueError, match="not in the group"):
            sw.shard_module(square(), group=group)
        return
    twins = Twins(square, ["0"], group=group)
    twins.model(twins.batch(rank)).sum().backward()
    (sum(twins.plain(twins.batch(r)).sum() for r in members) / len(members)).backward()
    norm = nn.utils.clip_grad_norm_(twins.plain.parameters(), 0.1)
    torch.testing.assert_close(sw.clip_grad_norm_(twins.model, 0.1).cpu(), norm)
    for model in (twins.model, twins.plain):
        torch.optim.SGD(model.parameters(), lr=1).step()
    torch.testing.assert_close(sw.full_state_dict(twins.model), twins.plain.state_dict())


@pytest.mark.ranks(1)
def test_a_compiled_model():
    for form in forms():
        twins = Twins(square, ["0", "1"], **form)
        twins.model.compile(backend="aot_eager")
        twins.train()


class Fails(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise ZeroDivisionError


@pytest.mark.parametrize("fault", [lambda x: 1 / 0, Fails.apply], ids=["forward", "backward"])
def test_training_goes_on_after_an_exception(fault):
    def build():
        inner = Net(lambda s, x: s.fault(s.layer(x)), layer=square(), fault=torch.sin)
        return nn.Sequential(square(), inner, nn.Linear(4, 2))

    for twins in each_strategy(build, ["0", "1"]):
        twins.model[1].fault = fault
        with pytest.raises(ZeroDivisionError):
            twins.model(twins.batch(0)).sum().backward()
        twins.model[1].fault = torch.sin
        twins.model.zero_grad()
        twins.check()
        twins.train()


def test_a_unit_that_feeds_a_sharded_tensor(world_size):
    twins, x = Twins(lambda: mlp(4, 4, 5), ["0"]), torch.ones(2, 4)
    mesh = init_device_mesh(torch.device(twins.device).type, (world_size,))
    weight = torch.arange(15.0).view(5, 3)
    sharded = sw.distribute(weight, mesh, [sw.Shard(1)])
    (twins.plain(x) @ weight).sum().backward()
    (twins.model(x) @ sharded).sum().backward()
    twins.check()
