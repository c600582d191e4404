"""One call to a process group, in the same form whatever backend carries it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple, Protocol

# The calls that rankwise makes for these functions are reported under their names.
OwnOp = Literal["rankwise.assert_replicated", "rankwise.compare"]

Op = Literal[
    OwnOp,
    "all_gather",
    "all_gather_coalesced",
    "all_gather_into_tensor",
    "all_gather_into_tensor_coalesced",
    "all_reduce",
    "all_reduce_coalesced",
    "all_to_all",
    "all_to_all_single",
    "barrier",
    "broadcast",
    "connect",  # NCCL's, at the first call of a group
    "gather",
    "gather_into_tensor",
    "monitored_barrier",
    "new_group",
    "recv",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_tensor",
    "reduce_scatter_tensor_coalesced",
    "scatter",
    "send",
    "split_group",
    "unknown",  # of a torch that is newer than rankwise; never reported
]

UNOBSERVED = -1  # the ticket of a call that the supervisor was not told of


class TensorLike(Protocol):
    """What a signature needs of a tensor."""

    @property
    def dtype(self) -> object: ...

    @property
    def shape(self) -> tuple[int, ...]: ...


class Operation(NamedTuple):
    """The arguments of one call. Ranks are numbered within the call's group.

    Tensor lists are flat. An op that works in place (all_reduce, broadcast, reduce), and send and
    recv, have their tensors in `inputs` alone. A barrier has none.
    """

    op: Op
    inputs: Sequence[TensorLike] = ()
    outputs: Sequence[TensorLike] = ()
    reduce_op: str | None = None  # "SUM", "AVG", "PRODUCT", ...
    root: int | None = None
    peer: int | None = None  # None on a recv: from any source
    tag: int = 0
    input_splits: Sequence[int] = ()  # all_to_all_single: rows for each rank; empty when even
    output_splits: Sequence[int] = ()


_DROPPED_IF_EMPTY = ("all_gather", "all_reduce", "broadcast", "reduce")  # and their other forms


def is_dropped_by_nccl(operation: Operation) -> bool:
    """Whether it is an empty collective, which never runs. The others are made of messages."""
    if not operation.op.startswith(_DROPPED_IF_EMPTY):
        return False
    return all(0 in tensor.shape for tensor in (*operation.inputs, *operation.outputs))


class Watcher(Protocol):
    """What a thread group tells about one rank's waits. A ticket stands for a call."""

    @property
    def checking(self) -> bool:
        """False inside `rankwise.unchecked()`."""

    def waiting(self, ticket: int, *, timed: bool = False) -> AbstractContextManager[None]:
        """Surround each wait for a call, even one that has already completed.

        A `timed` wait ends by itself, so it proves no deadlock.
        """

    def claimed(self, ticket: int) -> None:
        """Note that the caller took the call's future, or saw that the call had completed."""

    def received(self, ticket: int, source: int) -> None:
        """Note which rank of the group a receive from any source was matched with."""
