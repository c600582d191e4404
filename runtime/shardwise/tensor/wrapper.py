"""What a sharded tensor holds. Its behaviour is built on this, in `sharded_tensor`."""

from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch

from shardwise.tensor.spec import Spec
from shardwise.tensor.torch_private import make_wrapper


@dataclass
class Writes:
    """How often a tensor or any of its views has been written to."""

    count: int = 0


class Link(Protocol):
    """What ties a view's memory to its base's, where they are not the same."""

    def pull(self, version: int) -> None:
        """Catch up with the base. `version` is autograd's count for the tensor being read."""

    def check_writable(self) -> None:
        """Raise if a write could not be pushed."""

    def push(self) -> None:
        """Pass a write on to the base."""


class Wrapper(torch.Tensor):
    """Shows torch the unsharded tensor's shape, and holds this rank's piece of its values."""

    _local: torch.Tensor
    _spec: Spec
    # Only tensors that are views, or have had views taken, pay for setting these.
    _writes: Writes | None = None
    _link: Link | None = None


W = TypeVar("W", bound=Wrapper)


def wrap(cls: type[W], local: torch.Tensor, spec: Spec) -> W:
    # By position, which parses faster: the gaps are the memory format and the layout.
    tensor = make_wrapper(
        cls, spec.shape, spec.stride, spec.offset, None, spec.dtype, torch.strided, spec.device
    )
    tensor._local = local
    tensor._spec = spec
    return tensor
