"""What is known of one rank in one test."""

from dataclasses import dataclass, field

from rankwise.verdict.events import Exited, Finished, Phase, PhaseEnded, SourceLine, Stack, Status
from rankwise.verdict.meeting import Meeting


@dataclass(slots=True)
class Progress:
    """How far a rank has come, by its latest news."""

    phase: Phase = "setup"  # the one it is in, or the one it stopped at
    ended: dict[Phase, PhaseEnded] = field(default_factory=dict)
    holding: bool = False  # it failed or skipped, and waits to be released
    finished: Finished | None = None
    exited: Exited | None = None
    status: Status | None = None  # its answer to the latest probe, until it moves on
    status_repeated: bool = False  # the probe before had the same answer
    stack: Stack = ()  # from its latest status, even if it has moved on since
    unconfirmed: Meeting | None = None  # its latest call, while the backend may yet refuse it
    given_up: set[int] = field(default_factory=set)  # tickets
    last_site: SourceLine | None = None

    @property
    def parked(self) -> bool:
        """Its main thread will make no more calls, unless it is released."""
        return bool(self.holding or self.finished or self.exited)

    def first_end(self, *outcomes: str) -> PhaseEnded | None:
        """Its first phase that ended in one of these ways."""
        return next((end for end in self.ended.values() if end.outcome in outcomes), None)

    def note_status(self, status: Status) -> None:
        self.status_repeated = self.status == status
        self.status = status
        self.stack = status.stack
        if status.waits or not status.launching:
            self.unconfirmed = None

    def note_end(self, end: PhaseEnded) -> None:
        self.ended[end.phase] = end
        self.holding = end.outcome != "passed" and end.phase != "teardown"
        if not self.holding:
            self.phase = "call" if end.phase == "setup" else "teardown"
