"""The foreach and fused ops of optimisers, which take lists of tensors that share nothing."""

from typing import Any

import torch

from shardwise.tensor.plan import Kernel
from shardwise.tensor.rules import elementwise
from shardwise.tensor.rules.call import Call, RejectedError, substitute
from shardwise.tensor.rules.rule import Answer, Labels, Rewrite, each_dim, has_out, rule
from shardwise.tensor.torch_private import Op

aten = torch.ops.aten


def covers(op: Op) -> bool:
    prefix, _, name = elementwise.base_name(op).partition("_foreach_")
    return bool(name) and not prefix and not has_out(op) and elementwise.is_elementwise(name)


@rule(takes_scalars=True)
def foreach(call: Call) -> Answer:
    if "scalars" in call.names:  # one tensor that holds a number for each list entry
        return None
    if call.names.count(call.names[0]) > 1 or call.names.count(call.names[-1]) > 1:
        return Rewrite(_one_by_one(call.op))
    return elementwise.elementwise.answer(call)


@rule(aten._foreach_norm.Scalar)
def foreach_norm(call: Call) -> Rewrite:
    def norms(tensors: list[torch.Tensor], order: float = 2, dtype: Any = None) -> Any:
        return [aten.linalg_vector_norm(tensor, order, dtype=dtype) for tensor in tensors]

    return Rewrite(norms)


@rule(
    aten._fused_adam_, aten._fused_adamw_, aten._fused_adagrad_, aten._fused_sgd_,
    takes_scalars=True,
)  # fmt: skip
def fused(call: Call) -> Answer:
    if call.names.count("self") > 1:
        return Rewrite(_one_by_one(call.op))
    shape, labels = call.specs[0].shape, []
    for spec, name in zip(call.specs, call.names, strict=True):
        is_setting = name in ("state_steps", "lr", "grad_scale", "found_inf")
        if not is_setting and spec.shape != shape:
            raise RejectedError
        labels.append([None] * len(spec.shape) if is_setting else each_dim(len(shape)))
    return Labels(labels, [labels[n] for n in call.written], kernel=_contiguously(call))


def _one_by_one(op: Op) -> Kernel:
    """Call the op on lists of one, so that each tensor gets a plan for its own placements."""

    def run(*args: Any, **kwargs: Any) -> list[torch.Tensor] | None:
        lengths = {len(arg) for arg in args if isinstance(arg, list) and arg}
        if len(lengths) > 1:
            raise ValueError(f"{op} got lists of lengths {sorted(lengths)}. Make them equal.")
        results = [
            op(*(arg[n : n + 1] if isinstance(arg, list) else arg for arg in args), **kwargs)
            for n in range(lengths.pop())
        ]
        return None if results[0] is None else [result[0] for result in results]

    return run


def _contiguously(call: Call) -> Kernel:
    """Fused kernels walk raw memory, and would pair the wrong elements of unlike layouts."""
    op, written = call.op, call.written

    def run(*args: Any, **kwargs: Any) -> None:
        values = [*args, *kwargs.values()]
        items = [item for value in values for item in (value if type(value) is list else [value])]
        pieces = [item for item in items if isinstance(item, torch.Tensor)]
        dense = [piece.contiguous() for piece in pieces]
        dense_args, dense_kwargs = substitute(args, kwargs, dense)
        op(*dense_args, **dense_kwargs)
        for n in written:
            if dense[n] is not pieces[n]:
                pieces[n].copy_(dense[n])

    return run
