"""A host that runs every rank, as threads that take turns."""

import os
import traceback

from rankwise import fake
from rankwise.devices import sim
from rankwise.rank import context, frames, stdio
from rankwise.rank.channel import encode
from rankwise.rank.context import Rank
from rankwise.rank.messages import Aside, Job, Probe, Turn
from rankwise.rank.process import RankProcess, save_coverage
from rankwise.verdict.events import Stalled


class ThreadRanksProcess(RankProcess):
    def prepare(self) -> None:
        self._turns = [encode(Turn(number)) for number in self.ranks]
        self._unfinished = 0
        self._released = False
        states: list[fake.RankState] = [self, stdio.Descriptors()]
        states += self.runner.prepare(self.placement.layout)
        observers = [rank.observer for rank in self.ranks.values()]
        self._world = fake.ThreadWorld(len(self.ranks), observers, states)
        os.register_at_fork(after_in_child=self.disown)

    def enter(self, rank: int) -> None:
        context.running = self.ranks[rank]
        sim.use_account(context.running.account)
        self.write(self._turns[rank])

    def leave(self, rank: int) -> None:
        """The next rank's `enter` replaces all that this one's set."""

    def run(self, job: Job) -> None:
        def body(number: int) -> None:
            try:
                self.run_rank(self.ranks[number], job)
            except BaseException:
                traceback.print_exc()
                os._exit(1)

        self._unfinished, self._released = len(self.ranks), False
        self._world.start(body, job.seed)
        self._world.run()
        while self._unfinished:
            save_coverage()
            self._send_statuses()
            self.send(Stalled(self._released))
            self.orders.get()
            self._released = True
            self._world.resume()
            self._world.run()

    def finish(self, rank: Rank, last: bool = True) -> None:
        self._unfinished -= 1
        super().finish(rank, last=not self._unfinished)

    def join_group(self, rank: int) -> None:
        self._world.init_group()

    def hold(self) -> None:
        if not self._released:
            self._world.pause()

    def thread_of(self, rank: int) -> int:
        return self._world.thread_id(rank)

    def answer_probe(self, probe: Probe) -> None:
        # A stall is reported unasked, and a thousand stacks are too dear to take on a timer.
        if probe.urgent or not self._unfinished:
            self._send_statuses()

    def _send_statuses(self) -> None:
        running, stacks = self._world.running, frames.snapshot()
        for number, rank in self.ranks.items():
            thread = self.thread_of(number)
            with rank.observer.lock:
                status = self.status_of(rank, {thread: stacks.get(thread, ())})
                starved = running not in (None, number) and not status.waits
                self.send(Aside(number, status._replace(starved=starved)))
