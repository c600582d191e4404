"""The ranks' side of `rankwise.run`: calls a pickled function."""

import importlib
import importlib.util
import inspect
import os
import pickle
import sys
from contextlib import suppress
from typing import NamedTuple

from rankwise.launch import pickling
from rankwise.launch.children.imports import mentioning_place_read
from rankwise.launch.fork_server import serve_as
from rankwise.rank.context import Rank
from rankwise.rank.frames import describe
from rankwise.rank.messages import Layout
from rankwise.rank.snapshots import defer_accepting
from rankwise.verdict.events import PhaseEnded


class Surroundings(NamedTuple):
    """Where the caller stands, and the module that its function comes from."""

    path: list[str]
    cwd: str
    arguments: list[str]
    module: str | None = None
    file: str | None = None

    def assume(self) -> None:
        """Stand there too, and import that module."""
        sys.path[:] = self.path
        sys.argv[:] = self.arguments
        os.chdir(self.cwd)
        importlib.invalidate_caches()
        if self.module is None or self.module in sys.modules:
            return
        try:
            spec = importlib.util.find_spec(self.module)
        except ImportError:
            spec = None
        if spec and spec.origin == self.file:
            importlib.import_module(self.module)
            return
        # A module that no path leads to, as under pytest's --import-mode=importlib.
        spec = importlib.util.spec_from_file_location(self.module, self.file)
        if spec and spec.loader:
            sys.modules[self.module] = module = importlib.util.module_from_spec(spec)
            try:
                spec.loader.exec_module(module)
            except BaseException:
                del sys.modules[self.module]
                raise


class Invocation(NamedTuple):
    """The task of a `FunctionRunner`."""

    surroundings: Surroundings
    pickled: bytes  # (function, arguments)


class Ending(BaseException):
    """Raised by a function to end its rank's call phase in a way of its own choosing."""

    def __init__(self, end: PhaseEnded) -> None:
        self.end = end


class FunctionRunner:
    """A `Runner` whose test is a function. It has nothing to set up or tear down."""

    def warm_up(self) -> None:
        """The function's module is not known yet."""

    def prepare(self, layout: Layout) -> tuple[()]:
        return ()

    def run(self, rank: Rank, task: Invocation) -> None:
        rank.end_phase(PhaseEnded("setup", "passed"))
        end, failure = PhaseEnded("call", "passed"), None
        try:
            task.surroundings.assume()
            function, arguments = pickle.loads(task.pickled)
            result = function(*arguments)
            refuse_unrun(result)
            fix = "Return plain data or CPU tensors."
            end = end._replace(payload=pickling.dumps(result, "the function's result", fix))
            rank.observer.warn_of_unwaited()
        except Ending as ending:
            end = ending.end
        except BaseException as error:
            end, failure = PhaseEnded("call", "failed", *describe(error)), error
        if rank.cut_short:  # a test case has ended its call, and the rest was its teardown
            rank.end_phase(end._replace(phase="teardown"), failure)
            return
        rank.end_phase(end, failure)
        rank.exit_steps.close()
        rank.end_phase(PhaseEnded("teardown", "passed"))


def refuse_unrun(result: object) -> None:
    """Fail a test whose body has not run, as it only made a coroutine or a generator."""
    if inspect.iscoroutine(result) or inspect.isgenerator(result):
        result.close()
    elif not inspect.isasyncgen(result):
        return
    raise TypeError(
        f"it returned a {type(result).__name__}, so its body never ran. "
        "Make it a plain function, with no `async` or `yield`."
    )


def _preload(surroundings: object) -> bool:
    """Import the function's module once here, rather than in every rank of every run."""
    if not isinstance(surroundings, Surroundings):
        return False
    if surroundings.module is None or surroundings.module in sys.modules:
        return False
    with suppress(BaseException), mentioning_place_read():  # each rank reports a failure itself
        surroundings.assume()
    return True


def main() -> None:
    gpus, role, *fds = sys.argv[1:]
    if int(gpus):
        from rankwise.rank import virtual_gpus

        virtual_gpus.install(int(gpus))
    defer_accepting()
    serve_as(role, FunctionRunner(), [int(fd) for fd in fds], _preload)
