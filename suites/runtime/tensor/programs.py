"""Small tensor programs, drawn by Hypothesis, that run on plain and on sharded tensors alike."""

import itertools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

import shardwise as sw
from suites.runtime.tensor.oracle import assert_matches, choices, seeded, spread, warnings_as

# A step takes a tensor and a `Run`, from which it gets its options and its other operands.
STEPS = {
    "add": lambda x, r: torch.add(x, r.broadcastable(x), alpha=r.pick(1, 2, -1)),
    "add_self": lambda x, r: x - x * 3,
    "add_number": lambda x, r: r.pick(x + 10, 2.5 - x),
    "scale": lambda x, r: r.pick(x * 2, x / 4, -x, x * 0),
    "mul": lambda x, r: x * r.broadcastable(x),
    "div": lambda x, r: torch.div(x, r.like(x).abs() + 1, rounding_mode=r.pick(None, "floor")),
    "unary": lambda x, r: r.pick(torch.tanh, torch.sin, torch.square, F.gelu, F.silu)(x),
    "where": lambda x, r: torch.where(r.like(x) > 0.5, x, r.broadcastable(x)),
    "masked_fill": lambda x, r: x.masked_fill(r.broadcastable(x) > 0.5, 2),
    "plain_operand": lambda x, r: x * torch.arange(x.shape[-1]),
    "cast": lambda x, r: (r.like(x) * 3).to(r.pick(torch.int8, torch.float16, torch.bool)) + x,
    "sum": lambda x, r: x.sum(r.dims(x), keepdim=r.pick(False, True)),
    "mean": lambda x, r: x.mean(r.dims(x), keepdim=r.pick(False, True)),
    "total": lambda x, r: r.pick(torch.sum, torch.mean)(x),
    "norm": lambda x, r: torch.linalg.vector_norm(x + r.like(x), r.pick(2, 1), r.dims(x)),
    "extreme": lambda x, r: r.pick(torch.amax, torch.logsumexp)(x + r.like(x), r.dims(x)),
    "max": lambda x, r: (x + r.like(x)).max(r.dim(x), keepdim=r.pick(False, True))[r.pick(0, 1)],
    "any": lambda x, r: r.pick(torch.any, torch.all)(r.like(x) > 0.5, r.dim(x)),
    "var": lambda x, r: x.var(r.dims(x), correction=0),
    "cumsum": lambda x, r: x.cumsum(r.dim(x)),
    "softmax": lambda x, r: r.pick(torch.softmax, torch.log_softmax)(x, r.dim(x)),
    "layer_norm": lambda x, r: F.layer_norm(
        x, x.shape[-1:], r.new(x.shape[-1]), r.new(x.shape[-1]), eps=0.1
    ),
    "matmul": lambda x, r: x @ r.new(*x.shape[:-2], x.shape[-1], r.length()),
    "matvec": lambda x, r: x @ r.new(x.shape[-1]),
    "linear": lambda x, r: F.linear(x, r.new(n := r.length(), x.shape[-1]), r.new(n)),
    "mse": lambda x, r: F.mse_loss(x, r.like(x), reduction=r.pick("mean", "sum", "none")),
    "transpose": lambda x, r: x.transpose(r.dim(x), r.dim(x)),
    "permute": lambda x, r: x.permute(r.pick(*itertools.permutations(range(x.dim())))),
    "flatten": lambda x, r: x.flatten(*sorted([r.dim(x) % x.dim(), r.dim(x) % x.dim()])),
    "unflatten": lambda x, r: x.unflatten(r.dim(x), r.pick((2, -1), (-1, 2), (1, -1), (3, -1))),
    "squeeze": lambda x, r: r.pick(x.squeeze(), x.unsqueeze(r.dim(x)), x.squeeze(r.dim(x))),
    "expand": lambda x, r: x.expand(2, *(3 if n == 1 else -1 for n in x.shape)).clone(),
    "slice": lambda x, r: x.movedim(r.dim(x), 0)[r.pick(None, 1) : r.pick(9, -1) : r.pick(1, 2)],
    "select": lambda x, r: x.select(r.dim(x), r.pick(0, -1)),
    "split": lambda x, r: r.pick(*x.split(2, r.dim(x)), *x.unbind(r.dim(x))).clone(),
    "cat": lambda x, r: r.pick(torch.cat, torch.stack)([x, r.like(x), x], r.dim(x)),
    "contiguous": lambda x, r: x.contiguous(),
    "tril": lambda x, r: x.tril(),
    "no_rule": lambda x, r: r.pick(x.roll(1, r.dim(x)), x[torch.tensor([0, -1, 0])]),
    "no_rule_view": lambda x, r: x.diagonal(),
    "redistribute": lambda x, r: r.redistribute(x),
    "add_": lambda x, r: x.add_(r.broadcastable(x)),
    "number_": lambda x, r: r.pick(x.add_, x.mul_, x.fill_)(3),
    "unary_": lambda x, r: r.pick(x.sin_, x.neg_, x.zero_)(),
    "copy_": lambda x, r: x.copy_(r.broadcastable(x)),
    "setitem": lambda x, r: x.__setitem__(r.pick(0, -1, slice(1, None)), 7) or x,
    "no_rule_": lambda x, r: x.index_fill_(r.dim(x), torch.tensor([0]), 5),
    "unsqueeze_": lambda x, r: x.clone().unsqueeze_(r.dim(x)).transpose_(0, -1),
}


