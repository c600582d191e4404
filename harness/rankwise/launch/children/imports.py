"""Notes what a template's imports take from their surroundings, and what they leave there.

A fork can stand in for a new interpreter only if the imports would have gone the same way in that.
"""

import atexit
import os
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rankwise.importing import after_import
from rankwise.patching import Patch, patch
from rankwise.rank import frames

# Read by the interpreter, the C library or a native library, where no read can be seen.
_READ_NATIVELY = (
    *("PYTHON", "LD_", "DYLD_", "LC_", "LANG", "TZ", "MALLOC_", "OMP_", "GOMP_", "KMP_", "MKL_"),
    *("OPENBLAS_", "DNNL_", "ONEDNN_", "ATEN_", "C10_", "GLOG_", "TORCH_", "PYTORCH_", "CUDA_"),
)
_SET_FOR_EACH_TEST = ("PYTEST_CURRENT_TEST", "MASTER_PORT")
_SET_BY_RANKS = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
)
_TORCHS = (frames.Origin.TORCH, frames.Origin.C10D)
_REASON = "a template serves only children whose imports would go the same way"


@dataclass
class Inputs:
    """What imports depended on."""

    variables: set[str] = field(default_factory=set)
    every_variable: bool = False  # the project's own code went through them all
    directory: bool = False
    place_read: str = ""  # a variable that gives a rank its place, read outside torch, and where

    def differ(self, one: Mapping[str, str], other: Mapping[str, str]) -> bool:
        """Whether the imports could tell two environments apart."""
        return any(self.include(name) for name, _ in one.items() ^ other.items())

    def include(self, variable: str) -> bool:
        if variable in self.variables or variable.startswith(_READ_NATIVELY):
            return True
        return self.every_variable and variable not in _SET_FOR_EACH_TEST


class _Asker(NamedTuple):
    """The innermost line outside the standard library."""

    file: str
    line: int

    @property
    def is_the_projects(self) -> bool:
        return frames.origin(self.file) is frames.Origin.USER


class Imports:
    """Made in the template, and used in each of its forks."""

    def __init__(self) -> None:
        self.inputs = Inputs()
        self.has_exit_handler = False  # of the project's, which would clean up for all children
        self._written: dict[str, str | None] = {}
        self._scanner: _Asker | None = None  # the latest to go through all variables
        self._random_state: tuple[Any, ...] | None = None  # if a module seeded `random`
        self._torchs_own_seed: int | None = None

    @contextmanager
    def noting_inputs(self) -> Iterator[None]:
        environ = type(os.environ)
        with undone(
            spy(environ, "__getitem__", self._note_read),
            spy(environ, "__iter__", self._note_scan),
            spy(os, "getcwd", self._note_directory),
        ):
            yield

    @contextmanager
    def noting_effects(self) -> Iterator[None]:
        environ, seeds = type(os.environ), []
        after_import("torch", self._note_torchs_seed)
        with undone(
            spy(environ, "__setitem__", self._note_write),
            spy(environ, "__delitem__", self._note_write),
            spy(atexit, "register", self._note_exit_handler),
            spy(random, "seed", lambda *seed, **named: seeds.append(seed or named)),
        ):
            yield
        if any(seeds):
            self._random_state = random.getstate()

    def take_on(self, environment: Mapping[str, str]) -> None:
        """In a fork, stand as a new interpreter with this environment would after the imports."""
        merged = {**environment, **self._written}
        os.environ.clear()
        os.environ.update({name: value for name, value in merged.items() if value is not None})
        # Unless a module seeded it, each generator starts differently in each interpreter.
        if self._random_state:
            random.setstate(self._random_state)
        torch, numpys = sys.modules["torch"], sys.modules.get("numpy.random")
        if torch.initial_seed() == self._torchs_own_seed:
            torch.default_generator.seed()
        if numpys and getattr(numpys.get_bit_generator(), "seed_seq", None) is not None:
            numpys.seed()

    def _note_read(self, _: object, name: str | bytes) -> None:
        asker = _asker()
        if asker != self._scanner:  # else it is fetching every value, as for a copy
            self.inputs.variables.add(os.fsdecode(name))
            if name in _SET_BY_RANKS and frames.origin(asker.file) not in _TORCHS:
                self.inputs.place_read = f"{os.fsdecode(name)} at {asker.file}:{asker.line}"

    def _note_scan(self, _: object) -> None:
        self._scanner = _asker()
        self.inputs.every_variable |= self._scanner.is_the_projects

    def _note_directory(self) -> None:
        self.inputs.directory |= _asker().is_the_projects

    def _note_write(self, _: object, name: str | bytes, value: str | bytes | None = None) -> None:
        self._written[os.fsdecode(name)] = None if value is None else os.fsdecode(value)

    def _note_exit_handler(self, /, *_: object, **__: object) -> None:
        file = sys._getframe(2).f_code.co_filename
        self.has_exit_handler |= frames.origin(file) is frames.Origin.USER

    def _note_torchs_seed(self, torch: Any) -> None:
        self._torchs_own_seed = torch.initial_seed()


@contextmanager
def mentioning_place_read() -> Iterator[None]:
    """For a template that imports a module before its ranks have their variables."""
    imports = Imports()
    with imports.noting_inputs():
        yield
    if imports.inputs.place_read:
        print(
            "rankwise: every rank has the same value for what was read on import "
            f'({imports.inputs.place_read}), as ranks are forked after that. With start="spawn", '
            "each process rank reads its own.",
            file=sys.stderr,
            flush=True,
        )


def spy(owner: object, name: str, note: Callable[..., object]) -> Patch:
    original = getattr(owner, name)
    pid = os.getpid()

    def noted(*args: object, **kwargs: object) -> object:
        if os.getpid() == pid:  # a module may have kept this function
            note(*args, **kwargs)
        return original(*args, **kwargs)

    return patch(owner, name, noted, reason=_REASON)


@contextmanager
def undone(*patches: Patch) -> Iterator[None]:
    try:
        yield
    finally:
        for each in patches:
            each.undo()


def _asker() -> _Asker:
    for frame in frames.outwards(sys._getframe()):
        file = frame.f_code.co_filename
        if not (frames.is_ours(file) or frames.origin(file) is frames.Origin.PYTHON):
            return _Asker(file, frame.f_lineno)
    return _Asker("<frozen>", 0)
