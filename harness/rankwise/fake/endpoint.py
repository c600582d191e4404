"""One rank's end of a thread group: posts its calls, waits for them, and tells its watcher."""

from datetime import timedelta

import torch
import torch.distributed as dist

from rankwise.backends import LONGEST_SHORT_TIMEOUT
from rankwise.fake import checks, internals
from rankwise.fake.exchange import Exchange, Part, contribution
from rankwise.fake.futures import Promises
from rankwise.fake.scheduler import Scheduler
from rankwise.fake.sleep import poll_failed
from rankwise.verdict.operation import Operation, Watcher

# Completed calls that a rank has not waited for hold their tensors, so only this many are kept.
_MOST_UNDELIVERED = 64


class Endpoint:
    """One rank's connection to its group's exchange."""

    def __init__(
        self,
        exchange: Exchange,
        rank: int,
        size: int,
        scheduler: Scheduler,
        watcher: Watcher,
        promises: Promises,
        timeout: float | None,
    ) -> None:
        self.exchange = exchange
        self.rank = rank  # within the group
        self.size = size
        self.scheduler = scheduler
        self.watcher = watcher
        self.promises = promises
        self._timeout = timeout
        self._owner = scheduler.rank()
        self._undelivered: dict[Part, None] = {}  # a set that keeps its order

    @property
    def timeout(self) -> float | None:
        """The group's own, if it is short or the test has turned the verdicts off."""
        if self._timeout is None:
            return None
        short = self._timeout <= LONGEST_SHORT_TIMEOUT.total_seconds()
        return self._timeout if short or not self.watcher.checking else None

    def admit(self, operation: Operation) -> None:
        """Refuse a call that cannot be made, and else let other ranks go before it."""
        caller = self.scheduler.rank()
        if caller != self._owner:
            raise RuntimeError(
                f"Rank {caller} used a process group that belongs to rank {self._owner}. Thread "
                "ranks share module globals and class attributes, so keep the group, and any "
                "model or mesh that holds it, in a local variable or a fixture."
            )
        checks.check(operation, self.rank, self.size)
        self.scheduler.offer()

    def post(
        self,
        operation: Operation,
        ticket: int,
        timeout: float | None = None,
        factor: float | torch.Tensor | None = None,
    ) -> "ThreadWork":
        """Start a call that was admitted. `factor` is that of a PREMUL_SUM."""
        part = Part(operation, self.rank, self._owner, contribution(operation, factor))
        self.exchange.post(part)
        self._undelivered[part] = None
        if len(self._undelivered) > _MOST_UNDELIVERED:
            oldest = next(iter(self._undelivered))
            if oldest.done:
                self.deliver(oldest)
        return ThreadWork(self, part, ticket, timeout)

    def deliver(self, part: Part) -> None:
        if part.operation.op == "barrier" and part in self._undelivered:
            # Gloo's barrier also waits for the calls that this rank made before it.
            for earlier in list(self._undelivered):
                if earlier is part:
                    break
                if earlier.done:
                    self.deliver(earlier)
        self._undelivered.pop(part, None)
        part.deliver()

    def monitored_barrier(self, ticket: int, timeout: timedelta, wait_all_ranks: bool) -> None:
        work = self.post(Operation("monitored_barrier"), ticket)
        part = work.part
        limit = internals.seconds(timeout)
        # As on gloo, rank 0 alone keeps time, and the others learn of a failure from it.
        own_limit = limit if self.rank == 0 else None
        with self.watcher.waiting(ticket, timed=limit is not None):
            if not self.scheduler.block(lambda: part.done, own_limit):
                late = self.exchange.absentees(part)
                who = f"Ranks {', '.join(map(str, late))}" if wait_all_ranks else f"Rank {late[0]}"
                milliseconds = timeout // timedelta(milliseconds=1)
                self.exchange.call_off(
                    part, f"[Rank 0]: {who} failed to pass monitoredBarrier in {milliseconds} ms"
                )
        work.finish()
        self.scheduler.offer()


class ThreadWork(dist.Work):
    """The handle of one call. Asking it about the call is what hands the turn to other ranks."""

    def __init__(self, endpoint: Endpoint, part: Part, ticket: int, timeout: float | None) -> None:
        super().__init__()
        self.part = part
        self.ticket = ticket
        self.watcher = endpoint.watcher
        self.finished = False
        self._endpoint = endpoint
        self._timeout = timeout
        self._future: torch.futures.Future[object] | None = None

    @internals.untraced
    def wait(self, timeout: timedelta | None = None) -> bool:
        endpoint = self._endpoint
        part = self.part
        limit = internals.seconds(timeout) or self._timeout
        if part.done:
            endpoint.scheduler.offer()
        with self.watcher.waiting(self.ticket, timed=limit is not None):
            limit = limit or endpoint.timeout
            if not endpoint.scheduler.block(lambda: part.done, limit):
                raise RuntimeError(
                    f"Operation timed out! Timed out waiting {limit:g} s for {part.operation.op}."
                )
        self.finish()
        return True

    def finish(self) -> None:
        """Take in the outcome of a call that is done, raising if it failed."""
        part = self.part
        if not self.finished:
            self.finished = True
            if part.operation.op == "recv" and part.operation.peer is None:
                self.watcher.received(self.ticket, self._source_rank())
            self._endpoint.deliver(part)
            internals.forget_inflight(self)
        if part.error is not None:
            raise RuntimeError(part.error)

    def value(self) -> object:
        """Finish a call that is done, and return what gloo's future would hold."""
        self.finish()
        operation = self.part.operation
        inputs, outputs = checks.tensors_of(operation)
        if operation.op == "all_gather_coalesced":
            step = len(inputs)
            return [list(outputs[at : at + step]) for at in range(0, len(outputs), step)]
        if operation.op == "all_gather_into_tensor":
            return list(outputs[0].tensor_split(self._endpoint.size))
        return list(outputs if outputs or operation.op == "gather" else inputs)

    @internals.untraced
    def is_completed(self) -> bool:
        scheduler = self._endpoint.scheduler
        scheduler.offer()
        if not self.part.done:
            poll_failed(scheduler)
            return False
        self.watcher.claimed(self.ticket)
        if self.part.error is None:
            self.finish()
        return True

    @internals.untraced
    def get_future(self) -> torch.futures.Future[object]:
        if self._future is None:
            self.watcher.claimed(self.ticket)
            self._future = self._endpoint.promises.future_of(self)
        return self._future

    def result(self) -> list[torch.Tensor]:
        if not self.finished:
            raise RuntimeError(
                "Work needs to be completed before calling result(). Call wait() first."
            )
        value: list[torch.Tensor] = self.value()  # type: ignore[assignment]
        return value

    def is_success(self) -> bool:
        return self.part.error is None

    def exception(self) -> RuntimeError | None:
        return None if self.part.error is None else RuntimeError(self.part.error)

    def _source_rank(self) -> int:
        if self.part.operation.op != "recv" or self.part.source is None:
            raise RuntimeError("Only a receive has a source rank, and only after wait().")
        return self.part.source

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