@dataclass(frozen=True)
class Program:
    shape: tuple[int, ...]
    dtype: torch.dtype
    steps: tuple[str, ...]
    seed: int  # of the values, the placements and each step's options


programs = st.builds(
    Program,
    shape=st.lists(st.sampled_from([4, 6, 3, 1, 2, 5, 12]), min_size=1, max_size=3).map(tuple)
    | st.sampled_from([(4, 6), (6, 4, 2), (3, 0), ()]),
    dtype=st.sampled_from([torch.float64, torch.float64, torch.float64, torch.int64]),
    steps=st.lists(st.sampled_from(list(STEPS)), min_size=3, max_size=6).map(tuple),
    seed=st.integers(0, 2**31),
)


class Run:
    """One execution of a program: on plain tensors if there is no mesh."""

    def __init__(self, program, mesh=None):
        self.program, self.mesh = program, mesh
        self.leaves = []
        self.reseed(0)
        self.values = [self.new(*program.shape).clone()]

    def reseed(self, step):
        self.options = torch.Generator().manual_seed(self.program.seed + step)
        self.layouts = torch.Generator().manual_seed(self.program.seed - step - 1)

    def step(self, index):
        self.reseed(index + 1)
        # Mostly the latest, but going back is what writes to the base of a live view.
        x = self.pick(*self.values[-1:] * 3, *self.values)
        self.values.append(STEPS[self.program.steps[index]](x, self))

    def pick(self, *options):
        return options[torch.randint(len(options), (), generator=self.options)]

    def length(self):
        return self.pick(1, 3, 4)

    def dim(self, x):
        return self.pick(*range(-x.dim(), x.dim()), 0)

    def dims(self, x):
        return sorted({self.dim(x) % max(x.dim(), 1) for _ in range(2)})

    def placements(self, ndim, dtype):
        options = choices(ndim)[: -1 if dtype == torch.bool else None]
        drawn = torch.randint(len(options), (self.mesh.ndim,), generator=self.layouts)
        return [options[index] for index in drawn]

    def new(self, *shape):
        dtype = self.program.dtype
        whole = seeded(*shape, seed=self.pick(*range(1000))) * (1 if dtype.is_floating_point else 4)
        leaf = whole.to(dtype).requires_grad_(dtype.is_floating_point)
        if self.mesh:
            leaf = spread(leaf, self.mesh, self.placements(len(shape), dtype))
        self.leaves.append(leaf)
        return leaf

    def like(self, x):
        return self.new(*x.shape)

    def broadcastable(self, x):
        return self.new(*(self.pick(n, n, 1) for n in x.shape[self.pick(0, 0, 1) :]))

    def redistribute(self, x):
        return x.redistribute(self.placements(x.dim(), x.dtype)) if self.mesh else x.clone()

    def gradients(self):
        outputs = [value for value in self.values if value.requires_grad]
        self.reseed(-2)
        leaves = list(self.leaves)
        upstream = [self.like(output).detach().to(output.dtype) for output in outputs]
        return torch.autograd.grad(outputs, leaves, upstream, allow_unused=True)


def valid_steps(program):
    """Those that plain torch accepts after the ones before: a 0-D tensor has no rows to slice."""
    valid = []
    for index in range(len(program.steps)):
        trial = Run(program)
        try:
            for step in [*valid, index]:
                trial.step(step)
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
            continue
        valid.append(index)
    return valid


def check(program, mesh):
    """Compare every value, after all writes, and every gradient. Say which steps ran."""
    with warnings_as("ignore"):
        steps = valid_steps(program)
        plain, sharded = Run(program), Run(program, mesh)
        for index in steps:
            plain.step(index)
            sharded.step(index)
        for actual, expected in zip(sharded.values, plain.values, strict=True):
            assert_matches(actual, expected, mesh)
        try:
            gradients = plain.gradients()
        except RuntimeError:  # integers, or a write spoiled what autograd had saved
            return [program.steps[index] for index in steps]
        for actual, expected in zip(sharded.gradients(), gradients, strict=True):
            if expected is None:
                assert actual is None
            elif isinstance(actual, sw.ShardedTensor):
                assert_matches(actual, expected, mesh)
            else:  # torch makes some all-zero gradients from nothing
                torch.testing.assert_close(actual, expected)
    return [program.steps[index] for index in steps] + ["backward"]
