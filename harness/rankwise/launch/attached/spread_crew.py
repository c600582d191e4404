"""A crew with one rank in each launched process."""

from collections.abc import Iterable

from rankwise.devices.gpus import Gpu
from rankwise.launch.attached import gpu_plan, network, orders
from rankwise.launch.attached.hub import Hub
from rankwise.launch.crew import News
from rankwise.launch.launcher import uses_gpus
from rankwise.rank.messages import Command, Job, Layout
from rankwise.verdict.events import Exited

_SECONDS_BETWEEN_ASKS = 0.05


class SpreadCrew:
    """A `Crew` whose ranks are reached through the hub."""

    def __init__(self, hub: Hub, serial: int, layout: Layout, file: str, seed: int) -> None:
        """Start fresh ranks. Any wait for GPUs is over when it returns, before a clock starts."""
        self.layout, self._hub, self._serial = layout, hub, serial
        self._inbox = hub.inboxes[serial] = []
        self._exited: set[int] = set()
        try:
            gpus = self._lease_gpus() if uses_gpus(layout) else {}
            with network.listen(hub.process) as listener:
                hub.relay.listener = listener
                port = listener.getsockname()[1]
                hub.ask(orders.Start(serial, layout, port, gpus, file, seed))
        except BaseException:
            self.end()
            raise

    @property
    def intact(self) -> bool:
        self._hub.listen(0)
        return not self._exited and not any(type(said) is Exited for _, said in self._inbox)

    def begin(self, job: Job) -> None:
        self._hub.send(orders.Begin(self._serial, job))

    def tell(self, command: Command, rank: int | None = None) -> None:
        self._send(orders.Tell(self._serial, command), None if rank is None else [rank])

    def poll(self, seconds: float) -> News:
        self._hub.listen(0 if self._inbox else seconds)
        arrived = self._inbox[:]
        del self._inbox[: len(arrived)]  # a signal's handler may have added more
        news: News = []
        for rank, message in arrived:
            if rank not in self._exited:  # its launched process may die after it
                news.append((rank, message))
            if type(message) is Exited:
                self._exited.add(rank)
        return news

    def force_statuses(self, ranks: Iterable[int]) -> None:
        self._send(orders.ForceStatus(self._serial), ranks)

    def end(self) -> None:
        if self._hub.inboxes.pop(self._serial, None) is not None:
            self._hub.insist(orders.End(self._serial))

    def _send(self, order: orders.Order, ranks: Iterable[int] | None) -> None:
        if self._serial in self._hub.inboxes:
            self._hub.send(order, ranks)

    def _lease_gpus(self) -> dict[int, Gpu]:
        hub = self._hub
        visible = {hub.processes[rank]: gpus for rank, gpus in hub.ask(orders.ListGpus()).items()}
        chosen = gpu_plan.choose_gpus(self.layout, visible)
        for rank, gpus in gpu_plan.leases_for(chosen):
            order = orders.LeaseGpus(self._serial, gpus, self.layout.backend.needs_own_gpus)
            while not hub.ask(order, [rank])[rank]:
                hub.listen(_SECONDS_BETWEEN_ASKS)
        return {process.rank: gpu for process, gpu in chosen.items()}
