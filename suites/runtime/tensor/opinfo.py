"""Run the samples of torch's OpInfo database on sharded tensors, and on plain ones as the oracle.

Import this in a rank only. The database takes seconds to build, and changes torch's global flags.
"""

import itertools
import random
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import shardwise as sw
from suites.runtime.tensor.oracle import piece_of

DTYPE = torch.float32
TOLERANCE = {"rtol": 1e-3, "atol": 1e-3, "equal_nan": True}
SAMPLES_AN_OP = 3
MOST_ELEMENTS = 20_000


def has_an_oracle(op):
    # Older torch has no such flag, and there `empty` and its like are known by their names.
    is_arbitrary = getattr(op, "has_nondeterministic_output", "empty" in op.name)
    return op.supports_dtype(DTYPE, "cpu") and not is_arbitrary


OPS = {op.full_name: op for op in op_db if has_an_oracle(op)}


def is_tensor(value):
    return isinstance(value, torch.Tensor)


def has_no_tensor(value):
    return not any(map(is_tensor, pytree.tree_leaves(value)))


class Sample:
    """One set of arguments for an op, in which the tensors can be replaced."""

    def __init__(self, given):
        # A container with no tensor stays whole, or a torch.Size would come back as a tuple.
        arguments = ((given.input, *given.args), given.kwargs)
        self._leaves, self._structure = pytree.tree_flatten(arguments, is_leaf=has_no_tensor)
        self.tensors = [leaf.detach() for leaf in self._leaves if is_tensor(leaf)]
        self.differentiable_part = given.output_process_fn_grad

    def can_be_sharded(self):
        dense = all(t.layout == torch.strided and t.numel() <= MOST_ELEMENTS for t in self.tensors)
        return dense and bool(self.tensors)

    def copies(self):
        return [tensor.clone(memory_format=torch.contiguous_format) for tensor in self.tensors]

    def call(self, function, tensors):
        remaining = iter(tensors)
        leaves = [next(remaining) if is_tensor(leaf) else leaf for leaf in self._leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        torch.default_generator.manual_seed(1)
        return function(*args, **kwargs)


def samples_of(op):
    """A few evenly spaced ones, the same on every rank. Those with something to cut come first."""
    for seed in (torch.default_generator.manual_seed, random.seed, np.random.seed):
        seed(0)
    given = itertools.islice(op.sample_inputs("cpu", DTYPE, set_seed=False), 60)
    usable = [sample for sample in map(Sample, given) if sample.can_be_sharded()]
    usable = [sample for sample in usable if sample.tensors[0].numel() > 1] or usable
    if len(usable) <= SAMPLES_AN_OP:
        return usable
    return [usable[n * (len(usable) - 1) // (SAMPLES_AN_OP - 1)] for n in range(SAMPLES_AN_OP)]


def layouts_of(tensors):
    """Lists of a placement for each tensor: all alike, and then mixed."""
    ndim = min(max(tensor.dim() for tensor in tensors), 4)
    patterns = [[sw.Replicate()], [sw.Partial()], *([sw.Shard(dim)] for dim in range(ndim))]
    if len(tensors) > 1:
        patterns.append([sw.Shard(-1), sw.Shard(0), sw.Partial()])
        patterns.append([sw.Partial(), sw.Replicate(), sw.Shard(0)])
    return [list(itertools.islice(itertools.cycle(p), len(tensors))) for p in patterns]


def spread(whole, mesh, placement):
    """`whole` under `placement`, or replicated where that has no meaning for it."""
    if isinstance(placement, sw.Shard) and whole.dim():
        placement = sw.Shard(placement.dim % whole.dim())
        piece = piece_of(whole, mesh, [placement])
    elif placement == sw.Partial() and whole.is_floating_point():
        piece = addend_of(whole)
    else:
        placement, piece = sw.Replicate(), whole
    piece = piece.clone(memory_format=torch.contiguous_format)
    return sw.ShardedTensor.from_local(piece, mesh, [placement], shape=whole.shape)


def addend_of(whole):
    """One of 2x, -x and 0 for each of three ranks. They sum to exactly x, and none of them is x."""
    turn = (torch.arange(whole.numel()).view(whole.shape) + dist.get_rank()) % 3
    addend = whole * torch.tensor([2, -1, 0])[turn]
    return addend.where((2 * whole).isfinite(), whole.where(turn == 0, 0))


def evaluate(function, sample, tensors, differentiate, mesh):
    """The outputs, the inputs after the call, and their gradients."""
    inputs = [t.requires_grad_() for t in tensors if differentiate and t.dtype == DTYPE]
    result = sample.call(function, tensors)
    values = {"outputs": pytree.tree_leaves(result), "inputs": tensors, "gradients": []}
    outputs = pytree.tree_leaves(sample.differentiable_part(result)) if inputs else []
    outputs = [output for output in outputs if is_tensor(output) and output.requires_grad]
    if outputs:
        upstream = [gradient_for(output, mesh) for output in outputs]
        gradients = torch.autograd.grad(outputs, inputs, upstream, materialize_grads=True)
        values["gradients"] = list(gradients)
    return values


def gradient_for(output, mesh):
    generator = torch.Generator().manual_seed(2)
    whole = torch.randn(output.shape, dtype=output.dtype, generator=generator)
    if isinstance(output, sw.ShardedTensor):
        return spread(whole, mesh, output.placements[0])
    return whole


def gathered(value):
    return value.detach().full_tensor() if isinstance(value, sw.ShardedTensor) else value


def assert_same(actual, expected):
    # All ranks gather everything first, so that one which finds a difference leaves none waiting.
    actual = {kind: list(map(gathered, values)) for kind, values in actual.items()}
    for kind in expected:
        assert len(actual[kind]) == len(expected[kind]), f"the number of {kind} differs"
        for ours, theirs in zip(actual[kind], expected[kind], strict=True):
            if is_tensor(theirs) or isinstance(theirs, float | complex):
                torch.testing.assert_close(ours, theirs, **TOLERANCE, msg=f"{kind}: {{}}".format)
            else:
                assert ours == theirs, f"{kind}: {ours!r} is not {theirs!r}"


@dataclass
class Case:
    """A call that plain torch accepts, and what it gives."""

    form: str
    function: object
    sample: Sample
    differentiate: bool
    expected: dict

    def check(self, layout, mesh):
        pairs = zip(self.sample.tensors, layout, strict=True)
        tensors = [spread(tensor, mesh, placement) for tensor, placement in pairs]
        actual = evaluate(self.function, self.sample, tensors, self.differentiate, mesh)
        assert_same(actual, self.expected)


def accepted_case(form, function, sample, differentiate):
    """With gradients if plain torch gives them, or else without. None if it refuses the call."""
    try:
        expected = evaluate(function, sample, sample.copies(), differentiate, mesh=None)
    except Exception:
        return accepted_case(form, function, sample, False) if differentiate else None
    return Case(form, function, sample, differentiate, expected)


def cases_of(op):
    samples = samples_of(op)
    cases = [accepted_case("call", op.op, sample, op.supports_autograd) for sample in samples]
    if samples and op.inplace_variant:
        cases.append(accepted_case("in place", op.inplace_variant, samples[0], False))
    return [case for case in cases if case is not None]


def check(name, mesh):
    """How many calls of the op were made, and the error of each that raised or gave other values."""
    calls, errors = 0, []
    for case in cases_of(OPS[name]):
        for layout in layouts_of(case.sample.tensors):
            calls += 1
            try:
                case.check(layout, mesh)
            except Exception as error:
                shapes = [tuple(tensor.shape) for tensor in case.sample.tensors]
                text = " ".join(str(error).split())[:300]
                errors.append(
                    f"{case.form} on {shapes} as {layout}: {type(error).__name__}: {text}"
                )
    return calls, errors
