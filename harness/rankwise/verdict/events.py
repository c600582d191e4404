"""What a judge is told about a rank. Each rank's events arrive in the order they happened."""

from enum import IntEnum, auto
from typing import Literal, NamedTuple

from rankwise.verdict.race import Race
from rankwise.verdict.signature import Group, Signature

Phase = Literal["setup", "call", "teardown"]
PHASES: tuple[Phase, ...] = ("setup", "call", "teardown")


class SourceLine(NamedTuple):
    """A line of source, with its path shortened for reading."""

    path: str
    number: int
    function: str
    source: str

    @property
    def place(self) -> str:
        return f"{self.path}:{self.number}"


Stack = tuple[SourceLine, ...]  # outermost first


class Scrutiny(IntEnum):
    """What a call can be blamed for. Each call hashes one, which a plain `Enum` does in Python."""

    FULL = auto()
    TIMED = auto()  # it ends by itself, so it is compared but proves no deadlock
    NONE = auto()  # it was made inside `rankwise.unchecked()`


class Provenance(NamedTuple):
    """Where a call comes from. It is looked up only for a trace, a strict test or `where=True`."""

    module: str  # the qualified name of the model's module that made it, if one did
    lines: Stack | None  # the user's own, if a strict check holds all ranks to them


class Queue(IntEnum):
    """Where NCCL queues a call."""

    GROUP = auto()
    PAIR = auto()  # a message outside a batch, in a group that is bound to no device
    BATCH = auto()  # with the group's latest call, as both belong to one batch


class Entered(NamedTuple):
    """A call was made. Its ticket is the number of calls the rank made before it in this test."""

    group: Group
    signature: Signature
    site: SourceLine
    handling: str = ""  # the traceback of the exception that the rank was handling, if any
    stream: int | None = None  # the CUDA stream, if it is NCCL's and so does not block the rank
    scrutiny: Scrutiny = Scrutiny.FULL
    queue: Queue = Queue.GROUP
    provenance: Provenance | None = None

    @property
    def module(self) -> str:
        return self.provenance.module if self.provenance else ""


class Digest(NamedTuple):
    """Enough of a parameter to tell whether another rank's replica equals it."""

    key: str  # the same on all ranks
    name: str
    checksum: int
    norm: float


class Stepped(NamedTuple):
    """In a strict test, an optimiser has stepped parameters that a group's ranks all hold."""

    group: Group
    number: int  # of this optimiser's steps
    site: SourceLine
    digests: tuple[Digest, ...]


class Fenced(NamedTuple):
    """A CUDA stream now waits for a call."""

    ticket: int
    stream: int


class Raced(NamedTuple):
    """Virtual GPUs found a race, between accesses from these lines."""

    race: Race
    earlier: SourceLine | None
    now: SourceLine | None


class Withdrawn(NamedTuple):
    """The backend refused the rank's latest call, so it never took place."""

    ticket: int


class GaveUp(NamedTuple):
    """A wait for this call raised, as it does at its time limit. The call may still take place."""

    ticket: int


class Received(NamedTuple):
    """A receive from any source has turned out to be from this global rank."""

    ticket: int
    source: int


class Unobservable(NamedTuple):
    """The rank remade its world with other rank numbers, so calls can no longer be matched."""


class Status(NamedTuple):
    """A rank's answer to a probe. It holds until the rank's next event."""

    waits: tuple[tuple[int, ...], ...]  # for each waiting thread, the tickets it needs all of
    busy: bool  # some thread that may yet make a call is not waiting
    stack: Stack
    launching: bool = False  # the backend has neither taken nor refused its latest call
    starved: bool = False  # a thread rank that could run, if the running one let it
    background: Stack = ()  # of another thread that is at work
    undecided: frozenset[int] = frozenset()  # tickets that it may yet wait for with a time limit
    callbacks: tuple[int, ...] = ()  # tickets whose end runs code of the test's, on any thread
    on_store: bool = False  # its main thread waits for a key, with no short limit
    kernel: SourceLine | None = None  # one whose arguments it waits for, on a virtual GPU


class Stalled(NamedTuple):
    """No thread rank can run. Each has just sent its status."""

    released: bool  # whether this is before or after the held ranks were released


class PhaseEnded(NamedTuple):
    """After a setup or call that did not pass, the rank holds until it is released."""

    phase: Phase
    outcome: Literal["passed", "skipped", "xfailed", "failed"]
    summary: str = ""  # the exception, or the reason for the skip
    traceback: str = ""
    payload: object = None  # the launcher's caller's own: a pytest report, or a result
    lost_peer: bool = False  # the failure only says that another rank went away


class Finished(NamedTuple):
    """The rank has ended its last phase."""

    reusable: bool  # it left nothing behind that the next test could meet
    group_counts: tuple[int, ...] = ()  # torch names new groups by these, so all must be equal


class Exited(NamedTuple):
    """The rank's process ended. On threads, this is the rank that was running."""

    how: str
    stack: Stack
    everyone: bool = False


Event = (
    Entered
    | Stepped
    | Fenced
    | Raced
    | Withdrawn
    | GaveUp
    | Received
    | Unobservable
    | Status
    | Stalled
    | PhaseEnded
    | Finished
    | Exited
)
