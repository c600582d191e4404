"""What the process of rank 0 and the other launched processes say to each other."""

from typing import NamedTuple

from rankwise.devices.gpus import Gpu
from rankwise.launch.crew import News
from rankwise.rank.messages import Command, Job, Layout


class Greet(NamedTuple):
    """The first order. Its answer is the `LaunchedProcess`, and its agent's reply."""

    outward: str  # the address at which other machines reached rank 0, if any did
    greeting: object


class ListGpus(NamedTuple):
    """Its answer is the GPUs that the process can see."""


class LeaseGpus(NamedTuple):
    """For a whole machine. It is repeated until its answer is True."""

    crew: int
    gpus: tuple[Gpu, ...]
    exclusive: bool


class Start(NamedTuple):
    """Start this process's rank of a new crew."""

    crew: int
    layout: Layout
    port: int  # of the store that rank 0 keeps
    gpus: dict[int, Gpu]  # by rank
    file: str  # what a clean interpreter is to collect
    seed: int  # from which its hash seed is drawn


class Begin(NamedTuple):
    """Give the crew's rank a job."""

    crew: int
    job: Job


class Tell(NamedTuple):
    """Pass the supervisor's command on to the crew's rank."""

    crew: int
    command: Command


class ForceStatus(NamedTuple):
    """Get the stacks of a rank that does not answer."""

    crew: int


class End(NamedTuple):
    """End the crew's rank, and release its GPUs."""

    crew: int


class Dismiss(NamedTuple):
    """There are no more tests. It is answered once the process has nothing left to do but exit."""

    code: int  # so far


class Exit(NamedTuple):
    """The last order: the reports are written, so exit with this code."""

    code: int
    note: str  # for whoever watches another machine's terminal


Order = Greet | ListGpus | LeaseGpus | Start | Begin | Tell | ForceStatus | End | Dismiss | Exit


class Ask(NamedTuple):
    """An order that is waited for."""

    number: int
    order: Order


class Reply(NamedTuple):
    """To the `Ask` of the same number."""

    number: int
    answer: object
    error: str = ""


class Relayed(NamedTuple):
    """For rank 0: what a crew's rank has sent or printed."""

    crew: int
    news: News


class Signalled(NamedTuple):
    """The process was told to stop, and leaves it to rank 0 to stop everyone."""

    name: str
