"""`torch.cuda.FloatTensor` and its like, which a CPU build of torch refuses to call."""

from typing import Any

import torch

from rankwise.patching import patch

_KINDS = ("Bool", "Byte", "Char", "Short", "Int", "Long", "Half", "BFloat16", "Float", "Double")


class _CallableType(type):
    """Stands for one of those types."""

    original: Any

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        like = torch.empty(0, dtype=cls.original.dtype, device=kwargs.pop("device", None) or "cuda")
        return like.new(*args, **kwargs)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, cls.original)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.original, name)


def make_callable() -> None:
    for kind in _KINDS:
        name = f"{kind}Tensor"
        original = getattr(torch.cuda, name)
        # Tensor.type() knows a type by the name with which it was made.
        stand_in = _CallableType(f"torch.cuda.{name}", (), {"original": original})
        patch(torch.cuda, name, stand_in, reason="a CPU build refuses to call it")
