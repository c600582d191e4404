"""The functions of `native/device.cpp`."""

import ctypes
from ctypes import c_bool, c_char_p, c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any

Classifier = ctypes.PYFUNCTYPE(c_bool, ctypes.py_object)

# The result, and then the arguments.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "claim_cuda": (None, Classifier),
    "add_devices": (None, c_int),
    "take_operator": (None, c_char_p, c_char_p, c_char_p),
    "add_default_generator": (None, c_void_p),
    "leave_rank": (None, c_int64),
    "enter_rank": (None, c_int64),
    "forget_history": (None,),
    "set_checking": (c_bool, c_bool),
    "tell_of_syncs": (None, c_bool),
    "limit_memory": (None, c_int, c_int64),
    "pin_range": (None, c_void_p, c_int64),
    "host_has_waited_for": (c_bool, c_void_p),
    "record_stream": (None, c_void_p, c_int, c_int64),
    "swap_storages": (None, c_void_p, c_void_p),
    "view_on_host": (None, c_void_p, c_void_p),
    "start_job": (c_bool, c_int64, c_char_p, c_int, c_int64, c_void_p, c_int, c_int),
    "end_late_kernel": (c_char_p, c_void_p, c_bool),
    "job_precedes": (c_bool, c_int64, c_int64),
    "end_job": (None, c_int64),
}


class Library:
    """Has each function as an attribute, once it is loaded."""

    def load(self, path: Path) -> None:
        # They keep the GIL. All are brief but a queued kernel, which is rare.
        loaded = ctypes.PyDLL(str(path))
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(loaded, name)
            function.restype, function.argtypes = result, arguments
            setattr(self, name, function)

    def __getattr__(self, name: str) -> Any:
        if name in _SIGNATURES:
            raise RuntimeError("this process has no virtual GPUs. Call install() first.")
        raise AttributeError(name)


native = Library()
