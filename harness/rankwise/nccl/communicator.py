"""A queue of calls among some ranks. One runs at a time, once all that it is behind is over."""

import os
import socket
from abc import ABC, abstractmethod
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist

from rankwise.nccl.network import Network, Piece
from rankwise.nccl.routes import Route

__tracebackhide__ = True

_NEVER = timedelta(days=7)  # the supervisor keeps the time

# The runners that may be able to go on. Working through them in turn keeps the stack flat.
_due: deque["Runner"] = deque()


@dataclass(eq=False)
class Task:
    """A call, a batch of calls that start together, or a kernel that is queued behind one."""

    runner: "Runner"
    routes: Sequence[Route]
    tickets: Sequence[int]
    after: Sequence["Task"] = ()
    started: bool = False
    done: bool = False
    error: str = ""
    is_overdue: bool = False  # a kernel has waited for it in vain
    followers: list["Runner"] = field(default_factory=list)  # whose next task is behind it


class Runner(ABC):
    """Takes its tasks forward whenever one that they are behind ends. Hold the network's lock."""

    @abstractmethod
    def run_tasks(self) -> None: ...

    def advance(self) -> None:
        _due.append(self)
        if len(_due) > 1:
            return
        try:
            while _due:
                _due[0].run_tasks()
                _due.popleft()
        finally:
            _due.clear()

    def may_start(self, task: Task) -> bool:
        """If it may not, this runner is advanced when that may have changed."""
        earlier = next((each for each in task.after if not each.done), None)
        if earlier and self not in earlier.followers:
            earlier.followers.append(self)
        return earlier is None

    def end(self, task: Task) -> None:
        task.routes = task.after = ()
        task.done = True
        _due.extend(task.followers)


class Communicator(Runner):
    """One rank's end. Making one blocks until all `members`, ranks of the group, have theirs."""

    def __init__(
        self,
        network: Network,
        store: dist.Store,
        rank: int,
        members: Sequence[int],
        device: torch.device,
        seconds: float | None,
    ) -> None:
        self.error = ""  # once it is set, no call runs any more
        self.is_known_to_host = False  # that error: it was raised, or the host asked for it
        self._network, self._rank = network, rank
        self._wake = network.waker()
        self._tasks: deque[Task] = deque()
        self._inbox: defaultdict[tuple[int, int], deque[Piece]] = defaultdict(deque)
        self._lost: set[int] = set()
        self._links = network.open(self)
        try:
            card = f"{self._links.address} {_identify(device)}"
            self._links.connect(rank, _meet(store, rank, members, card, seconds))
        except BaseException:
            self._links.close()
            raise

    def submit(self, task: Task) -> None:
        with self._network.lock:
            self._tasks.append(task)
            self.advance()

    def close(self, reason: str) -> None:
        """Fail the calls that are left, and any later ones."""
        with self._network.lock:
            self.error = self.error or reason
            self.advance()
            self._links.close()

    def receive(self, peer: int, piece: Piece) -> None:
        self._inbox[peer, piece.channel].append(piece)

    def lose(self, peer: int) -> None:
        self._lost.add(peer)

    def run_tasks(self) -> None:
        while self._tasks and (self.error or self._try(self._tasks[0]) or self.error):
            task = self._tasks.popleft()
            task.error = self.error
            self.end(task)
            self._wake()

    def _try(self, task: Task) -> bool:
        """Take a task as far as it can go. Returns whether it is over."""
        if not task.started:
            if not self.may_start(task):
                return False
            self._start(task)
        needed = Counter((peer, route.takes_on) for route in task.routes for peer in route.takes)
        late = {key[0] for key, count in needed.items() if len(self._inbox[key]) < count}
        if late & self._lost:
            self.error = (
                "NCCL error: remote process exited or there was a network error "
                f"(rank {min(late & self._lost)} of the group)."
            )
        if late or not self._links.flushed:
            return False
        for route in task.routes:
            self._finish(route)
        return True

    def _start(self, task: Task) -> None:
        task.started = True
        for route in task.routes:
            for peer, data in route.pieces().items():
                piece = Piece(route.gives_on, route.terms, data)
                if peer == self._rank:
                    self.receive(peer, piece)
                else:
                    self._links.send(peer, piece)

    def _finish(self, route: Route) -> None:
        pieces = {peer: self._inbox[peer, route.takes_on].popleft() for peer in route.takes}
        for peer, piece in pieces.items():
            if (piece.terms, len(piece.data)) != (route.terms, route.expects(peer)):
                self.error = (
                    f"Ranks disagree, so NCCL would hang or give wrong values: rank {self._rank} "
                    f"of the group expects {route.expects(peer)} bytes of {route.terms}, but rank "
                    f"{peer} gave {len(piece.data)} bytes of {piece.terms}."
                )
                return
        route.deliver({peer: piece.data for peer, piece in pieces.items()})


def _identify(device: torch.device) -> str:
    # Virtual GPUs ignore this variable, but where it differs, real ones would be other GPUs.
    return f"{socket.gethostname()} {os.environ.get('CUDA_VISIBLE_DEVICES')} {device}"


def _meet(
    store: dist.Store, rank: int, members: Sequence[int], card: str, seconds: float | None
) -> dict[int, str]:
    """Return every rank's address. A rank's `card` has its address, and then its GPU."""
    # A group has a communicator for each device that it is used on, and a store may be used again.
    round_ = store.add(f"count/{rank}", 1)
    store.set(f"{round_}/{rank}", card)
    limit = _NEVER if seconds is None else timedelta(seconds=seconds)
    store.wait([f"{round_}/{peer}" for peer in members], limit)
    cards = {peer: store.get(f"{round_}/{peer}").decode().partition(" ") for peer in members}
    owners: dict[str, int] = {}
    for peer, (_, _, its_gpu) in cards.items():
        owner = owners.setdefault(its_gpu, peer)
        if owner != peer:
            raise dist.DistBackendError(
                f"NCCL error: invalid usage. Duplicate GPU detected: rank {owner} and rank {peer} "
                f"of the group are both on {its_gpu.rpartition(' ')[2]}. Give each rank its own: "
                "call torch.cuda.set_device(local_rank) before its first tensor."
            )
    return {peer: address for peer, (address, _, _) in cards.items()}
