"""Checks how a test asks to be run. The marker, `RankTestCase` and `run` share these rules."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real

from rankwise.backends import BACKENDS, Backend

DEVICES = ("cpu", "sim", "cuda")
DEFAULT_TIMEOUT = 300.0
MOST_PROCESSES = 64
MOST_THREADS = 4096


class SettingError(ValueError):
    """A rank count, backend, device or timeout that cannot be used."""


@dataclass(frozen=True)
class RankRequest:
    """The marker's arguments, checked. None leaves the choice to the run's options."""

    sizes: tuple[int, ...] = (2,)
    backend: tuple[Backend, ...] | None = None
    device: str | None = None
    timeout: float | None = None
    only: bool = False
    check: bool = True


KEYWORDS = tuple(field.name for field in fields(RankRequest) if field.name != "sizes")


def read_request(sizes: Iterable[object], keywords: Mapping[str, object]) -> RankRequest:
    if unknown := [name for name in keywords if name not in KEYWORDS]:
        raise SettingError(
            f"there is no keyword {unknown[0]!r}. Give rank counts by position, as in ranks(1, 2), "
            f"and any of {', '.join(KEYWORDS)} by name."
        )
    backend, device, timeout = (keywords.get(name) for name in ("backend", "device", "timeout"))
    return RankRequest(
        tuple(dict.fromkeys(map(read_size, sizes))) or (2,),
        None if backend is None else read_backends(backend),
        None if device is None else read_name(device, "device", (*DEVICES, "accelerator")),
        None if timeout is None else read_timeout(timeout),
        read_flag(keywords.get("only", False), "only"),
        read_flag(keywords.get("check", True), "check"),
    )


def read_size(size: object) -> int:
    if isinstance(size, Integral) and not isinstance(size, bool):
        if int(size) >= 1:
            return int(size)
        raise SettingError(f"{size} is not a rank count. Use 1 or more.")
    if isinstance(size, list | tuple | range):
        fix = "Give each count by itself, as in ranks(1, 2) or ranks(*sizes)."
    elif isinstance(size, str) and size.strip().isdecimal():
        fix = f"Write {int(size)}, without quotes."
    else:
        fix = "Use a whole number, such as 2."
    raise SettingError(f"{size!r} is not a rank count. {fix}")


def read_backends(backends: object) -> tuple[Backend, ...]:
    names = backends.split(",") if isinstance(backends, str) else backends
    if not isinstance(names, list | tuple) or not names:
        raise SettingError(
            f"{backends!r} names no backend. Use {_either(tuple(BACKENDS))}, or a list."
        )
    return tuple(dict.fromkeys(map(read_backend, names)))


def read_backend(name: object) -> Backend:
    return BACKENDS[read_name(name, "backend", tuple(BACKENDS))]


def read_name(given: object, what: str, choices: tuple[str, ...]) -> str:
    name = str(given).strip().lower()
    if name in choices:
        return name
    raise SettingError(f"{given!r} is not a {what}. Use {_either(choices)}.")


def read_timeout(seconds: object) -> float:
    if isinstance(seconds, Real) and not isinstance(seconds, bool):
        value = float(seconds)
        if 0 < value < math.inf:
            return value
    raise SettingError(f"{seconds!r} is not a timeout. Use a number of seconds above 0.")


def read_flag(value: object, name: str) -> bool:
    if isinstance(value, bool):
        return value
    raise SettingError(f"{name}={value!r} is not a switch. Use True or False.")


def check_limit(
    size: int, backend: Backend, processes: int = MOST_PROCESSES, threads: int = MOST_THREADS
) -> None:
    if backend.shares_process and size > threads:
        raise SettingError(
            f"{size} thread ranks are more than the limit of {threads}. "
            "For ranked tests under pytest, the ini key rank_max_threads raises it."
        )
    if not backend.shares_process and size > processes:
        raise SettingError(
            f"{size} process ranks are more than the limit of {processes}. Use the threads "
            "backend. For ranked tests under pytest, the ini key rank_max_processes raises it."
        )


def resolve_device(wish: str | None, backend: Backend, option: str | None = None) -> str:
    """The device of a test that asks for `wish`, in a run whose `--rank-device` is `option`."""
    usual = option or ("cuda" if backend.needs_own_gpus else "cpu")
    if wish == "accelerator":
        return "cuda" if usual == "cuda" else "sim"
    return wish or usual


def _either(names: tuple[str, ...]) -> str:
    return f"{', '.join(names[:-1])} or {names[-1]}"
