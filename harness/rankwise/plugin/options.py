"""The command-line options, and the ini keys of the same names."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

import pytest

from rankwise.backends import DEFAULT_BACKEND, THREADS, Backend
from rankwise.launch import settings
from rankwise.launch.settings import SettingError
from rankwise.plugin.pytest_internals import raw_ini

Value = TypeVar("Value")

_VALUES = {
    "ranks": ("SIZES", "run ranked tests at these rank counts, such as 3, 1,2,4 or 1-8"),
    "rank_backend": ("NAMES", "gloo (the default), threads or nccl; several give a test each"),
    "rank_device": (
        "NAME",
        "what rank_device is: cpu, sim or cuda (default: cuda for nccl, or cpu)",
    ),
    "rank_timeout": ("SECONDS", "fail a ranked test that runs this long (default: 300)"),
    "rank_seed": ("N", "seeds the ranks and the order in which thread ranks run (default: 0)"),
    "rank_schedules": ("N", "on threads, try N seeds in a row, up to the first that fails"),
    "rank_trace": ("DIR", "write each test's calls there, as a Chrome trace for Perfetto"),
}
_SWITCHES = {
    "rank_reuse": "keep ranks between passing tests",
    "rank_adopt": "run subclasses of torch's MultiProcessTestCase on rankwise's launcher",
    "rank_require_devices": "make too few GPUs an error, not a skip",
    "rank_attach": "under torchrun, have each launched process supervise one rank",
}


class Options(NamedTuple):
    sizes: tuple[int, ...] | None
    backends: tuple[Backend, ...] | None  # from the command line, which also picks among a marker's
    default_backends: tuple[Backend, ...]  # for tests that name none
    device: str | None
    timeout: float
    seed: int
    schedules: int
    trace: Path | None
    reuse: bool
    adopt: bool
    require_devices: bool
    attach: bool
    most_processes: int
    most_threads: int


KEY = pytest.StashKey[Options]()


def declare(parser: pytest.Parser) -> None:
    group = parser.getgroup("rankwise", "tests on several ranks")
    for name, (metavar, meaning) in _VALUES.items():
        group.addoption(flag(name), dest=name, metavar=metavar, help=meaning)
        parser.addini(name, meaning)
    for name, meaning in _SWITCHES.items():
        group.addoption(flag(name), dest=name, action="store_true", help=meaning)
        parser.addini(name, meaning, type="bool", default=False)
    parser.addini("rank_max_processes", "the most process ranks that a test may have (default: 64)")
    parser.addini("rank_max_threads", "the most thread ranks that a test may have (default: 4096)")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def read(config: pytest.Config) -> Options:
    def value(name: str, parse: Callable[[str], Value]) -> Value | None:
        given, label = config.getoption(name, None), f"{flag(name)}="
        if given is None:
            given, label = raw_ini(config, name), f"the ini key {name} = "
            if given in (None, "", []):
                return None
        text = ",".join(map(str, given)) if isinstance(given, list) else str(given)
        try:
            return parse(text.strip().strip("\"'"))
        except SettingError as error:
            raise pytest.UsageError(f"{label}{text}: {error}") from None

    def switch(name: str) -> bool:
        try:
            return bool(config.getoption(name) or config.getini(name))
        except (TypeError, ValueError, pytest.UsageError):
            given = raw_ini(config, name)
            raise pytest.UsageError(f"the ini key {name} = {given}: use true or false.") from None

    processes = value("rank_max_processes", _count) or settings.MOST_PROCESSES
    threads = value("rank_max_threads", _count) or settings.MOST_THREADS
    backends = value("rank_backend", lambda text: settings.read_backends(_words(text)))
    named = backends if config.getoption("rank_backend") is not None else None

    def check_limit(size: int) -> None:
        # With no backend named, the size may be meant for tests that are marked for threads.
        for backend in named or [THREADS if threads > processes else DEFAULT_BACKEND]:
            settings.check_limit(size, backend, processes, threads)

    from_ini = config.getoption("rank_trace") is None and config.inipath
    start = from_ini.parent if from_ini else config.invocation_params.dir
    return Options(
        sizes=value("ranks", lambda text: _sizes(text, check_limit)),
        backends=named,
        default_backends=backends or (DEFAULT_BACKEND,),
        device=value("rank_device", lambda t: settings.read_name(t, "device", settings.DEVICES)),
        timeout=value("rank_timeout", _seconds) or settings.DEFAULT_TIMEOUT,
        seed=value("rank_seed", _seed) or 0,
        schedules=value("rank_schedules", _count) or 1,
        trace=value("rank_trace", lambda text: _folder(start / Path(text).expanduser())),
        reuse=switch("rank_reuse"),
        adopt=switch("rank_adopt"),
        require_devices=switch("rank_require_devices"),
        attach=switch("rank_attach"),
        most_processes=processes,
        most_threads=threads,
    )


def _words(text: str) -> list[str]:
    return re.findall(r"[^,\s\[\]\"']+", text) or [text]


def _sizes(text: str, check_limit: Callable[[int], None]) -> tuple[int, ...]:
    sizes: set[int] = set()
    for word in _words(re.sub(r"\s*-\s*", "-", text)):
        if not (match := re.fullmatch(r"(\d+)(?:-(\d+))?", word)):
            raise SettingError(f"{word!r} is not a rank count. Write counts like 3, 1,2,4 or 1-8.")
        first, last = (settings.read_size(int(n or match[1])) for n in match.groups())
        if first > last:
            raise SettingError(f"the range {word} runs backwards. Write {last}-{first}.")
        check_limit(last)
        sizes.update(range(first, last + 1))
    return tuple(sorted(sizes))


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise SettingError(f"{text!r} is not a count. Use a whole number from 1 up.")
    return int(text)


def _seed(text: str) -> int:
    if not re.fullmatch(r"-?\d+", text):
        raise SettingError(f"{text!r} is not a seed. Use a whole number.")
    return int(text)


def _seconds(text: str) -> float:
    try:
        seconds: object = float(text)
    except ValueError:
        seconds = text
    return settings.read_timeout(seconds)


def _folder(path: Path) -> Path:
    if any(each.is_file() for each in (path, *path.parents)):
        raise SettingError("a file is in the way of this folder. Name another.")
    return path
