"""What every launched process does: run one rank of each crew, as rank 0 orders."""

import select
import socket
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Protocol

from rankwise.devices.gpus import visible_gpus
from rankwise.devices.leases import Lease, lease
from rankwise.launch.attached import network, orders
from rankwise.launch.attached.launched import LaunchedProcess
from rankwise.launch.attached.orders import Ask, Order, Relayed, Reply
from rankwise.launch.crew import News
from rankwise.launch.local_crew import LocalCrew
from rankwise.launch.template import Template
from rankwise.rank.messages import Node, Placement
from rankwise.verdict.events import Finished, PhaseEnded


class Agent(Protocol):
    """Knows this machine's copy of the tests."""

    @property
    def template(self) -> Template: ...

    def greet(self, greeting: object) -> object: ...

    def command_for(self, file: str) -> Sequence[str]:
        """A clean interpreter for the file that has this path on the machine of rank 0."""

    def localise(self, task: object) -> object:
        """The task, with this machine's paths."""


class Relay:
    """Obeys rank 0's orders in one launched process, and gathers the news of its ranks."""

    def __init__(self, process: LaunchedProcess, agent: Agent, outward: str = "") -> None:
        self.listener: socket.socket | None = None  # on rank 0, for the store of the next crew
        self._process, self._agent, self._outward = process, agent, outward
        self._environment: dict[str, str] = {}
        self._crews: dict[int, LocalCrew] = {}
        self._leases: dict[int, Future[Lease]] = {}

    def answer(self, ask: Ask) -> Reply:
        try:
            return Reply(ask.number, self.obey(ask.order))
        except Exception as error:
            return Reply(ask.number, None, f"{self._process}: {type(error).__name__}: {error}")

    def obey(self, order: Order) -> object:
        match order:
            case orders.Greet(outward, greeting):
                self._environment = network.gloo_environment(self._outward or outward)
                return self._process, self._agent.greet(greeting)
            case orders.ListGpus():
                return visible_gpus()
            case orders.LeaseGpus():
                return self._try_lease(order)
            case orders.Start():
                self._start(order)
            case orders.Begin(crew, job):
                self._crews[crew].begin(job._replace(task=self._agent.localise(job.task)))
            case orders.Tell(crew, command):
                self._crews[crew].tell(command)
            case orders.ForceStatus(crew):
                self._crews[crew].force_statuses([self._process.rank])
            case orders.End(crew):
                self._end(crew)
        return None

    def wait(self, seconds: float, others: Mapping[int, int]) -> tuple[list[Relayed], set[int]]:
        """Wait for the ranks or for other descriptors' events. Returns the news, and the ready."""
        poller = select.poll()
        for crew in self._crews.values():
            for fd in crew.descriptors():
                poller.register(fd, select.POLLIN)
        for fd, events in others.items():
            poller.register(fd, events)
        ready = {fd for fd, _ in poller.poll(seconds * 1000)}
        relayed = (Relayed(serial, _take_news(crew)) for serial, crew in self._crews.items())
        return [each for each in relayed if each.news], ready

    def close(self) -> None:
        for crew in {*self._crews, *self._leases}:
            self._end(crew)

    def _start(self, order: orders.Start) -> None:
        process = self._process
        store = network.address_of_rank_0(process), order.port
        gpus = (order.gpus[process.rank].index,) if order.gpus else ()
        node = Node(process.node_number, process.nodes, process.local_rank, process.local_size)
        placement = Placement(
            order.layout, process.rank, store, gpus, self._environment, node, order.seed
        )
        crew = self._crews[order.crew] = LocalCrew(self._agent.template, order.layout)
        crew.add_process(placement, self._agent.command_for(order.file), listener=self.listener)

    def _try_lease(self, order: orders.LeaseGpus) -> bool:
        """The wait is on a thread, so that this process still hears of an interruption."""

        def wait(granted: Future[Lease]) -> None:
            try:
                granted.set_result(lease(order.gpus, len(order.gpus), exclusive=order.exclusive))
            except Exception as error:
                granted.set_exception(error)

        if order.crew not in self._leases:
            self._leases[order.crew] = Future()
            threading.Thread(target=wait, args=[self._leases[order.crew]], daemon=True).start()
        granted = self._leases[order.crew]
        return granted.done() and bool(granted.result())

    def _end(self, serial: int) -> None:
        crew, granted = self._crews.pop(serial, None), self._leases.pop(serial, None)
        try:
            if crew:
                crew.end()
        finally:
            if granted:
                granted.add_done_callback(_release)


def _take_news(crew: LocalCrew) -> News:
    """What a rank printed in a phase must not reach rank 0 later than that phase's end."""
    news: News = []
    while True:
        latest = crew.poll(0)
        news += latest
        if not any(isinstance(message, PhaseEnded | Finished) for _, message in latest):
            return news


def _release(granted: Future[Lease]) -> None:
    if not granted.exception():
        granted.result().release()
