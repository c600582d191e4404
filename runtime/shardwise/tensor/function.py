"""The base of shardwise's nodes in the autograd graph."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch


class Function(torch.autograd.Function):
    """The same as torch's, but `apply` has a type."""

    apply: ClassVar[Callable[..., Any]]
