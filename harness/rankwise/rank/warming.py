"""Loads in the template, once, what each rank process would otherwise load for itself.

Whatever fails here fails again in the ranks that need it, and they report it.
"""

import functools
import gc
import importlib
import linecache
import mmap
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch.distributed import distributed_c10d

from rankwise.devices.gpus import visible_gpus
from rankwise.rank import torch_internals
from rankwise.rank.collector import collector_paused
from rankwise.rank.context import Runner
from rankwise.rank.messages import Layout
from rankwise.rank.torch_internals import COMPILER_MODULES, DYNAMO

_SLOW_MODULES = (DYNAMO, *COMPILER_MODULES)
# A flag for each, in memory that the template shares with its forks.
_needed = mmap.mmap(-1, len(_SLOW_MODULES))


def warm_up(runner: Runner, with_dynamo: bool) -> None:
    """Load what all ranks need. Without `with_dynamo`, that waits until a rank has needed it."""
    with _loading():
        runner.warm_up()
    with _loading():
        importlib.import_module("numpy.random")
        with torch.autograd.profiler.record_function("warm-up"):  # which imports on its first use
            pass
    if with_dynamo or DYNAMO in sys.modules:
        _import(DYNAMO)
    with _loading():
        importlib.import_module("rankwise.rank.startup").load_rank_process()
        linecache.getlines(distributed_c10d.__file__)  # it has the line that makes the first group


def warm_up_for(layout: Layout) -> bool:
    """Load what ranks of this layout need, and what earlier ones have. Return if any was new."""
    modules = len(sys.modules)
    for name, needed in zip(_SLOW_MODULES, _needed[:], strict=True):
        # The compiler may start CUDA as it is imported, and no rank could be forked after that.
        if needed and (name == DYNAMO or not visible_gpus()):
            _import(name)
    _install_hooks()
    if layout.device == "sim":
        _prepare("rankwise.devices.sim")
    if layout.backend.shares_process:
        _prepare("rankwise.fake")
    return len(sys.modules) > modules


def note_needs() -> None:
    """In a rank process: have the template import the slow modules that this one has had to."""
    for position, name in enumerate(_SLOW_MODULES):
        if name in sys.modules:
            _needed[position] = 1


@functools.cache
def _import(name: str) -> None:
    with _loading():
        torch_internals.import_ahead(name)


@functools.cache
def _prepare(package: str) -> None:
    with _loading():
        importlib.import_module(package).prepare()


@functools.cache
def _install_hooks() -> None:
    """They pass each call straight on until a rank is running."""
    with _loading():
        importlib.import_module("rankwise.rank.reporting").install()


@contextmanager
def _loading() -> Iterator[None]:
    """Keep the garbage collector away from what is loaded, now and in the forks.

    A collection writes to every object that it visits, which would copy the whole heap.
    """
    with collector_paused():
        with suppress(Exception):
            yield
        gc.freeze()
