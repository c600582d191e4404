"""From what a test asks for to how it runs. The marker, `RankTestCase` and `run` share this.

A new argument is a field of `Plan` and an entry of `settings.ARGUMENTS`. An option of the same
name (`launch/options.py`) is its default.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from rankwise.backends import DEFAULT_BACKEND, Backend
from rankwise.launch import settings
from rankwise.launch.settings import RankRequest
from rankwise.verdict.text import count

if TYPE_CHECKING:  # every pytest session loads this module, and few need what ranks say
    from rankwise.rank.messages import Layout


@dataclass(frozen=True)
class Plan:
    """How a test runs at one size, on one backend."""

    size: int
    backend: Backend
    device: str
    timeout: float = settings.DEFAULT_TIMEOUT
    check: settings.Check = True
    selected: bool = True  # False if the session's options leave it out: only its id can run it
    init: bool = True  # False for a test that makes the default group itself
    nodes: int = 1
    start: str = "fork"
    virtual_gpus: int = 0

    @property
    def id(self) -> str:
        return f"{self.backend}-{self.size}ranks"

    @property
    def layout(self) -> "Layout":
        from rankwise.rank.messages import Layout

        spawned = self.start == "spawn"
        return Layout(
            self.size, self.backend, self.device, self.init, self.nodes, spawned, self.virtual_gpus
        )

    @property
    def why_impossible(self) -> str:
        """Why there can be no such ranks; empty if there can. A session deselects such a plan."""
        if self.size % self.nodes:
            return (
                f"{count(self.size, 'rank')} cannot be split evenly over {self.nodes} nodes. "
                f"Use a multiple of {self.nodes}."
            )
        if self.start == "spawn" and self.backend.shares_process:
            return settings.NO_SPAWN_ON_THREADS
        return ""


@dataclass(frozen=True)
class Selection:
    """What a session's options choose for all its tests."""

    sizes: tuple[int, ...] | None = None  # these replace a test's own
    backends: tuple[Backend, ...] | None = None  # these pick among a test's own
    default_backends: tuple[Backend, ...] = (DEFAULT_BACKEND,)  # for a test that names none
    device: str | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for arguments that a test omits
    virtual_gpus: int = 0


# The arguments that a plan takes as they are. The others decide which plans there are.
PLAIN_ARGUMENTS = frozenset(each.name for each in fields(Plan)).intersection(
    settings.ARGUMENTS.keys() - {"backend", "device"}
)


def plans_for(request: RankRequest, selection: Selection | None = None) -> list[Plan]:
    """A plan for each backend and size. If none is left, a single one that is not selected."""
    selection = selection or Selection()
    backends = _backends_for(request, selection)
    sizes = _sizes_for(request, selection)
    selected = bool(backends and sizes)
    if not selected:
        backends, sizes = (request.backends or backends)[:1], request.sizes[:1]
    given = {**selection.defaults, **request.arguments}
    plain = {name: value for name, value in given.items() if name in PLAIN_ARGUMENTS}
    plain["virtual_gpus"] = selection.virtual_gpus
    plans = []
    for backend in backends:
        device = settings.resolve_device(request.device, backend, selection.device)
        own = dict(plain)
        if backend.shares_process and "start" not in request.arguments:
            own["start"] = "fork"  # the option is for process ranks
        plans += [Plan(size, backend, device, selected=selected, **own) for size in sizes]
    return plans


def _backends_for(request: RankRequest, selection: Selection) -> Sequence[Backend]:
    if request.backends is None:
        return selection.default_backends
    if selection.backends is None:
        return request.backends
    return [backend for backend in request.backends if backend in selection.backends]


def _sizes_for(request: RankRequest, selection: Selection) -> Sequence[int]:
    if selection.sizes is None:
        return request.sizes
    if request.only:
        return [size for size in selection.sizes if size in request.sizes]
    return selection.sizes
