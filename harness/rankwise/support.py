"""Turns a private name that a library no longer has into one plain error."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class Unsupported(RuntimeError):
    """A feature cannot work with the installed version of a library."""


@contextmanager
def relying_on(library: str, feature: str) -> Iterator[None]:
    """Surround the code that loads a feature and first touches the library's private names."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        version = getattr(sys.modules.get(library), "__version__", "as installed")
        raise Unsupported(
            f"rankwise cannot provide {feature} with {library} {version}: {error}. "
            f"Use a newer rankwise, or a version of {library} that its README lists."
        ) from error
