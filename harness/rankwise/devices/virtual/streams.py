"""What `torch.cuda.Stream` and `Event` are built on, in place of CUDA's own two classes."""

import itertools
import weakref
from typing import Any, NoReturn

import torch

from rankwise.devices.virtual.library import native
from rankwise.verdict.race import DEFAULT_STREAM

# A device's streams are numbered: the default, those of low priority, of high, and private ones.
_POOL_SIZE = 32  # kPoolSize
_FIRST_PRIVATE = 2 * _POOL_SIZE + 1

_private: dict[int, tuple[str, weakref.ref[torch.cuda.Stream]]] = {}


def private_stream(device: torch.device | int, name: str) -> torch.cuda.Stream:
    """A stream that `torch.cuda.Stream()` never returns. Reports call it `name`.

    Once the object has been collected, a later test may get its id.
    """
    default = torch.cuda.default_stream(device)
    stream_id = next(each for each in itertools.count(_FIRST_PRIVATE) if each not in _private)
    stream = torch.cuda.Stream(
        stream_id=stream_id, device_index=default.device_index, device_type=default.device_type
    )
    _private[stream_id] = name, weakref.ref(stream)
    return stream


def is_private(stream_id: int) -> bool:
    return stream_id >= _FIRST_PRIVATE


def free_private_ids() -> None:
    """Every clock is as long as the highest id in use."""
    for stream_id, (_, stream) in list(_private.items()):
        if stream() is None:
            del _private[stream_id]


def name_of(stream_id: int) -> str:
    if stream_id in _private:
        return _private[stream_id][0]
    if _POOL_SIZE < stream_id < _FIRST_PRIVATE:
        return f"high-priority stream {stream_id - _POOL_SIZE}"
    return f"stream {stream_id}" if stream_id else DEFAULT_STREAM


class StreamBase(torch.Stream):
    """Torch's stream for any device, with what CUDA's adds."""

    def __new__(cls, priority: int = 0, stream_ptr: int | None = None, **identity: int) -> Any:
        new: Any = super().__new__
        if stream_ptr is not None:
            default = torch.accelerator.current_stream()
            return new(cls, stream_ptr, default.device_index, default.device_type)
        return new(cls, **identity) if identity else new(cls, "cuda", priority=priority)

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    @property
    def priority(self) -> int:
        return -1 if _POOL_SIZE < self.stream_id < _FIRST_PRIVATE else 0

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -1


class EventBase(torch.Event):
    """Torch's event for any device, with what CUDA's adds."""

    # Torch measures time only up to an event of exactly its own class.
    _timer: torch.Event

    def __new__(cls, *, enable_timing: bool = False, **options: bool) -> Any:
        new: Any = super().__new__
        event = new(cls, "cuda", enable_timing=enable_timing)
        event._timer = torch.Event("cuda", enable_timing=enable_timing)
        return event

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def record(self, stream: torch.Stream | None = None) -> None:
        self._timer.record(stream)
        super().record(stream)

    def elapsed_time(self, end: Any) -> float:
        timers = self._timer, end._timer
        are_over = all(native.host_has_waited_for(timer.event_id) for timer in timers)
        milliseconds = self._timer.elapsed_time(end._timer)
        if not are_over:
            raise RuntimeError(
                "Both events must be completed before calculating elapsed time. "
                "Call end.synchronize() first."
            )
        return milliseconds

    @property
    def cuda_event(self) -> int:
        return self.event_id

    def ipc_handle(self) -> NoReturn:
        raise RuntimeError("virtual GPUs cannot share an event between processes.")
