"""The rank that is running, as a runner and the test itself see it."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Protocol

from rankwise.rank.debugger import Debugger
from rankwise.rank.frames import describe
from rankwise.rank.injector import Injector
from rankwise.rank.lost_peers import lost_a_peer
from rankwise.rank.messages import Job, Layout, Message, Remark, Said
from rankwise.verdict.events import PhaseEnded

if TYPE_CHECKING:
    from collections.abc import Sequence

    import torch

    from rankwise.devices.account import Account
    from rankwise.fake import RankState
    from rankwise.rank.observer import Observer


class SupervisorLink(Protocol):
    """How a rank talks to its supervisor."""

    def send(self, message: Message) -> None: ...

    def hold(self) -> None:
        """Wait to be released."""

    def finish_device_work(self, rank: "Rank") -> None:
        """Wait for what the rank has queued on GPUs, and raise if any of it failed."""

    def read_line(self) -> str:
        """Wait for what the user types at a prompt."""


class Rank:
    """One rank, and where it stands in the test that it is running."""

    def __init__(
        self,
        number: int,
        layout: Layout,
        device: "torch.device",
        observer: "Observer",
        account: "Account",
        link: SupervisorLink,
    ) -> None:
        self.number = number
        self.layout = layout
        self.device = device
        self.observer = observer
        self.account = account
        self._link = link
        self.seed = 0
        self.injector = Injector(number, None, link.send)
        self.parked = False  # held or finished: its main thread makes no calls
        self.cut_short = False  # by a failure or a skip
        self.error: BaseException | None = None  # its first failure, for a debugger
        self.exit_steps = ExitStack()  # what a script has yet to do, once its end is reported

    def begin(self, job: Job) -> None:
        self.seed = job.seed
        self.injector = Injector(self.number, job.injection, self._link.send)
        self.observer.begin(job.trace, job.checked)
        self.account.reset_peak()
        self.parked = False
        self.cut_short = False
        self.error = None

    def end_phase(self, end: PhaseEnded, error: BaseException | None = None) -> None:
        """Report a phase, and after one that did not pass, wait to be released.

        Going straight on would let this rank's teardown meet the calls of ranks that are still in
        the test, and bury the real failure under a mismatch.
        """
        if end.outcome == "passed" and end.phase != "setup" and not self.cut_short:
            try:
                self._link.finish_device_work(self)
            except Exception as late:
                end, error = PhaseEnded(end.phase, "failed", *describe(late)), late
        self.error = self.error or error
        if error is not None:
            end = end._replace(lost_peer=lost_a_peer(error))
            self.injector.note_failure(error)
        holds = end.outcome != "passed" and end.phase != "teardown"
        with self.observer.lock:
            self.parked = holds
            if holds:
                self.cut_short = True
            self._link.send(end)
        if holds:
            self._link.hold()
            self.parked = False

    def remark(self, payload: object) -> None:
        self._link.send(Remark(payload))

    def say(self, text: str) -> None:
        self._link.send(Said(text))

    def debugger(self) -> Debugger:
        return Debugger(self.number, self._link.send, self._link.read_line)


class Runner(Protocol):
    """Runs tasks in a rank process. It is made before the fork, so each has its own copy."""

    def warm_up(self) -> None:
        """Do in the template, before the fork, what every rank process needs alike."""

    def prepare(self, layout: Layout) -> "Sequence[RankState]":
        """Get a new rank process ready. Return the state that each thread rank has a copy of."""

    def run(self, rank: Rank, task: Any) -> None:
        """Run a task, and end its phases: the call only if the setup passed."""


class NoTasks:
    """The `Runner` of a process that gets its work from its own launcher."""

    def warm_up(self) -> None:
        pass

    def prepare(self, layout: Layout) -> tuple[()]:
        return ()

    def run(self, rank: Rank, task: object) -> None:
        raise TypeError("a child of multiprocessing takes no jobs")


# The one record of which rank is running. On threads it changes at each handover.
running: Rank | None = None


class OutsideRanks(RuntimeError):
    """What only a rank has was asked for elsewhere."""


def this_rank(asker: str) -> Rank:
    if running is None:
        raise OutsideRanks(
            f"{asker} works only inside a rank. Use it in a test marked @pytest.mark.ranks, "
            "in a RankTestCase, or in a function given to rankwise.run."
        )
    return running
