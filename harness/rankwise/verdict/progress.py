"""What is known of one rank in one test."""

import re
from dataclasses import dataclass, field

from rankwise.verdict.events import Exited, Finished, Phase, PhaseEnded, SourceLine, Stack, Status
from rankwise.verdict.ledger import Meeting

# What gloo, NCCL and the store raise on one rank when another has died.
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe.*gloo|gloo.*(Broken pipe|refused)"
    r"|remote process exited|Connection was likely closed|DistNetworkError",
    re.DOTALL,
)


@dataclass(slots=True)
class Progress:
    phase: Phase = "setup"  # the one it is in, or the one it stopped at
    ended: dict[Phase, PhaseEnded] = field(default_factory=dict)
    holding: bool = False
    finished: Finished | None = None
    exited: Exited | None = None
    status: Status | None = None
    status_repeated: bool = False
    stack: Stack = ()  # from its latest status, even if it has moved on since
    unconfirmed: Meeting | None = None  # its latest call, while the backend may yet refuse it
    last_site: SourceLine | None = None

    @property
    def parked(self) -> bool:
        """Its main thread will make no more calls, unless it is released."""
        return bool(self.holding or self.finished or self.exited)

    def failure(self, *outcomes: str) -> PhaseEnded | None:
        """Its first phase that ended in one of these ways."""
        return next((end for end in self.ended.values() if end.outcome in outcomes), None)


def lost_peer(end: PhaseEnded) -> bool:
    """Whether an error only says that another rank went away."""
    return _LOST_PEER.search(end.summary) is not None
