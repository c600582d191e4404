"""Steps before a `compare` block: their rounding passes, and their bugs do not."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import rankwise
from suites.harness.numerics.test_compare import differs, mine
from suites.harness.numerics.transformer import Attention, Shape

pytestmark = [
    pytest.mark.ranks(2, backend="threads"),
    pytest.mark.filterwarnings("error:rankwise.compare"),
]


class Twins:
    """The gradient of the keys' bias is nothing but rounding, and Adam takes steps along it."""

    def __init__(self, optimizer=torch.optim.AdamW, dtype=torch.float32):
        torch.manual_seed(0)
        self.reference = Attention(Shape(heads=1)).to(dtype)
        self.model = copy.deepcopy(self.reference)
        self.rows = torch.randn(8, 5, 8, dtype=dtype)
        self.optimizers = [optimizer(each.parameters()) for each in (self.model, self.reference)]

    def reduce(self, parameter):
        dist.all_reduce(parameter.grad)
        parameter.grad /= 2

    def train(self, steps=3, autocast=False):
        for _ in range(steps):
            with torch.autocast("cpu", enabled=autocast):
                outputs = self.model(mine(self.rows)), self.reference(self.rows)
            for output in outputs:
                output.float().square().mean().backward()
            for parameter in self.model.parameters():
                self.reduce(parameter)
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()

    def evaluate(self):
        with torch.no_grad():
            self.model(mine(self.rows)), self.reference(self.rows)

    def agree(self):
        with rankwise.compare(self.model, self.reference):
            self.evaluate()

    def differ(self, place):
        """In an evaluation, and in a step."""
        for block in (self.evaluate, lambda: self.train(1)):
            with differs(self.model, self.reference, place):
                block()


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.RMSprop, torch.optim.Adagrad])
def test_their_rounding_passes(optimizer):
    twins = Twins(optimizer)
    twins.train()
    assert not torch.allclose(twins.model.k.bias, twins.reference.k.bias)
    twins.agree()
    twins.train()
    with rankwise.compare(twins.model, twins.reference):
        twins.train(1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_scaled_gradient_fails_though_adam_hides_it(dtype):
    twins = Twins(dtype=dtype)
    twins.reduce = lambda parameter: dist.all_reduce(parameter.grad)
    twins.train()
    twins.differ(r"the steps before the block, out.bias.grad\n\n.* times the reference \(the numb")


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_a_scaled_gradient_fails_under_sgd(momentum):
    twins = Twins(lambda parameters: torch.optim.SGD(parameters, lr=0.01, momentum=momentum))
    twins.train()
    twins.agree()
    twins.model.v.weight.register_hook(lambda gradient: 1.1 * gradient)
    twins.train(1)
    twins.differ("the start, v.weight")


def test_sgd_may_move_a_parameter_whose_gradient_is_only_rounding():
    twins = Twins(lambda parameters: torch.optim.SGD(parameters, lr=1.0, momentum=0.9))
    twins.model.k.bias.register_hook(torch.neg)  # the same rounding could have had either sign
    twins.train(autocast=True)
    with rankwise.compare(twins.model, twins.reference), torch.autocast("cpu"):
        twins.evaluate()

    twins.model.v.bias.register_hook(torch.neg)
    twins.train(1, autocast=True)
    with differs(twins.model, twins.reference, "the start, v.bias"), torch.autocast("cpu"):
        twins.evaluate()


def step_under_autocast(module, make_optimizer, rows, factor=1):
    """Keep the optimiser that this returns, or `compare` cannot see its state."""
    optimizer = make_optimizer(module.parameters())
    with torch.autocast("cpu"):
        (module(rows).sum() * factor).backward()
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def with_momentum(parameters):
    return torch.optim.SGD(parameters, lr=0.001, momentum=0.9)


def step_across_a_relu(optimizer, near_the_kink, factor):
    """For some activations, an input's last digit decides whether they have a gradient."""
    reference = nn.Sequential(nn.Linear(1, 64), nn.ReLU())
    nn.init.ones_(reference[0].weight).requires_grad_(False)
    nn.init.zeros_(reference[0].bias).detach()[:near_the_kink] = -1
    model, optimizers = copy.deepcopy(reference), []
    model[0].bias.register_hook(lambda gradient: gradient * factor)
    for each, last_digit in ((model, 2**-7), (reference, 0)):
        rows = torch.tensor([[1.0 + last_digit], [2.0]])
        optimizers.append(step_under_autocast(each, optimizer, rows))
    with rankwise.compare(model, reference), torch.autocast("cpu"), torch.no_grad():
        model(torch.ones(1, 1)), reference(torch.ones(1, 1))


@pytest.mark.parametrize(
    ("optimizer", "near_the_kink"),
    [(torch.optim.Adam, 2), (with_momentum, 6)],
    ids=["adam", "sgd"],
)
def test_what_rounding_across_a_relu_explains_gets_a_warning(optimizer, near_the_kink):
    step_across_a_relu(optimizer, near_the_kink=0, factor=1)
    with pytest.warns(UserWarning, match=r"the steps before the block: 0\.bias.* could a bug"):
        step_across_a_relu(optimizer, near_the_kink, factor=1)
    with pytest.raises(AssertionError, match=r"0\.bias"):
        step_across_a_relu(optimizer, near_the_kink, factor=2)


@pytest.mark.parametrize(
    "optimizer",
    [torch.optim.Adam, with_momentum],
    ids=["adam", "sgd"],
)
def test_many_relus_excuse_no_scaled_gradient(optimizer):
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(8, 32), *(nn.ReLU() for _ in range(24)))
    model, rows, optimizers = copy.deepcopy(reference), torch.randn(16, 8), []
    for each, factor in ((model, 0.75), (reference, 1)):
        optimizers.append(step_under_autocast(each, optimizer, rows, factor))
    with differs(model, reference, r".*, 0\.(weight|bias)"), torch.autocast("cpu"), torch.no_grad():
        model(rows), reference(rows)


