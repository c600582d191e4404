"""The command-line options, and the ini keys of the same names.

A new option is one field of `Options`. It is then declared, read, kept in `reproduce:` and compared
between machines. If it is named like an argument of the marker, it is that argument's default.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any

import pytest

from rankwise.backends import DEFAULT_BACKEND, THREADS, Backend
from rankwise.launch import settings
from rankwise.launch.plan import PLAIN_ARGUMENTS, Selection
from rankwise.launch.settings import SettingError
from rankwise.plugin import ini


def _read_sizes(text: str) -> tuple[range, ...]:
    """Ranges, which are not spelled out until they have been checked against the limit."""
    ranges = []
    for word in _words(re.sub(r"\s*-\s*", "-", text)):
        match = re.fullmatch(r"(\d+)(?:-(\d+))?", word)
        if match is None:
            raise SettingError(f"{word!r} is not a rank count. Write counts like 3, 1,2,4 or 1-8.")
        first = settings.read_size(int(match[1]))
        last = settings.read_size(int(match[2] or match[1]))
        if first > last:
            raise SettingError(f"the range {word} runs backwards. Write {last}-{first}.")
        ranges.append(range(first, last + 1))
    return tuple(ranges)


def _read_backends(text: str) -> tuple[Backend, ...]:
    return settings.read_backends(_words(text))


def _read_device(text: str) -> str:
    return settings.read_name(text, "device", settings.DEVICES)


def _read_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise SettingError(f"{text!r} is not a count. Use a whole number from 1 up.")
    return int(text)


def _read_seed(text: str) -> int:
    if not re.fullmatch(r"-?\d+", text):
        raise SettingError(f"{text!r} is not a seed. Use a whole number.")
    return int(text)


def _read_seconds(text: str) -> float:
    try:
        seconds: object = float(text)
    except ValueError:
        seconds = text
    return settings.read_timeout(seconds)


def _read_folder(text: str) -> Path:
    return Path(text).expanduser()


def _read_switch(text: str) -> bool:
    if text.lower() in ("true", "t", "yes", "y", "on", "1"):
        return True
    if text.lower() in ("false", "f", "no", "n", "off", "0"):
        return False
    raise SettingError("use true or false.")


def _words(text: str) -> list[str]:
    return re.findall(r"[^,\s\[\]\"']+", text) or [text]


@dataclass(frozen=True)
class Option:
    """How one field of `Options` is typed and read."""

    help: str
    metavar: str = ""  # empty for a switch
    read: Callable[[str], object] = _read_switch
    key: str = ""  # the ini key, if it is not `rank_` and the field's name
    has_flag: bool = True
    shared: bool = True  # whether all machines of `--rank-attach` must agree on it

    @property
    def flag(self) -> str:
        return "--" + self.key.replace("_", "-")


@dataclass(frozen=True)
class Options:
    """What the session was asked for."""

    size_ranges: Annotated[
        tuple[range, ...],
        Option(
            "run ranked tests at these rank counts, such as 3, 1,2,4 or 1-8",
            "SIZES",
            _read_sizes,
            key="ranks",
            shared=False,
        ),
    ] = ()
    default_backends: Annotated[
        tuple[Backend, ...],
        Option(
            "gloo (the default), threads or nccl; several give a test each",
            "NAMES",
            _read_backends,
            key="rank_backend",
        ),
    ] = (DEFAULT_BACKEND,)
    device: Annotated[
        str | None,
        Option(
            "what rank_device is: cpu, sim or cuda (default: cuda for nccl, or cpu)",
            "NAME",
            _read_device,
        ),
    ] = None
    timeout: Annotated[
        float,
        Option("fail a ranked test that runs this long (default: 300)", "SECONDS", _read_seconds),
    ] = settings.DEFAULT_TIMEOUT
    seed: Annotated[
        int,
        Option(
            "seeds the ranks and the order in which thread ranks run (default: 0)", "N", _read_seed
        ),
    ] = 0
    schedules: Annotated[
        int,
        Option(
            "on threads, try N seeds in a row, up to the first that fails",
            "N",
            _read_count,
            shared=False,
        ),
    ] = 1
    trace: Annotated[
        Path | None,
        Option(
            "write each test's calls there, as a Chrome trace for Perfetto",
            "DIR",
            _read_folder,
            shared=False,
        ),
    ] = None
    reuse: Annotated[bool, Option("keep ranks between passing tests")] = False
    adopt: Annotated[
        bool, Option("run subclasses of torch's MultiProcessTestCase on rankwise's launcher")
    ] = False
    require_devices: Annotated[
        bool, Option("make too few GPUs an error, not a skip", shared=False)
    ] = False
    attach: Annotated[
        bool, Option("under torchrun, have each launched process supervise one rank")
    ] = False
    most_processes: Annotated[
        int,
        Option(
            "the most process ranks that a test may have (default: 64)",
            "N",
            _read_count,
            key="rank_max_processes",
            has_flag=False,
            shared=False,
        ),
    ] = settings.MOST_PROCESSES
    most_threads: Annotated[
        int,
        Option(
            "the most thread ranks that a test may have (default: 4096)",
            "N",
            _read_count,
            key="rank_max_threads",
            has_flag=False,
            shared=False,
        ),
    ] = settings.MOST_THREADS
    # The backends that the command line names. Unlike the ini key, it picks among a marker's.
    backends: tuple[Backend, ...] | None = None

    @property
    def sizes(self) -> tuple[int, ...] | None:
        return tuple(sorted({size for sizes in self.size_ranges for size in sizes})) or None

    @property
    def selection(self) -> Selection:
        defaults = {name: getattr(self, name) for name in PLAIN_ARGUMENTS.intersection(OPTIONS)}
        return Selection(self.sizes, self.backends, self.default_backends, self.device, defaults)

    def check_limit(self, size: int, backend: Backend) -> None:
        settings.check_limit(size, backend, self.most_processes, self.most_threads)


def _options_by_field() -> Iterator[tuple[str, Option]]:
    for each in fields(Options):
        for option in getattr(each.type, "__metadata__", ()):
            yield each.name, replace(option, key=option.key or f"rank_{each.name}")


OPTIONS = dict(_options_by_field())
KEY = pytest.StashKey[Options]()


def declare(parser: pytest.Parser) -> None:
    group = parser.getgroup("rankwise", "tests on several ranks")
    for option in OPTIONS.values():
        if not option.metavar:
            group.addoption(option.flag, dest=option.key, action="store_true", help=option.help)
            parser.addini(option.key, option.help, type="bool", default=False)
            continue
        if option.has_flag:
            group.addoption(option.flag, dest=option.key, metavar=option.metavar, help=option.help)
        parser.addini(option.key, option.help)


def on_command_line(config: pytest.Config, option: Option) -> str | None:
    """The option as it was typed, such as `--rank-seed=3`; None if it was not."""
    value = config.getoption(option.key, None)
    if value is None or value is False:
        return None
    return f"{option.flag}={value}" if option.metavar else option.flag


def read(config: pytest.Config) -> Options:
    values: dict[str, Any] = {}
    sources: dict[str, str] = {}  # how each value was given, for an error to quote
    ini_values = ini.values_of(config, [option.key for option in OPTIONS.values()])
    for name, option in OPTIONS.items():
        typed = on_command_line(config, option)
        if typed is not None:
            text, sources[name] = str(config.getoption(option.key)), typed
        elif option.key in ini_values:
            text = ini_values[option.key]
            sources[name] = f"the ini key {option.key} = {text}"
        else:
            continue
        try:
            values[name] = option.read(text.strip().strip("\"'"))
        except SettingError as error:
            raise pytest.UsageError(f"{sources[name]}: {error}") from None

    chosen = Options(**values)
    if on_command_line(config, OPTIONS["default_backends"]):
        chosen = replace(chosen, backends=chosen.default_backends)
    try:
        _check_sizes(chosen)
    except SettingError as error:
        raise pytest.UsageError(f"{sources['size_ranges']}: {error}") from None
    if chosen.trace:
        chosen = replace(chosen, trace=_trace_folder(config, chosen.trace, sources["trace"]))
    return chosen


def _check_sizes(chosen: Options) -> None:
    # With no backend named, a size may be meant for tests that are marked for threads.
    roomiest = THREADS if chosen.most_threads > chosen.most_processes else DEFAULT_BACKEND
    for sizes in chosen.size_ranges:
        for backend in chosen.backends or [roomiest]:
            chosen.check_limit(sizes[-1], backend)


def _trace_folder(config: pytest.Config, given: Path, source: str) -> Path:
    """A relative path starts where it was written: at the ini file, or in the shell."""
    start = config.invocation_params.dir
    if config.inipath and not on_command_line(config, OPTIONS["trace"]):
        start = config.inipath.parent
    folder = start / given
    if any(each.is_file() for each in (folder, *folder.parents)):
        raise pytest.UsageError(f"{source}: a file is in the way of this folder. Name another.")
    return folder
