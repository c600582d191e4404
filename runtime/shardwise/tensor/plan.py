"""The ways to compute an op. Every rank makes the same choice, without communicating."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardwise.tensor.aliasing import Involution
from shardwise.tensor.placements import Placements
from shardwise.tensor.spec import Spec

Kernel = Callable[..., Any]


@dataclass(slots=True)
class Plan:
    """Operands are the tensor arguments, in order, with those in lists among them."""

    kernel: Kernel
    operands: tuple[Spec, ...] = ()
    written: tuple[int, ...] = ()  # the operands that the op changes
    warning: str | None = None  # names an op that has no rule
    # The one output, once a call has shown that all there is to do is unwrap, call and wrap.
    direct: Spec | None = None


@dataclass(slots=True)
class Rewritten(Plan):
    """Call the kernel on the sharded tensors themselves."""


@dataclass(slots=True)
class OnPieces(Plan):
    """Move the operands to `targets`, and call the kernel on this rank's pieces."""

    targets: tuple[Placements, ...] = ()
    outputs: tuple[Spec | None, ...] = ()
    confirmed: bool = False  # `outputs` have been compared with a real result
    is_view: bool = False
    flip: Involution | None = None
    scales_partial: bool = False  # a pending sum is multiplied or divided by a number


@dataclass(slots=True)
class OnWholes(Plan):
    """Gather the operands, and call the kernel on every rank as the unsharded program would."""

    is_random: bool = False
    reads_written: bool = True
