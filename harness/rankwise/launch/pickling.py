"""Pickles functions and values for the trip to a rank, or back."""

import importlib
import io
import marshal
import sys
from types import CodeType, ModuleType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle, and what it gets wrong for torch or for a report."""

    def reducer_override(self, obj: object) -> Any:
        # cloudpickle drops the file's name from a function's code, and reports need it. Both ends
        # run the same interpreter, so marshal is safe.
        if isinstance(obj, CodeType):
            return marshal.loads, (marshal.dumps(obj),)
        # Such as torch.ops and torch.backends.cudnn: cloudpickle knows only plain modules.
        if isinstance(obj, ModuleType) and type(obj) is not ModuleType:
            name = getattr(obj, "__name__", "")
            if sys.modules.get(name) is obj:
                return importlib.import_module, (name,)
        torch = sys.modules.get("torch")
        if torch and isinstance(obj, torch.Tensor) and obj.device.type == "sim":
            raise TypeError("sim exists only inside ranks, so call .cpu() on its tensors")
        return super().reducer_override(obj)


def dumps(value: object, what: str, fix: str) -> bytes:
    buffer = io.BytesIO()
    try:
        _Pickler(buffer).dump(value)
    except Exception as error:
        raise TypeError(f"{what} cannot be pickled ({error}). {fix}") from None
    return buffer.getvalue()
