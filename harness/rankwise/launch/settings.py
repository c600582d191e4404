"""Checks how a test asks to be run. The marker, `RankTestCase` and `run` share these rules."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real
from typing import Any, Literal

from rankwise.backends import BACKENDS, Backend

DEVICES = ("cpu", "sim", "cuda")
DEFAULT_SIZE = 2
DEFAULT_TIMEOUT = 300.0
MOST_PROCESSES = 64
MOST_THREADS = 4096
MOST_VIRTUAL_GPUS = 64
NO_SPAWN_ON_THREADS = (
    "spawn gives each rank an interpreter of its own, and thread ranks share one. Use gloo."
)

Check = bool | Literal["strict"]


class SettingError(ValueError):
    """A rank count, backend, device or timeout that cannot be used."""


@dataclass(frozen=True)
class RankRequest:
    """What a test asks for, checked. What it leaves out is up to the session's options."""

    sizes: tuple[int, ...]
    arguments: Mapping[str, Any]  # those of `ARGUMENTS` that were given

    @property
    def backends(self) -> tuple[Backend, ...] | None:
        return self.arguments.get("backend")

    @property
    def device(self) -> str | None:
        return self.arguments.get("device")

    @property
    def only(self) -> bool:
        return bool(self.arguments.get("only"))


def read_request(sizes: Iterable[object], keywords: Mapping[str, object]) -> RankRequest:
    """A keyword that is None counts as not given."""
    for name in keywords:
        if name not in ARGUMENTS:
            raise SettingError(
                f"there is no keyword {name!r}. Give rank counts by position, as in ranks(1, 2), "
                f"and any of {', '.join(ARGUMENTS)} by name."
            )
    distinct_sizes = tuple(dict.fromkeys(map(read_size, sizes)))
    arguments = {
        name: ARGUMENTS[name](value) for name, value in keywords.items() if value is not None
    }
    request = RankRequest(distinct_sizes or (DEFAULT_SIZE,), arguments)
    on_threads = any(backend.shares_process for backend in request.backends or ())
    if on_threads and arguments.get("start") == "spawn":
        raise SettingError(NO_SPAWN_ON_THREADS)
    return request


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


def read_nodes(nodes: object) -> int:
    if isinstance(nodes, Integral) and not isinstance(nodes, bool) and int(nodes) >= 1:
        return int(nodes)
    raise SettingError(f"nodes={nodes!r} is not a number of nodes. Use a whole number from 1 up.")


def read_start(start: object) -> str:
    return read_name(start, "way to start ranks", ("fork", "spawn"))


def read_virtual_gpus(number: object) -> int:
    if (
        isinstance(number, int)
        and not isinstance(number, bool)
        and 0 <= number <= MOST_VIRTUAL_GPUS
    ):
        return number
    raise SettingError(
        f"{number!r} is not a count of virtual GPUs. Use 1 to {MOST_VIRTUAL_GPUS}, or 0 for none."
    )


def read_flag(value: object, name: str) -> bool:
    if isinstance(value, bool):
        return value
    raise SettingError(f"{name}={value!r} is not a switch. Use True or False.")


def read_check(value: object) -> Check:
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and value.strip().lower() == "strict":
        return "strict"
    raise SettingError(f'check={value!r} is not a level of checking. Use True, False or "strict".')


# The marker's keywords, which are also the settings of a `RankTestCase`, and how each is checked.
ARGUMENTS: Mapping[str, Callable[[Any], object]] = {
    "backend": read_backends,
    "device": partial(read_name, what="device", choices=(*DEVICES, "accelerator")),
    "timeout": read_timeout,
    "only": partial(read_flag, name="only"),
    "init": partial(read_flag, name="init"),
    "nodes": read_nodes,
    "start": read_start,
    "check": read_check,
}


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


def resolve_device(asked: str | None, backend: Backend, option: str | None = None) -> str:
    """A test's device, from what it asked for, in a session whose `--rank-device` is `option`."""
    usual = option or ("cuda" if backend.needs_own_gpus else "cpu")
    if asked == "accelerator":
        return "cuda" if usual == "cuda" else "sim"
    return asked or usual


def _either(names: tuple[str, ...]) -> str:
    return f"{', '.join(names[:-1])} or {names[-1]}"
