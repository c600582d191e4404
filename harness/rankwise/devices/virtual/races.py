"""Decides whether two accesses that nothing orders are a race, and describes it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import CodeType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from rankwise.devices.virtual import internals, streams
from rankwise.devices.virtual.library import Classifier, native
from rankwise.verdict.race import HOST, Access, Cause, Place, Race

_HOST_SLOT = -1  # kHost
# tolist() and numpy() read memory with no operator, but both call this one first.
_OPERATOR_NAMES = {
    "aten::resolve_neg": "tolist, numpy or save",
    "aten::_local_scalar_dense": "item",
}
_UNSEEN = "before this line, through numpy or a pointer"

_codes: dict[int, CodeType] = {}  # by address, which is all that C++ keeps of them
_classifiers: list[object] = []
_reported: set[tuple[int, Cause, Place | None, Place | None]] = set()
_listener: Callable[[Race], object] | None = None


def report_races(listener: Callable[[Race], object] | None) -> None:
    """Have `listener` called at the second access of each race, or with None, check nothing.

    It is called on the thread that made the access, once for each pair of lines, and must not
    raise.
    """
    global _listener
    _listener = listener


@contextlib.contextmanager
def unchecked() -> Iterator[None]:
    """The running rank's accesses in this block race with nothing, before it or after."""
    before = native.set_checking(False)
    try:
        yield
    finally:
        native.set_checking(before)


def forget() -> None:
    _reported.clear()


def classifier(is_users: Callable[[str], bool]) -> object:
    """The C function that is asked, once for each code object, whether it is the user's."""

    def classify(code: CodeType) -> bool:
        _codes[id(code)] = code
        return is_users(code.co_filename)

    _classifiers.append(Classifier(internals.never_compiled(classify)))
    return _classifiers[-1]


@dataclass(frozen=True)
class _Noted:
    """An access as `describe` in accesses.h lays it out."""

    name: str
    dtype: torch.dtype
    sizes: Sequence[int]
    strides: Sequence[int]
    slot: int
    begin: int
    end: int
    dense: int
    writes: int
    freed: int
    job: int
    inner_code: int
    inner_line: int
    users_code: int
    users_line: int

    def as_array(self) -> Any:
        """An array at the same addresses, which is never read."""
        size = self.dtype.itemsize
        layout = {"shape": (self.end - self.begin,), "typestr": "|V1"}
        if not self.dense:
            strides = tuple(stride * size for stride in self.strides)
            layout = {"shape": tuple(self.sizes), "strides": strides, "typestr": f"|V{size}"}
        interface = {**layout, "data": (self.begin, True), "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    def described(self) -> Access:
        stream_id, device = divmod(self.slot, torch.cuda.device_count())
        on_host = self.slot == _HOST_SLOT
        inner = _place(self.inner_code, self.inner_line)
        return Access(
            stream=HOST if on_host else streams.name_of(stream_id),
            device=None if on_host else device,
            writes=bool(self.writes),
            tensor=f"{str(self.dtype).removeprefix('torch.')}{list(self.sizes)}",
            operator=_OPERATOR_NAMES.get(self.name, self.name.removeprefix("aten::")),
            place=_place(self.users_code, self.users_line) or inner,
            inner=inner,
        )


def judge(epoch: int, home_slot: int, *both: Any) -> None:
    """Report two unordered accesses, whose ranges of addresses meet, if they share a byte.

    `epoch` tells ranks and tests apart. `home_slot` is the stream that allocated the memory.
    """
    if _listener is None:
        return
    earlier, now = _read(both)
    if np.shares_memory(earlier.as_array(), now.as_array()):
        _report(epoch, Race(_cause(earlier, now, home_slot), earlier.described(), now.described()))


def report_refill(epoch: int, home_slot: int, *both: Any) -> None:
    """Report an upload whose source was found changed at its next use, though by no operator."""
    upload, next_use = (each.described() for each in _read(both))
    write = replace(next_use, stream=HOST, device=None, writes=True, operator=_UNSEEN, inner=None)
    _report(epoch, Race(Cause.UPLOAD, upload, write))


def _read(both: Sequence[Any]) -> list[_Noted]:
    return [_Noted(*fields[:4], *fields[4]) for fields in (both[:5], both[5:])]


def _report(epoch: int, race: Race) -> None:
    key = (epoch, race.cause, race.earlier.place, race.now.place)
    if _listener is not None and key not in _reported:
        _reported.add(key)
        _listener(race)


def _cause(earlier: _Noted, now: _Noted, home_slot: int) -> Cause:
    if now.slot == _HOST_SLOT:
        return Cause.DOWNLOAD if earlier.writes else Cause.UPLOAD
    if earlier.freed:
        return Cause.RECYCLED if earlier.slot == home_slot else Cause.FREED
    # A blocking collective runs on its caller's stream, and has no work to wait for.
    on_its_own = streams.is_private(earlier.slot // torch.cuda.device_count())
    return Cause.COLLECTIVE if earlier.job and on_its_own else Cause.STREAMS


def _place(address: int, line: int) -> Place | None:
    code = _codes.get(address)
    return None if code is None else (code.co_filename, line, code.co_name)
