"""All the ranks of one test, as threads of this process."""

import gc
from collections.abc import Callable, Sequence

import torch

from rankwise.fake import internal_state, sleep
from rankwise.fake.formation import Formation
from rankwise.fake.frameworks import Frameworks
from rankwise.fake.patches import Patches
from rankwise.fake.real_stores import hand_over_at_real_stores
from rankwise.fake.scheduler import Layers, RankState, Scheduler
from rankwise.fake.state import interpreter_states
from rankwise.fake.threads import ThreadOwners, hand_over_at_imports, unlock_cached_properties
from rankwise.fake.torch_state import torch_states
from rankwise.support import relying_on
from rankwise.verdict.operation import Watcher

_FEATURE = "thread ranks"
# A rank's run of a small test makes about a thousand objects that the collector tracks.
_RANKS_PER_MIDDLE_COLLECTION = 8


def prepare() -> None:
    """Do, before forking, the slow work that changes no behaviour."""
    with relying_on("torch", _FEATURE):
        internal_state.global_variables()
    sleep.find_importers()


def _space_out_full_collections(size: int) -> None:
    """Each goes through the objects of all ranks. Make it about one for each small test."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, old + size // _RANKS_PER_MIDDLE_COLLECTION)


class ThreadWorld:
    """Runs ranks one at a time, in an order that a seed decides.

    Making one patches the process for good, so a process can have only one. The driver is the
    thread that calls `start`, `run` and `resume`. `states` are told of ranks alone, and on each
    rank's own thread.
    """

    def __init__(
        self, size: int, watchers: Sequence[Watcher], states: Sequence[RankState] = ()
    ) -> None:
        if size < 1 or len(watchers) != size:
            raise ValueError(
                f"Got {size} ranks and {len(watchers)} watchers. Pass at least one rank, and a "
                "watcher for each."
            )
        with relying_on("torch", _FEATURE):
            if internal_state.ranks_are_isolated():
                raise RuntimeError("This process already has thread ranks. Use a fresh process.")
            layers = Layers(
                [*interpreter_states(), *torch_states(), Frameworks()], [*states, Patches()]
            )
            scheduler = Scheduler(size, layers, keeps_turn=internal_state.tracing)
            owners = ThreadOwners(scheduler)
            owners.install()
            internal_state.isolate_ranks(size, owners.owner)
            internal_state.refuse_second_profiler(owners.owner)
            internal_state.leave_out_flight_recorder()
            self._formation = Formation(size, scheduler, watchers)
            self._formation.install()
            hand_over_at_real_stores(scheduler)
        self.scheduler = scheduler
        sleep.Sleeper(scheduler).install()
        hand_over_at_imports(scheduler)
        unlock_cached_properties()
        _space_out_full_collections(size)

    @property
    def running(self) -> int | None:
        """The rank whose turn it is."""
        return self.scheduler.running

    def start(self, body: Callable[[int], None], seed: int) -> None:
        """Give every rank `body(rank)` to run. Earlier bodies must all have returned."""
        if self.scheduler.threads:
            self.scheduler.start(body, seed)
            return
        grad_enabled = torch.is_grad_enabled()
        device = torch.get_default_device()

        def on_new_thread(rank: int) -> None:
            # Else the backward pass of device tensors would leave the rank's thread.
            torch.autograd.set_multithreading_enabled(False)
            # Torch keeps these for each thread, but a forked rank would inherit them.
            torch.set_grad_enabled(grad_enabled)
            if device.type != "cpu":
                torch.set_default_device(device)
            body(rank)

        self.scheduler.start(on_new_thread, seed)

    def run(self) -> None:
        """Run ranks until each has returned, is paused, or is blocked with no way to go on."""
        self.scheduler.run()

    def init_group(self) -> None:
        """Make the calling rank's default group, without waiting for the other ranks."""
        self._formation.init_group()

    def leave_to_torch(self, *backends: str) -> None:
        """Make no thread group in place of these. They must hand over wherever they would block."""
        self._formation.left_to_torch.update(backends)

    def pause(self) -> None:
        """Stop the calling rank until `resume`."""
        self.scheduler.pause()

    def resume(self) -> None:
        """Let the next `run` go on with the ranks that are paused."""
        self.scheduler.resume()

    def thread_id(self, rank: int) -> int:
        """Return a rank's key in `sys._current_frames()`."""
        threads = self.scheduler.threads
        ident = threads[rank].ident if threads else None
        if ident is None:
            raise RuntimeError("Ranks have no threads yet. Call start() first.")
        return ident
