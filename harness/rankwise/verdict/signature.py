"""What ranks must agree on in a call, and how a call is written."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rankwise.verdict.memory import Memory, Outline, memory_of
from rankwise.verdict.operation import Op, Operation
from rankwise.verdict.text import name_ranks


class Group(NamedTuple):
    """A process group, the same on all of its members."""

    name: str
    members: Sequence[int]  # global ranks in the group's order; a range where that fits
    default: bool = False

    def __str__(self) -> str:
        if self.default:
            return "the default group"
        return f"the group of {name_ranks(self.members)}"


class Spec(NamedTuple):
    """A tensor without its values."""

    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


Counts = int | tuple[int, ...]  # elements for each member; one number if all get as many


class Signature(NamedTuple):
    """A call with global ranks, and only the tensors that every rank passes alike."""

    op: Op
    tensors: tuple[Spec, ...] = ()
    reduce_op: str | None = None
    root: int | None = None
    peer: int | None = None
    tag: int = 0
    sends: Counts | None = None
    receives: Counts | None = None
    by_count: bool = False  # the backend sees how many elements a tensor has, and not its shape
    memory: Memory = Memory()  # not in its text, unless a report finds it at fault

    def __str__(self) -> str:
        words = [self.op, self.reduce_op, ",".join(map(str, self.tensors))]
        other = self.peer if self.root is None else self.root
        if self.op in ("broadcast", "scatter", "recv"):
            words.append(f"from {'any' if other is None else other}")
        elif other is not None:
            words.append(f"to {other}")
        if self.tag:
            words.append(f"tag {self.tag}")
        if isinstance(self.sends, tuple) or self.sends != self.receives:
            words.append(f"sends {_counts(self.sends)} receives {_counts(self.receives)}")
        return " ".join(word for word in words if word)

    @property
    def terms(self) -> object:
        """What must be equal on all ranks. An all-to-all's counts are compared in pairs instead."""
        if self.sends is None and self.by_count:
            counts = tuple((spec.dtype, spec.numel) for spec in self.tensors)
            return self.op, counts, self.reduce_op, self.root, self.peer, self.memory.terms
        if self.sends is None:
            return self[:-1], self.memory.terms
        return self.op, *(spec.dtype for spec in self.tensors), self.memory.terms


def signature_of(
    operation: Operation, given: Sequence[Outline], taken: Sequence[Outline], members: Sequence[int]
) -> Signature:
    """`given` and `taken` stand for the operation's inputs and outputs."""
    op, size = operation.op, len(members)
    inputs, outputs = _specs(given), _specs(taken)
    tensors = inputs
    sends: Counts | None = None
    receives: Counts | None = None
    if op == "scatter" or (op == "reduce_scatter" and len(set(inputs)) <= 1):
        tensors = outputs
    elif op == "all_gather" and len(set(outputs)) > 1:
        tensors = outputs  # uneven, as NCCL allows: the inputs differ, and the outputs agree
    elif op == "all_to_all":
        sends = _even(tuple(spec.numel for spec in inputs))
        receives = _even(tuple(spec.numel for spec in outputs))
        tensors = tuple(Spec(s.dtype, (sum(s.numel for s in inputs),)) for s in inputs[:1])
    elif op == "all_to_all_single":
        sends = _split(inputs[0], operation.input_splits, size)
        receives = _split(outputs[0], operation.output_splits, size)
    root = _global_rank(operation.root, members)
    peer = _global_rank(operation.peer, members)
    memory = memory_of(op, given, taken, size)
    reduce_op, tag = operation.reduce_op, operation.tag
    return Signature(op, tensors, reduce_op, root, peer, tag, sends, receives, memory=memory)


def on_nccl(signature: Signature) -> Signature:
    """The same call, by NCCL's rules. It refuses by itself the strides that gloo would misread."""
    return signature._replace(by_count=True, memory=signature.memory._replace(misread=False))


def count_for(counts: Counts | None, member: int) -> int | None:
    if isinstance(counts, tuple):
        return counts[member] if member < len(counts) else None
    return counts


def _global_rank(rank: int | None, members: Sequence[int]) -> int | None:
    """A rank that the group lacks stays as it was given, for the backend to refuse."""
    return members[rank] if rank is not None and 0 <= rank < len(members) else rank


def _specs(tensors: Sequence[Outline]) -> tuple[Spec, ...]:
    return tuple(Spec(each.dtype, each.shape) for each in tensors)


def _split(tensor: Spec, rows: Sequence[int], size: int) -> Counts:
    if not rows:
        return tensor.numel // size
    return _even(tuple(count * math.prod(tensor.shape[1:]) for count in rows))


def _even(counts: tuple[int, ...]) -> Counts:
    return counts[0] if len(set(counts)) == 1 else counts


def _counts(counts: Counts | None) -> str:
    return ",".join(map(str, counts)) if isinstance(counts, tuple) else f"{counts} each"
