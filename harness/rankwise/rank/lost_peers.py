"""Tells an error that only says that another rank went away from a rank's own."""

import re
from collections.abc import Iterator

from rankwise.rank.catching import beginning_of
from rankwise.rank.frames import Origin, origin

# What gloo, NCCL and the store raise on one rank when another has died.
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe.*gloo|gloo.*(Broken pipe|refused)"
    r"|remote process exited|Connection was likely closed|DistNetworkError",
    re.DOTALL,
)


def lost_a_peer(error: BaseException | None) -> bool:
    """The words are not enough: a download that fails has the same. They must be torch's."""
    return _says_so(error) and any(_says_so(e) and _comes_from_torch(e) for e in _chain(error))


def _says_so(error: BaseException | None) -> bool:
    try:
        return _LOST_PEER.search(f"{type(error).__name__}: {error}") is not None
    except Exception:  # its `__str__` is the test's code
        return False


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that it was raised from. Libraries pass a text on in their own."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _comes_from_torch(error: BaseException) -> bool:
    file, by_raise = beginning_of(error)
    if not (file and isinstance(error, RuntimeError)):
        return False
    if origin(file) in (Origin.C10D, Origin.TORCH, Origin.OURS):
        return True
    from torch.distributed import DistError  # the pytest process imports this module too

    # A store's methods are C++, so the innermost frame is their caller's.
    return isinstance(error, DistError) and not by_raise
