"""How a tensor lies in memory. Backends move raw memory, so equal shapes are not enough."""

from collections.abc import Sequence
from typing import NamedTuple

from rankwise.verdict.operation import Op

# The dimensions and their sizes, from the outermost in memory. Empty if that is their own order.
Order = tuple[tuple[int, int], ...]

# These combine or copy each rank's inputs as raw memory. The rest make contiguous copies.
_SHARE_ONE_ORDER = (
    "all_reduce",
    "broadcast",
    "all_to_all_single",
    "reduce",
    "reduce_scatter_tensor",
    "reduce_scatter_tensor_coalesced",
)
# These move the nth input of one rank into the output of the nth rank as raw memory.
DEAL_OUT = ("scatter", "reduce_scatter")


class Outline(NamedTuple):
    """A tensor without its values."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None if it is sparse
    device: str  # the kind alone, such as "cuda"

    @property
    def order(self) -> Order:
        strides = self.strides
        if strides is None or 0 in self.shape:
            return ()
        dims = [dim for dim, size in enumerate(self.shape) if size > 1 and strides[dim]]
        by_stride = sorted(dims, key=strides.__getitem__, reverse=True)
        return () if by_stride == dims else tuple((dim, self.shape[dim]) for dim in by_stride)

    @property
    def row_order(self) -> Order:
        """The order within one row, which does not depend on how many there are."""
        strides = None if self.strides is None else self.strides[1:]
        return self._replace(shape=self.shape[1:], strides=strides).order

    @property
    def has_gaps(self) -> bool:
        """Whether its elements leave gaps in memory, or overlap."""
        if self.strides is None or 0 in self.shape:
            return False
        span = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride != span:
                return True
            span *= size
        return False


class Memory(NamedTuple):
    """Where and how the tensors of one rank's call lie."""

    device: str = "cpu"
    sparse: bool = False
    shared: tuple[Order, ...] = ()  # must be the same on every rank; empty if all are plain
    gives: tuple[Order, ...] = ()  # one for each rank; empty if all are plain
    takes: Order = ()
    misread: bool = False  # the backend would get it wrong, whatever the other ranks pass
    strides: str = ""  # of a tensor that is not plain, for the report

    @property
    def terms(self) -> object:
        """What must be equal on all ranks."""
        return self.device, self.sparse, self.shared

    def given_to(self, member: int) -> Order:
        return self.gives[member] if member < len(self.gives) else ()


def memory_of(op: Op, inputs: Sequence[Outline], outputs: Sequence[Outline], size: int) -> Memory:
    """The memory of a call in a group of `size` ranks."""
    tensors = [*inputs, *outputs]
    if not tensors:
        return Memory()
    misread = _misread(op, inputs, outputs, size)
    orders = tuple(each.order for each in inputs) if any(each.order for each in inputs) else ()
    if op == "all_to_all_single":
        orders = (inputs[0].row_order,) if inputs[0].row_order else ()
    odd = misread or next((each for each in tensors if each.order), None)
    return Memory(
        device=tensors[0].device,
        sparse=tensors[0].strides is None,
        shared=orders if op in _SHARE_ONE_ORDER else (),
        gives=orders if op in DEAL_OUT else (),
        takes=outputs[0].order if op in DEAL_OUT and outputs else (),
        misread=misread is not None,
        strides=",".join(map(str, odd.strides or ())) if odd else "",
    )


def find_crossing(op: Op, memories: Sequence[Memory], root: int | None) -> tuple[int, int] | None:
    """A sender and a receiver, by place in their group, whose tensors lie in different orders."""
    if op not in DEAL_OUT or not any(each.gives or each.takes for each in memories):
        return None
    for sender in range(len(memories)) if root is None else [root]:
        for receiver, memory in enumerate(memories):
            copied_properly = op == "reduce_scatter" and sender == receiver
            if not copied_properly and memories[sender].given_to(receiver) != memory.takes:
                return sender, receiver
    return None


def _misread(
    op: Op, inputs: Sequence[Outline], outputs: Sequence[Outline], size: int
) -> Outline | None:
    """A tensor that gloo takes, and whose neighbours in memory it then reads or overwrites."""
    exposed: Sequence[Outline] = ()
    if op == "all_to_all_single":
        return _misread_rows(inputs[0], outputs[0])
    if op == "scatter":
        exposed = [*inputs, *outputs]
    elif op in ("all_reduce", "broadcast", "reduce") and size > 1:
        exposed = inputs
    elif op == "reduce_scatter" and size > 1:
        exposed = outputs
    # gloo copies a CUDA tensor to the host first, and NCCL refuses one with gaps by itself.
    return next((each for each in exposed if each.has_gaps and each.device != "cuda"), None)


def _misread_rows(source: Outline, target: Outline) -> Outline | None:
    """An all-to-all cuts memory into rows, and copies those as they lie."""
    for each in (target, source):
        rows_are_apart = each.order and each.shape[0] > 1 and each.order[0][0] != 0
        if each.has_gaps or rows_are_apart:
            return each
    if source.row_order == target.row_order or 0 in (*source.shape, *target.shape):
        return None
    return source if source.row_order else target
