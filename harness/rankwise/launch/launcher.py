"""Keeps a template alive, and gets crews and their GPUs."""

from collections.abc import Callable, Mapping, Sequence

from rankwise.devices.gpus import visible_gpus
from rankwise.devices.leases import Lease, lease
from rankwise.launch.local_crew import LocalCrew
from rankwise.launch.template import Template
from rankwise.rank.messages import Layout
from rankwise.verdict.text import count


class TooFewGpus(RuntimeError):
    """This machine cannot run ranks of this layout."""


def uses_gpus(layout: Layout) -> bool:
    return layout.backend.needs_own_gpus or layout.device == "cuda"


def takes_lease(layout: Layout) -> bool:
    """A test that makes its own group names its GPUs in its code, so it may use any of them."""
    return not layout.virtual_gpus and (
        uses_gpus(layout) or bool(not layout.init and visible_gpus())
    )


def gpus_needed(layout: Layout) -> int:
    """NCCL refuses two ranks on one GPU. Pretend machines each have their own virtual ones."""
    if not layout.backend.needs_own_gpus:
        return int(uses_gpus(layout))
    return layout.size // layout.nodes if layout.virtual_gpus else layout.size


def lease_gpus(layout: Layout) -> Lease | None:
    """Wait for a GPU for each NCCL rank, or for as many as the other backends' ranks can share."""
    needed = gpus_needed(layout)
    if not needed:
        everything = visible_gpus() if takes_lease(layout) else []
        return lease(everything, len(everything), exclusive=False) if everything else None
    gpus = [] if layout.virtual_gpus else visible_gpus()
    seen = layout.virtual_gpus or len(gpus)
    if seen < needed:
        raise TooFewGpus(
            f"needs {count(needed, 'GPU')} for {layout.backend} on {layout.device} at "
            f"{count(layout.size, 'rank')}, and {seen} can be seen"
        )
    if layout.virtual_gpus:
        return None
    return lease(gpus, min(layout.size, len(gpus)), exclusive=layout.backend.needs_own_gpus)


class Launcher:
    """Starts crews from one template, and has `replace` make a new one when that has died."""

    def __init__(self, replace: Callable[[], Template], first: Template | None = None) -> None:
        self._replace, self._template = replace, first

    @property
    def why_not_forked(self) -> str:
        """Why ranks are clean interpreters; empty if they are forked."""
        return self._template.why_not_forked if self._template else ""

    @property
    def template(self) -> Template:
        if self._template and not self._template.alive:
            self.close()
        if self._template is None:
            self._template = self._replace()
        return self._template

    def start_crew(
        self,
        layout: Layout,
        command: Sequence[str],
        environment: Mapping[str, str | None] | None = None,
        preload: object = None,
        seed: int = 0,
    ) -> LocalCrew:
        """Start fresh ranks. Any wait for GPUs is over when it returns, before a clock starts."""
        gpus = lease_gpus(layout)
        crew = LocalCrew(self.template, layout, gpus)
        try:
            crew.start(command, environment, preload, seed)
        except BaseException:
            crew.end()
            raise
        return crew

    def close(self) -> None:
        template, self._template = self._template, None
        if template:
            template.close()
