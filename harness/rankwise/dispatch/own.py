"""Marks the calls that rankwise itself makes inside a test, so that hooks can tell them apart."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rankwise.verdict.operation import OwnOp

# The public function that this thread is communicating for, if any.
asker: ContextVar[OwnOp | None] = ContextVar("asker", default=None)


@contextmanager
def calls_of(function: OwnOp) -> Iterator[None]:
    token = asker.set(function)
    try:
        yield
    finally:
        asker.reset(token)