def test_a_small_parameter_is_not_measured_against_another_module():
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 8))
    reference[1].weight.detach().div_(100)
    model, rows, optimizers = copy.deepcopy(reference), torch.randn(16, 8), []
    model[0].bias.register_hook(lambda gradient: 2 * gradient)
    for each in (model, reference):
        optimizers.append(step_under_autocast(each, with_momentum, rows))
    with differs(model, reference, "the start, 0.bias"), torch.autocast("cpu"), torch.no_grad():
        model(rows), reference(rows)


def test_a_missing_all_reduce_fails():
    twins = Twins()
    reduce = twins.reduce
    twins.reduce = lambda parameter: parameter is twins.model.v.weight or reduce(parameter)
    twins.train()
    twins.differ(r"the start, v.weight\n\n.*replica on rank 1 differs(.|\n)*gradients differed")


def test_the_gradient_that_is_most_plainly_wrong_is_named():
    twins = Twins()
    twins.model.v.weight.register_hook(lambda gradient: gradient * torch.arange(8))
    twins.train()
    twins.differ("the steps before the block, v.weight.grad")


def test_a_parameter_that_only_the_reference_trained_fails():
    twins = Twins()
    twins.optimizers[0] = torch.optim.AdamW(list(twins.model.parameters())[1:])
    twins.train(1)
    twins.differ(r"the start, q.weight(.|\n)*only the reference's optimiser has stepped it")


def test_a_small_error_in_gradients_is_not_excused_by_the_drift_that_it_causes():
    twins = Twins()
    twins.model.v.weight.register_hook(lambda gradient: gradient + 0.003 * gradient.flip(0))
    twins.train()
    twins.differ("the steps before the block, v.weight.grad")


def test_a_wrong_weight_fails_whenever_it_was_loaded():
    twins = Twins()
    twins.train()
    twins.model.v.weight.detach()[0, 0] += 0.001
    twins.differ(r"the start, v.weight(.|\n)*its gradients agreed")

    twins = Twins()
    nn.init.eye_(twins.model.v.weight)
    twins.train()
    twins.differ("the start, v.weight")


def test_it_says_when_it_cannot_tell_and_its_advice_works():
    twins = Twins()
    twins.train(autocast=True)
    with differs(twins.model, twins.reference, r"the steps before(.|\n)*cannot be told apart"):
        twins.evaluate()
    twins.reference.load_state_dict(twins.model.state_dict())
    twins.agree()

    twins = Twins()
    twins.train()
    twins.optimizers.append(twins.optimizers)  # garbage that is not yet collected counts as gone
    twins.optimizers = []
    with differs(twins.model, twins.reference, r"the start, k.bias(.|\n)*keep both optimisers"):
        twins.evaluate()


def step_and_evaluate(later_error):
    """The rows are alike, as tokens become in a deep model, so they all lie along the update."""
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(4096, 16), nn.Linear(16, 16))
    model, rows = copy.deepcopy(reference), torch.randn(4096) + torch.randn(8, 4096) / 10
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.02) for each in (model, reference)]
    # As large as a gradient's rounding may be. The step is so long that it turns outputs round.
    model[0].weight.register_hook(lambda gradient: gradient * (1 + 2e-5))
    with rankwise.compare(model, reference):
        for each, optimizer in zip((model, reference), optimizers, strict=True):
            each(rows).square().mean().backward()
            optimizer.step()
        with torch.no_grad():
            model(rows * (1 + later_error)), reference(rows)


def test_an_error_of_weights_that_lies_along_their_inputs_passes():
    step_and_evaluate(later_error=0)


def test_it_hides_no_small_bug_in_the_next_step():
    with pytest.raises(AssertionError, match="step 2, forward, 0\n"):
        step_and_evaluate(later_error=1e-3)


def test_weights_that_were_only_cast_widen_nothing_by_their_fan_in():
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 16))
    model, rows = copy.deepcopy(reference).half(), torch.randn(4, 1024)
    model[1].register_forward_hook(lambda module, args, output: output * 1.02)
    with differs(model, reference, "step 1, forward, 1\n"), torch.no_grad():
        model(rows.half()), reference(rows)


@pytest.mark.parametrize("rate", [1e-4, 1e-3])
def test_updates_that_bfloat16_rounds_away_pass(rate):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4096, 16), nn.Linear(16, 16)).bfloat16()
    reference = copy.deepcopy(model).float()
    rows = (torch.randn(4096) + torch.randn(8, 4096) / 10).bfloat16()
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    its_optimizer = torch.optim.SGD(reference.parameters(), lr=rate)
    with rankwise.compare(model, reference):
        for _ in range(3):
            model(rows).float().square().mean().backward()
            reference(rows.float()).square().mean().backward()
            for each in (optimizer, its_optimizer):
                each.step()
                each.zero_grad()
