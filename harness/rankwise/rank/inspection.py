"""What a test can ask of its own rank."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from rankwise.devices import gpus, memory
from rankwise.rank import context, torch_internals
from rankwise.rank.context import Rank, this_rank
from rankwise.support import relying_on
from rankwise.verdict.events import Entered
from rankwise.verdict.text import name_ranks


class Calls:
    """The calls that `calls()` recorded. Its `str()` has a line for each."""

    def __init__(self, entries: list[Entered], world_size: int, with_modules: bool) -> None:
        self._with_modules = with_modules
        self._entries = entries
        self._world_size = world_size

    def __str__(self) -> str:
        lines = []
        for entry in self._entries:
            members = entry.group.members
            where = f" on {name_ranks(members)}" if len(members) < self._world_size else ""
            module = f" in {entry.module}" if self._with_modules and entry.module else ""
            lines.append(f"{entry.signature}{where}{module}")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<calls {str(self).splitlines()}>"


def locate_calls(rank: Rank, strict: bool) -> None:
    """Say where this test's later calls come from, and if `strict`, follow its replicas too."""
    with relying_on("torch", "strict checks and the names of modules"):
        from rankwise.rank import provenance, replicas

        rank.observer.locator = provenance.Locator(strict)
        if strict:
            replicas.install()


@contextmanager
def calls(where: bool = False) -> Iterator[Calls]:
    """Record this rank's collectives, sends and receives, for a snapshot.

    With `where`, a line ends with the module of the model that made the call, if one did.
    """
    rank = this_rank("rankwise.calls()")
    if where and rank.observer.locator is None:
        locate_calls(rank, strict=False)
    entries: list[Entered] = []
    recorders = rank.observer.recorders
    recorders.append(entries)
    try:
        yield Calls(entries, rank.layout.size, where)
    finally:
        recorders[:] = [each for each in recorders if each is not entries]


@contextmanager
def unchecked() -> Iterator[None]:
    """Give the calls in this block no `mismatch` or `deadlock` verdict, and its accesses no `race`.

    It is for a test that means a call to fail. Outside a rank there are no verdicts to turn off.
    """
    if context.running is None:
        yield
        return
    observer = context.running.observer
    observer.unchecked_blocks += 1
    try:
        with _without_races():
            yield
    finally:
        observer.unchecked_blocks -= 1


def _without_races() -> AbstractContextManager[None]:
    if not gpus.are_virtual():
        return nullcontext()
    from rankwise.devices import virtual

    return virtual.unchecked()


def device_memory(reset_peak: bool = False) -> memory.DeviceMemory:
    """This rank's `.current` and `.peak` bytes on `sim` or `cuda`, from before any reset."""
    rank = this_rank("rankwise.device_memory()")
    if rank.device.type == "cuda":
        torch_internals.free_cublas_workspaces()
    with rank.observer.lock:  # under which a probe holds frames, and so their tensors
        return memory.read(rank.device, rank.account, reset_peak)
