"""The rank process that runs every rank, as threads that take turns."""

import os
import traceback

from rankwise import fake
from rankwise.devices import account, gpus
from rankwise.rank import context, device_work, environment, frames, stdio, store
from rankwise.rank.channel import encode
from rankwise.rank.context import Rank
from rankwise.rank.messages import Aside, Job, Probe, Turn
from rankwise.rank.process import RankProcess, save_coverage
from rankwise.rank.refusal import refuse_job
from rankwise.verdict.events import Stalled


class ThreadRanksProcess(RankProcess):
    """Runs each rank on a thread of its own. As a `RankState`, it hears of each handover."""

    def prepare_ranks(self) -> None:
        self._turns = [encode(Turn(number)) for number in self.ranks]
        self._unfinished = 0
        self._released = False
        self._has_threads = False
        # For a test that connects to MASTER_PORT by itself.
        self._store = store.connect(self.placement, self._listener) if self._listener else None
        # Each rank then sets only its own few variables, and only those are swapped.
        environment.take_on(self.placement, self.placement.ranks[0])
        states: list[fake.RankState] = [self, stdio.Descriptors()]
        states += self.runner.prepare(self.placement.layout)
        observers = [rank.observer for rank in self.ranks.values()]
        if not gpus.are_virtual():
            self._world = fake.ThreadWorld(len(self.ranks), observers, states)
            return
        from rankwise.rank import virtual_gpus

        states.insert(0, virtual_gpus.rank_state())
        self._world = fake.ThreadWorld(len(self.ranks), observers, states)
        virtual_gpus.use_threads(self._world)

    def enter(self, rank: int) -> None:
        context.running = self.ranks[rank]
        self.write(self._turns[rank])

    def leave(self, rank: int) -> None:
        account.end_turn()

    def run(self, job: Job) -> None:
        def body(number: int) -> None:
            try:
                self.run_rank(self.ranks[number], job)
            except BaseException:
                traceback.print_exc()
                os._exit(1)

        self._unfinished = len(self.ranks)
        self._released = False
        device_work.begin_test()
        try:
            self._world.start(body, job.seed)
        except Exception as error:  # such as the system's limit on threads
            refuse_job(self.placement.ranks, error, self.send, self.orders.get)
            return
        self._has_threads = True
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

    def offer_store(self) -> None:
        """Thread ranks meet in memory, whatever the address."""

    def hold(self) -> None:
        if not self._released:
            self._world.pause()

    def thread_of(self, rank: int) -> int:
        return self._world.thread_id(rank)

    def answer_probe(self, probe: Probe) -> None:
        # A stall is reported unasked, and a thousand stacks are too dear to take on a timer.
        if self._has_threads and (probe.urgent or not self._unfinished):
            self._send_statuses()

    def _send_statuses(self) -> None:
        running = self._world.running
        stacks = frames.snapshot()
        for number, rank in self.ranks.items():
            thread = self.thread_of(number)
            with rank.observer.lock:
                status = self.status_of(rank, {thread: stacks.get(thread, ())})
                starved = running not in (None, number) and not status.waits
                self.send(Aside(number, status._replace(starved=starved)))
