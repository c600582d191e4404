"""The one table of options, for pytest and for the `rankwise` command.

A new option is one field of `Options`. It is then declared, read, kept in `reproduce:` and compared
between machines. If it is named like an argument of the marker, it is that argument's default.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rankwise.backends import DEFAULT_BACKEND, Backend
from rankwise.launch import settings
from rankwise.launch.plan import PLAIN_ARGUMENTS, Selection
from rankwise.launch.settings import SettingError

if TYPE_CHECKING:  # every pytest session loads this module, and few need what ranks say
    from rankwise.verdict.injected import Target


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


def _read_virtual_gpus(text: str) -> int:
    return settings.read_virtual_gpus(int(text) if text.isdecimal() else text)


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


def _read_target(text: str) -> "Target":
    from rankwise.verdict.injected import Target

    match = re.fullmatch(r"(\d+)\s*:\s*(\d+)", text)
    if match is None or int(match[2]) < 1:
        raise SettingError(
            f"{text!r} is not a fault. Write RANK:POINT, such as 1:3. Points count from 1."
        )
    return Target(int(match[1]), int(match[2]))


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
    for_scripts: bool = True  # whether the `rankwise` command takes it

    @property
    def flag(self) -> str:
        return "--" + self.key.replace("_", "-")

    def value_of(self, text: str) -> object:
        return self.read(text.strip().strip("\"'"))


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
            "gloo (the default), threads, nccl or nccl-only; several give a test each",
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
    virtual_gpus: Annotated[
        int,
        Option(
            "give each machine N virtual cuda devices and an nccl, in place of any real GPU",
            "N",
            _read_virtual_gpus,
        ),
    ] = 0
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
    nodes: Annotated[
        int, Option("split the ranks evenly over N pretend machines (default: 1)", "N", _read_count)
    ] = 1
    start: Annotated[
        str | None,
        Option(
            "fork (the default), or spawn: each process rank is a new interpreter, with its own "
            "hash seed, and RANK set before any import",
            "METHOD",
            settings.read_start,
        ),
    ] = None
    schedules: Annotated[
        int,
        Option(
            "on threads, try N seeds in a row, up to the first that fails",
            "N",
            _read_count,
            shared=False,
            for_scripts=False,
        ),
    ] = 1
    fault: Annotated[
        "Target | None",
        Option(
            "try only this point of rankwise.inject(), such as 1:3",
            "RANK:POINT",
            _read_target,
        ),
    ] = None
    trace: Annotated[
        Path | None,
        Option(
            "write each test's calls there, as a Chrome trace for Perfetto",
            "DIR",
            _read_folder,
            shared=False,
        ),
    ] = None
    all: Annotated[
        bool,
        Option(
            "run every test that has no marker as ranks(init=False), as torchrun -m pytest would",
            for_scripts=False,
        ),
    ] = False
    strict: Annotated[
        bool,
        Option("also fail calls made from different places, and replicas that drift"),
    ] = False
    reuse: Annotated[bool, Option("keep ranks between passing tests", for_scripts=False)] = False
    adopt: Annotated[
        bool,
        Option(
            "speed up and check the tests that start their own ranks with multiprocessing",
            for_scripts=False,
        ),
    ] = False
    require_devices: Annotated[
        bool, Option("make too few GPUs an error, not a skip", shared=False, for_scripts=False)
    ] = False
    attach: Annotated[
        bool,
        Option("under torchrun, have each launched process supervise one rank", for_scripts=False),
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
        defaults = {name: value for name, value in defaults.items() if value is not None}
        if self.strict:
            defaults["check"] = "strict"
        return Selection(
            self.sizes,
            self.backends,
            self.default_backends,
            self.device,
            defaults,
            self.virtual_gpus,
        )

    def limit_on(self, backend: Backend) -> int:
        return self.most_threads if backend.shares_process else self.most_processes

    def check_limit(self, size: int, backend: Backend) -> None:
        settings.check_limit(size, backend, self.most_processes, self.most_threads)


def _options_by_field() -> Iterator[tuple[str, Option]]:
    for each in fields(Options):
        for option in getattr(each.type, "__metadata__", ()):
            yield each.name, replace(option, key=option.key or f"rank_{each.name}")


OPTIONS = dict(_options_by_field())
