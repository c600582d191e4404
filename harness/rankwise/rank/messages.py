"""What a supervisor and a rank process say to each other, besides the events that are judged.

A rank process runs one rank, or all the thread ranks.
"""

from collections.abc import Mapping
from typing import NamedTuple

from rankwise.backends import Backend
from rankwise.verdict.events import Event
from rankwise.verdict.injected import Injection, InjectionEvent


class Layout(NamedTuple):
    """The kind of ranks that a test runs on."""

    size: int
    backend: Backend
    device: str
    init: bool = True  # False for tests that make the default group themselves
    nodes: int = 1  # pretend machines
    spawned: bool = False  # each rank is a new interpreter, even where it could be forked
    virtual_gpus: int = 0  # on each machine; with any, real ones are not used


class Node(NamedTuple):
    """A rank's machine, real or pretend, and its place there."""

    number: int
    nodes: int
    local_rank: int
    local_size: int


class Placement(NamedTuple):
    """A rank process's first message: which ranks it is."""

    layout: Layout
    rank: int | None  # None: all of them
    store: tuple[str, int] | None  # where rank 0 listens, on a socket that it inherits
    gpus: tuple[int, ...]  # CUDA ordinals, which the ranks take in turn
    environment: Mapping[str, str | None]  # changes to the template's; None removes a variable
    node: Node | None = None  # if torchrun has placed the ranks on real machines
    seed: int = 0  # from which a new interpreter's hash seed is drawn

    @property
    def ranks(self) -> range:
        if self.rank is None:
            return range(self.layout.size)
        return range(self.rank, self.rank + 1)

    def node_of(self, rank: int) -> Node:
        if self.node:
            return self.node
        local_size = self.layout.size // self.layout.nodes
        number, local_rank = divmod(rank, local_size)
        return Node(number, self.layout.nodes, local_rank, local_size)


class Job(NamedTuple):
    """One test for the ranks to run."""

    task: object  # for the rank process's runner
    seed: int
    trace: bool = False
    strict: bool = False
    injection: Injection | None = None  # None unless a `Sweep` chooses the attempts
    checked: bool = True


class Probe(NamedTuple):
    """Asks for each rank's status. Thread ranks answer while they run only if it is urgent."""

    urgent: bool = False


class Release(NamedTuple):
    """Lets the ranks that failed or skipped go on to their teardown."""


class Leave(NamedTuple):
    """Has a rank exit with no teardown, as its job is dying of an injected fault."""


class Debug(NamedTuple):
    """Opens a debugger where the rank failed, or where it now is."""

    rank: int


class Answer(NamedTuple):
    """A line typed at a debugger's prompt. Empty at the end of input."""

    line: str


Command = Probe | Release | Leave | Debug | Answer


class Turn(NamedTuple):
    """From here on, the process of the thread ranks speaks for this rank."""

    rank: int


class Aside(NamedTuple):
    """A message for another rank than the one whose turn it is."""

    rank: int
    message: "Message"


class Began(NamedTuple):
    """The group exists, and the test's own time starts."""


class Remark(NamedTuple):
    """Something for the launcher's caller that is no phase's outcome, such as a warning."""

    payload: object


class Said(NamedTuple):
    """Text for the user's terminal, whether or not output is captured."""

    text: str


class Prompt(NamedTuple):
    """A debugger's output, up to its prompt."""

    text: str


class Resumed(NamedTuple):
    """A debugger's last output before it let go of the rank."""

    text: str
    quit: bool = False


class Span(NamedTuple):
    """The start of a call or a wait, or without a name, its end. Sent only for a trace."""

    nanoseconds: int
    thread: int
    name: str = ""
    place: str = ""
    module: str = ""


class Printed(NamedTuple):
    """Read from a rank process's pipes, not sent by it."""

    stream: str
    data: bytes


Message = Event | InjectionEvent | Began | Remark | Said | Prompt | Resumed | Span | Printed
