"""What a sharded tensor holds. Its behaviour is built on this, in `sharded_tensor`."""

from typing import TYPE_CHECKING, TypeVar

import torch

from shardwise.tensor.torch_private import make_wrapper

if TYPE_CHECKING:
    from shardwise.tensor.aliasing import Link, Writes
    from shardwise.tensor.spec import Spec


class Wrapper(torch.Tensor):
    """Shows torch the unsharded tensor's shape, and holds this rank's piece of its values."""

    _local: torch.Tensor
    _spec: "Spec"
    # Only tensors that are views, or have had views taken, pay for setting these.
    _writes: "Writes | None" = None
    _link: "Link | None" = None


W = TypeVar("W", bound=Wrapper)


def wrap(cls: type[W], local: torch.Tensor, spec: "Spec") -> W:
    # By position, which parses faster: the gaps are the memory format and the layout.
    tensor = make_wrapper(
        cls, spec.shape, spec.stride, spec.offset, None, spec.dtype, torch.strided, spec.device
    )
    tensor._local = local
    tensor._spec = spec
    return tensor
