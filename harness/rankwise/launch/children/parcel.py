"""A process, pickled once, in a form that any kind of child can open.

Only the pickle shows which modules a child will import, and pickling a second time is not safe:
it counts a reference to each tensor in shared memory.
"""

import io
import pickle
from collections.abc import Callable
from multiprocessing import context, forkserver
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any, NamedTuple

from rankwise.launch.children import internals


class _Descriptor(NamedTuple):
    """It keeps its number in a spawned child, and is sent to the child of a fork server."""

    number: int
    place: int

    def detach(self) -> int:
        sent = forkserver.get_inherited_fds()
        return self.number if sent is None else sent[self.place]


class Parcel:
    """Stands in for the `Popen` while it is made, and for the process afterwards."""

    def __init__(self, process: BaseProcess) -> None:
        self.name = internals.name_of(process)
        self._name = self.name  # all that a `Popen` reads of a process
        self.fds: list[int] = []
        buffer = io.BytesIO()
        pickler = _ModuleLister(buffer)
        context.set_spawning_popen(self)  # type: ignore[arg-type]
        try:
            pickler.dump(process)
        finally:
            context.set_spawning_popen(None)
        self.data = buffer.getvalue()
        self.modules = tuple(pickler.modules)  # in the order in which a child imports them

    def duplicate_for_child(self, fd: int) -> int:
        self.fds.append(fd)
        return len(self.fds) - 1

    def DupFd(self, place: int) -> _Descriptor:
        return _Descriptor(self.fds[place], place)

    def __reduce__(self) -> tuple[Callable[[bytes], object], tuple[bytes]]:
        popen: Any = context.get_spawning_popen()
        for fd in self.fds:
            popen.duplicate_for_child(fd)
        return pickle.loads, (self.data,)


class _ModuleLister(ForkingPickler):
    """Lists the modules of the classes and functions that it pickles."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: dict[str, None] = {}

    def reducer_override(self, value: object) -> Any:
        if issubclass(type(value), type | FunctionType):
            self.modules[str(value.__module__)] = None
        return NotImplemented
