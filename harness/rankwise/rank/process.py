"""The process that runs a rank, and obeys the supervisor."""

import _thread
import os
import pdb
import queue
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

import torch.distributed as dist

from rankwise.devices import account
from rankwise.patching import patch
from rankwise.rank import (
    context,
    device_work,
    environment,
    frames,
    gpu_by_rank,
    inspection,
    nccl_calls,
    reporting,
    stdio,
    store,
    torch_internals,
    waiting,
    warming,
    world,
)
from rankwise.rank.channel import Channel, encode
from rankwise.rank.context import Rank, Runner
from rankwise.rank.debugger import Debugger
from rankwise.rank.idle_threads import may_make_calls
from rankwise.rank.leaving import await_threads
from rankwise.rank.messages import (
    Answer,
    Aside,
    Began,
    Debug,
    Job,
    Leave,
    Message,
    Placement,
    Probe,
    Release,
)
from rankwise.rank.observer import Observer
from rankwise.support import relying_on
from rankwise.verdict.events import Finished, PhaseEnded, Status

# Groups that tests made stay, as a wider fixture may hold them, until they cost too many threads.
_MOST_GROUPS = 32


class RankProcess:
    """Runs one rank on the main thread."""

    def __init__(
        self, channel: Channel, placement: Placement, runner: Runner, listener: socket.socket | None
    ) -> None:
        self.channel = channel
        self.placement = placement
        self.runner = runner
        self.orders: queue.SimpleQueue[Job | Release | Leave] = queue.SimpleQueue()
        self._listener = listener
        self._answers: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._writing = threading.RLock()
        self._main_thread = threading.get_ident()
        self._own_threads: set[int] = set()
        # In a clean interpreter, imports and plugins have started threads that a fork would lack.
        self._earlier_threads = set(threading.enumerate()) - {threading.current_thread()}
        self._default_groups: dict[int, object] = {}
        self.ranks = {number: self._make_rank(number) for number in placement.ranks}

    def set_up(self) -> None:
        """Get ready for jobs. Only once this has returned does a thread read the channel."""
        with relying_on("torch", "ranks"):
            reporting.install()
            if self.placement.layout.virtual_gpus and self.placement.layout.nodes > 1:
                gpu_by_rank.watch(self.placement)
        patch(pdb, "set_trace", self._breakpoint, reason="a rank has no terminal of its own")
        torch_internals.use_debugger(lambda: context.this_rank("dist.breakpoint()").debugger())
        account.charge_to(_account_of_running_rank)
        self.prepare_ranks()
        os.register_at_fork(after_in_child=self._disown)
        self._start_own_thread(self._listen)

    def serve(self) -> NoReturn:
        while True:
            order = self._next_order()
            if isinstance(order, Job):
                self.run(order)

    def prepare_ranks(self) -> None:
        (rank,) = self.ranks.values()
        context.running = rank
        with relying_on("torch", "ranks"):
            waiting.install()
        self.runner.prepare(self.placement.layout)

    def run(self, job: Job) -> None:
        (rank,) = self.ranks.values()
        device_work.begin_test()
        self.run_rank(rank, job)

    def join_group(self, rank: int) -> None:
        world.join_group(self.placement, rank, store.connect(self.placement, self._listener))

    def offer_store(self) -> None:
        """For a test that makes the default group itself."""
        connection = store.connect(self.placement, self._listener)
        with relying_on("torch", "init=False"):
            store.offer_to_the_test(connection, self.placement.layout.size)

    def hold(self) -> None:
        self._next_order()

    def finish_device_work(self, rank: Rank) -> None:
        device_work.finish(rank.observer)

    def read_line(self) -> str:
        return self._answers.get()

    def thread_of(self, rank: int) -> int:
        return self._main_thread

    def answer_probe(self, probe: Probe) -> None:
        (rank,) = self.ranks.values()
        with rank.observer.lock:
            self.send(self.status_of(rank, self._stacks_of_the_test()))

    def status_of(self, rank: Rank, threads: Mapping[int, Sequence[frames.Step]]) -> Status:
        main = self.thread_of(rank.number)
        waits = rank.observer.waits_of(threads)
        others = (threads[thread] for thread in threads if thread != main and thread not in waits)
        background = next(filter(may_make_calls, others), ())
        own = () if rank.parked else threads.get(main, ())
        main_is_busy = bool(own) and main not in waits
        # The main thread's wait goes first, as the one to report.
        waiting_threads = sorted(waits, key=lambda thread: thread != main)
        return Status(
            waits=tuple(waits[thread] for thread in waiting_threads),
            busy=main_is_busy or bool(background),
            stack=frames.stack_in(own),
            launching=bool(rank.observer.launching),
            background=frames.stack_in(background),
            undecided=rank.observer.undecided,
            callbacks=() if rank.parked else tuple(rank.observer.callbacks.values()),
            on_store=main in rank.observer.store_waits,
            kernel=device_work.waiting_kernel(main, own),
        )

    def run_rank(self, rank: Rank, job: Job) -> None:
        rank.begin(job)
        nccl_calls.forget_calls(rank.observer)
        try:
            if rank.number not in self._default_groups:
                self._start(rank)
            world.enter_device(self.placement, rank.number)
            if job.trace or job.strict:
                inspection.locate_calls(rank, strict=job.strict)
            environment.note_restarts(rank.injector.restarts)
            world.seed_rank(job.seed, rank.number, rank.device)
        except Exception as error:
            rank.end_phase(PhaseEnded("setup", "failed", *frames.describe(error)), error)
            rank.end_phase(PhaseEnded("teardown", "passed"))
        else:
            self.send(Began())
            self.runner.run(rank, job.task)
        self.finish(rank)

    def finish(self, rank: Rank, last: bool = True) -> None:
        group = self._default_groups.get(rank.number)
        intact = group is not None and dist.group.WORLD is group
        existing, made = torch_internals.count_groups()
        tidy = not rank.observer.left_work and existing <= _MOST_GROUPS
        if last:
            save_coverage()
            warming.note_needs()
            tidy = tidy and not self._has_working_threads()
        with rank.observer.lock:
            rank.parked = True
            self.send(Finished(intact and tidy, group_counts=(existing, made)))

    def send(self, message: Message | Aside) -> None:
        self.write(encode(message))

    def write(self, data: bytes) -> None:
        with self._writing:
            self.channel.socket.sendall(data)

    def _make_rank(self, number: int) -> Rank:
        layout = self.placement.layout
        device = world.choose_device(self.placement, number)
        observer = Observer(number, layout.size, self.write)
        return Rank(number, layout, device, observer, account.Account(), self)

    def _stacks_of_the_test(self) -> dict[int, list[frames.Step]]:
        earlier = {thread.ident for thread in self._earlier_threads if thread.is_alive()}
        others = earlier | self._own_threads
        return {
            thread: stack for thread, stack in frames.snapshot().items() if thread not in others
        }

    def _has_working_threads(self) -> bool:
        ours = {self._main_thread, *map(self.thread_of, self.ranks)}
        threads = self._stacks_of_the_test()
        return any(may_make_calls(threads[thread]) for thread in threads.keys() - ours)

    def _start(self, rank: Rank) -> None:
        environment.take_on(self.placement, rank.number)
        world.enter_thread(self.placement, rank.number)
        if rank.layout.init:
            self.join_group(rank.number)
        else:
            self.offer_store()
        self._default_groups[rank.number] = dist.group.WORLD

    def _start_own_thread(self, function: Callable[..., None], *args: object) -> None:
        # Not a `threading.Thread`, which tests that count their threads would find.
        self._own_threads.add(_thread.start_new_thread(function, args))

    def _listen(self) -> None:
        sys.settrace(None)
        try:
            while True:
                command = self.channel.receive()
                match command:
                    case Probe():
                        self.answer_probe(command)
                    case Answer(line):
                        self._answers.put(line)
                    case Debug(rank):
                        self._start_own_thread(self._inspect, rank)
                    case _:
                        self.orders.put(command)
        except (EOFError, OSError):
            pass
        except BaseException:
            traceback.print_exc()
        os.killpg(0, signal.SIGKILL)  # a rank process leads its own process group

    def _next_order(self) -> Job | Release | Leave:
        order = self.orders.get()
        if isinstance(order, Leave):
            self._leave()
        return order

    def _leave(self) -> None:
        """On the main thread, where an interpreter calls its exit handlers."""
        try:
            for rank in self.ranks.values():
                rank.exit_steps.close()
            await_threads()
            save_coverage()
        finally:
            os.killpg(0, signal.SIGKILL)

    def _breakpoint(self, *, header: str | None = None, **_: object) -> None:
        rank = context.this_rank("breakpoint()")
        rank.debugger().stop_at_caller(header=header)

    def _inspect(self, number: int) -> None:
        rank = self.ranks[number]
        stack = None if rank.parked else frames.of_threads().get(self.thread_of(number))
        frame = stack[0] if stack else None
        debugger = Debugger(number, lambda said: self.send(Aside(number, said)), self.read_line)
        debugger.inspect(rank.error.__traceback__ if rank.error else frame)

    def _disown(self) -> None:
        """In a child that the test forks, which is no rank and must not speak as one."""
        context.running = None
        self.channel.socket.close()
        stdio.forget_signals()


def _account_of_running_rank() -> account.Account | None:
    return context.running.account if context.running else None


def save_coverage() -> None:
    """Have coverage.py write its lines, which it does at exit: a rank process is killed."""
    coverage = sys.modules.get("coverage")
    measuring = coverage and coverage.Coverage.current()
    # Only with a file for each process: one shared file would be overwritten.
    if measuring and measuring.get_option("run:parallel"):
        measuring.save()
