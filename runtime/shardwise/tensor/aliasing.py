"""Keep a view true to its base when it cannot share the base's memory.

`x[0]` of a row-sharded `x` lives on one rank and is wanted on all. Such a view is taken of a
mirror: a copy of `x` under placements that suit it. A write through the view is pushed to `x` at
once. A write to `x` is pulled when the view is next read, and not pushed, since ranks need not
agree on which views the garbage collector has left alive.
"""

from collections.abc import Callable

import torch

from shardwise.tensor import torch_private
from shardwise.tensor.moves import move
from shardwise.tensor.placements import Placements
from shardwise.tensor.spec import Spec
from shardwise.tensor.wrapper import Link, Wrapper, Writes, wrap

Involution = Callable[[torch.Tensor], torch.Tensor]


class Mirror:
    """A copy of `base` under other placements, or with `flip` applied to each element."""

    def __init__(self, base: Wrapper, placements: Placements, flip: Involution | None) -> None:
        self._base_local, self._base_spec, self._base_link = base._local, base._spec, base._link
        self._spec = base._spec.but(placements=placements)
        self._flip = flip or unchanged
        self._writes = _writes_of(base)
        self._seen = (self._writes.count, torch_private.version(base))
        self._just_pushed = False
        self.local = self._spec.laid_out(self._fetch(), copy=True)

    def pull(self, version: int) -> None:
        if self._base_link is not None:
            self._base_link.pull(version)
        # Autograd counts a write once the op has returned, which is after we have pushed it.
        count, last = self._seen
        if count != self._writes.count or version not in (last, last + self._just_pushed):
            self.local.copy_(self._fetch())
        self._seen, self._just_pushed = (self._writes.count, version), False

    def check_writable(self) -> None:
        if self._base_spec.is_expanded:
            raise RuntimeError(
                "Cannot write through this view: it was gathered from an expanded ShardedTensor, "
                "whose elements share memory. Call clone() after expand()."
            )
        if self._base_link is not None:
            self._base_link.check_writable()

    def push(self) -> None:
        self._base_local.copy_(move(self._flip(self.local), self._spec, self._base_spec.placements))
        self._seen, self._just_pushed = (self._writes.count, self._seen[1]), True
        if self._base_link is not None:
            self._base_link.push()

    def _fetch(self) -> torch.Tensor:
        return self._flip(move(self._base_local, self._base_spec, self._spec.placements))


class OutsideGraph:
    """Stands for the mirror of a compiled function's input, whose base the graph cannot reach."""

    def pull(self, version: int) -> None:
        pass

    def check_writable(self) -> None:
        raise RuntimeError(
            "A compiled function cannot write to an input that is a gathered view of a "
            "ShardedTensor. Pass the base, and take the view inside the function."
        )

    def push(self) -> None:
        self.check_writable()


def unchanged(local: torch.Tensor) -> torch.Tensor:
    return local


def read(tensor: Wrapper) -> torch.Tensor:
    """This rank's piece, brought up to date."""
    if tensor._link is not None:
        tensor._link.pull(torch_private.version(tensor))
    return tensor._local


def note_write(tensor: Wrapper) -> None:
    """Tell a tensor's base and views that its piece has changed."""
    if tensor._writes is not None:
        tensor._writes.count += 1
    if tensor._link is not None:
        tensor._link.push()


def store(tensor: Wrapper, piece: torch.Tensor) -> None:
    """Give a tensor new values, which already have its placements."""
    read(tensor).copy_(piece)
    note_write(tensor)


def view_of(base: Wrapper, local: torch.Tensor, spec: Spec, link: Link | None) -> Wrapper:
    if torch.is_inference_mode_enabled() and not base.is_inference():
        # Autograd is about to give the view its base's version, which inference tensors refuse.
        with torch.inference_mode(False):
            view = wrap(type(base), local, spec)
    else:
        view = wrap(type(base), local, spec)
    view._writes, view._link = _writes_of(base), link
    torch_private.mark_as_alias(view, base)
    return view


def become(tensor: Wrapper, other: Wrapper) -> None:
    """Make `tensor` hold what `other` holds. Its shape is for the caller to change."""
    tensor._local, tensor._spec = other._local, other._spec
    tensor._writes, tensor._link = _writes_of(other), other._link


def _writes_of(tensor: Wrapper) -> Writes:
    if tensor._writes is None:
        tensor._writes = Writes()
    return tensor._writes
