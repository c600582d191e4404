"""One rank's end of a group: makes its calls and waits for them, and tells its watcher."""

from datetime import timedelta

import torch
import torch.distributed as dist

from rankwise.fake import checks, internals
from rankwise.fake.channel import Call, Channel, contribution
from rankwise.fake.futures import Promises
from rankwise.fake.scheduler import Scheduler
from rankwise.fake.sleep import poll_failed
from rankwise.verdict.operation import Operation, Watcher

# Completed calls that a rank has not waited for hold their tensors, so only this many are kept.
_MOST_UNDELIVERED = 64

# A group's short timeout is there to be hit. A longer one is a safety net, and would only turn a
# deadlock that can be explained into an error that cannot.
_LONGEST_GROUP_TIMEOUT = 10.0


class Member:
    def __init__(
        self,
        channel: Channel,
        rank: int,
        size: int,
        scheduler: Scheduler,
        watcher: Watcher,
        promises: Promises,
        timeout: float | None,
    ) -> None:
        self.channel = channel
        self.rank = rank
        self.size = size
        self.scheduler = scheduler
        self.watcher = watcher
        self.promises = promises
        self.timeout = timeout if timeout and timeout <= _LONGEST_GROUP_TIMEOUT else None
        self._owner = scheduler.rank()
        self._undelivered: dict[Call, None] = {}

    def call(
        self,
        group: dist.ProcessGroup,
        operation: Operation,
        timeout: float | None = None,
        factor: float | torch.Tensor | None = None,
    ) -> "ThreadWork":
        if (caller := self.scheduler.rank()) != self._owner:
            raise RuntimeError(
                f"Rank {caller} used a process group that belongs to rank {self._owner}. Thread "
                "ranks share module globals and class attributes, so keep the group, and any "
                "model or mesh that holds it, in a local variable or a fixture."
            )
        checks.check(operation, self.rank, self.size)
        self.scheduler.offer()
        call = Call(operation, self.rank, self._owner, contribution(operation, factor))
        work = ThreadWork(self, call, self.watcher.enter(group, operation), timeout)
        self.channel.post(call)
        self._undelivered[call] = None
        if len(self._undelivered) > _MOST_UNDELIVERED:
            oldest = next(iter(self._undelivered))
            if oldest.done:
                self.deliver(oldest)
        return work

    def deliver(self, call: Call) -> None:
        if call.operation.op == "barrier" and call in self._undelivered:
            # Gloo's barrier also waits for the calls that this rank made before it.
            for earlier in list(self._undelivered):
                if earlier is call:
                    break
                if earlier.done:
                    self.deliver(earlier)
        self._undelivered.pop(call, None)
        call.deliver()

    def monitored_barrier(
        self, group: dist.ProcessGroup, timeout: timedelta, wait_all_ranks: bool
    ) -> None:
        work = self.call(group, Operation("monitored_barrier"))
        call, limit = work.call, internals.seconds(timeout)
        with self.watcher.waiting(work.ticket, timed=limit is not None):
            # As on gloo, rank 0 alone keeps time, and the others learn of a failure from it.
            if not self.scheduler.block(lambda: call.done, None if self.rank else limit):
                late = self.channel.absentees(call)
                who = f"Ranks {', '.join(map(str, late))}" if wait_all_ranks else f"Rank {late[0]}"
                self.channel.call_off(
                    call,
                    f"[Rank 0]: {who} failed to pass monitoredBarrier in "
                    f"{timeout // timedelta(milliseconds=1)} ms",
                )
        work.finish()
        self.scheduler.offer()


class ThreadWork(dist.Work):
    """The handle of one call. Asking it about the call is what hands the turn to other ranks."""

    def __init__(self, member: Member, call: Call, ticket: int, timeout: float | None) -> None:
        super().__init__()
        self.call = call
        self.ticket = ticket
        self.watcher = member.watcher
        self.finished = False
        self._member = member
        self._timeout = timeout
        self._future: torch.futures.Future[object] | None = None

    @internals.untraced
    def wait(self, timeout: timedelta | None = None) -> bool:
        member, call = self._member, self.call
        limit = internals.seconds(timeout) or self._timeout
        if call.done:
            member.scheduler.offer()
        with self.watcher.waiting(self.ticket, timed=limit is not None):
            limit = limit or member.timeout
            if not member.scheduler.block(lambda: call.done, limit):
                raise RuntimeError(
                    f"Operation timed out! Timed out waiting {limit:g} s for {call.operation.op}."
                )
        self.finish()
        return True

    def finish(self) -> None:
        """Take in the outcome of a call that is done, raising if it failed."""
        call = self.call
        if not self.finished:
            self.finished = True
            if call.operation.op == "recv" and call.operation.peer is None:
                self.watcher.received(self.ticket, self._source_rank())
            self._member.deliver(call)
            internals.forget_inflight(self)
        if call.error is not None:
            raise RuntimeError(call.error)

    def value(self) -> object:
        """Finish a call that is done, and return what gloo's future would hold."""
        self.finish()
        operation = self.call.operation
        inputs, outputs = checks.tensors_of(operation)
        if operation.op == "all_gather_coalesced":
            step = len(inputs)
            return [list(outputs[at : at + step]) for at in range(0, len(outputs), step)]
        if operation.op == "all_gather_into_tensor":
            return list(outputs[0].tensor_split(self._member.size))
        return list(outputs if outputs or operation.op == "gather" else inputs)

    @internals.untraced
    def is_completed(self) -> bool:
        scheduler = self._member.scheduler
        scheduler.offer()
        if not self.call.done:
            poll_failed(scheduler)
            return False
        self.watcher.claimed(self.ticket)
        if self.call.error is None:
            self.finish()
        return True

    @internals.untraced
    def get_future(self) -> torch.futures.Future[object]:
        if self._future is None:
            self.watcher.claimed(self.ticket)
            self._future = self._member.promises.future_of(self)
        return self._future

    def result(self) -> list[torch.Tensor]:
        if not self.finished:
            raise RuntimeError(
                "Work needs to be completed before calling result(). Call wait() first."
            )
        value: list[torch.Tensor] = self.value()  # type: ignore[assignment]
        return value

    def is_success(self) -> bool:
        return self.call.error is None

    def exception(self) -> RuntimeError | None:
        return None if self.call.error is None else RuntimeError(self.call.error)

    def _source_rank(self) -> int:
        if self.call.operation.op != "recv" or self.call.source is None:
            raise RuntimeError("Only a receive has a source rank, and only after wait().")
        return self.call.source

    source_rank = _source_rank


class Batch(dist.Work):
    """The calls made between the start and the end of coalescing."""

    def __init__(self) -> None:
        super().__init__()
        self.works: list[ThreadWork] = []

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self.works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self.works)
