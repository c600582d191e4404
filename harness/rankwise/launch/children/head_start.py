"""Tells whether a template that imported torch early ends up as one that imported it in turn.

It does so while pytest collects, before the children's modules, path and environment are known.
"""

import builtins
import copy
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.machinery import PathFinder

from rankwise.launch.children.imports import Inputs, spy, undone


class HeadStart:
    """Made in the template, between its import of torch and that of the children's modules."""

    def __init__(self, inputs: Inputs, first_environment: Mapping[str, str]) -> None:
        self._inputs = copy.deepcopy(inputs)  # torch's alone
        self._environment = dict(os.environ)  # as torch left it
        self._torchs_writes = dict(self._environment.items() - first_environment.items())
        self._torch_wanted = self._written_too_late = False

    @property
    def went_unnoticed(self) -> bool:
        """Whether the modules imported torch themselves, and changed nothing that it had read."""
        return self._torch_wanted and not self._written_too_late

    def move_to(self, environment: Mapping[str, str], path: Sequence[str]) -> bool:
        """Take on the children's environment, unless what is imported could tell the difference."""
        wanted = {**self._torchs_writes, **environment}
        if self._inputs.differ(self._environment, wanted) or _hides_a_loaded_module(path):
            return False
        os.environ.clear()
        os.environ.update(wanted)
        return True

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around the import of the children's modules."""
        environ = type(os.environ)
        until_torch = ExitStack()

        def note_import(
            name: str,
            globals: object = None,
            locals: object = None,
            fromlist: object = (),
            level: int = 0,
        ) -> None:
            if level == 0 and name.partition(".")[0] == "torch":
                self._torch_wanted = True
                until_torch.close()

        # No finder is asked for a module that is loaded already.
        until_torch.callback(spy(builtins, "__import__", note_import).undo)
        writes = [spy(environ, name, self._note_write) for name in ("__setitem__", "__delitem__")]
        with until_torch, undone(*writes):
            yield

    def _note_write(self, _: object, name: str | bytes, value: str | bytes | None = None) -> None:
        variable = os.fsdecode(name)
        if self._inputs.include(variable) and value != self._environment.get(variable):
            self._written_too_late = True


def _hides_a_loaded_module(path: Sequence[str]) -> bool:
    added = [entry for entry in path if entry not in sys.path]
    for name in [name for name in sys.modules if "." not in name and name != "__main__"]:
        spec = PathFinder.find_spec(name, added)
        if spec and spec.origin not in (None, getattr(sys.modules[name], "__file__", None)):
            return True
    return False
