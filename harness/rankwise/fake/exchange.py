"""Where the members of one group meet: matches their calls, and completes those that are matched.

Data moves as late as it legally can. Inputs are read when the last participant arrives, and
outputs are written when their rank waits, so a program that touches a buffer too early shows it.
"""

from collections import deque
from collections.abc import Callable, Sequence

import torch

from rankwise.fake import agreement, internals, results
from rankwise.fake.checks import Tensors, tensors_of
from rankwise.fake.scheduler import Scheduler
from rankwise.verdict.operation import Operation


class Part:
    """One rank's part in a collective or a message."""

    def __init__(self, operation: Operation, rank: int, owner: int, inputs: Tensors) -> None:
        self.operation = operation
        self.rank = rank  # within the group
        self.owner = owner  # the thread rank that made the call
        self.inputs = inputs
        self.done = False
        self.error: str | None = None
        self.source: int | None = operation.peer
        self.values: Tensors = ()
        self.errand: Callable[[], None] | None = None  # for the owner to run once this is done
        self.before_delivery: Callable[[], None] | None = None

    def deliver(self) -> None:
        """Write a completed call's values into the caller's tensors, once."""
        if self.before_delivery:
            self.before_delivery()
            self.before_delivery = None
        values = self.values
        self.values = ()
        if not values:
            return
        with internals.raw_tensor_access():
            targets = results.targets(self.operation, self.rank)
            for target, value in zip(targets, values, strict=True):
                target.copy_(value if value.shape == target.shape else value.reshape(target.shape))


_Address = tuple[int | None, int]  # a message's receiver and tag
# Parts that wait for their other half, by the rank that sends. None is any source.
_BySource = dict[int | None, deque[Part]]


class Exchange:
    """Matches collectives by their position in the group's order, and messages by address."""

    def __init__(self, scheduler: Scheduler, size: int) -> None:
        self._scheduler = scheduler
        self._size = size
        self._positions = [0] * size
        self._meetings: dict[int, dict[int, Part]] = {}
        self._failures: dict[int, str] = {}
        self._sends: dict[_Address, _BySource] = {}
        self._recvs: dict[_Address, _BySource] = {}

    def post(self, part: Part) -> None:
        if part.operation.op == "send":
            self._send(part)
        elif part.operation.op == "recv":
            self._recv(part)
        else:
            self._arrive(part)

    def absentees(self, part: Part) -> list[int]:
        """Return the ranks that have not joined a pending collective."""
        meeting = self._meetings[self._position_of(part)]
        return [rank for rank in range(self._size) if rank not in meeting]

    def call_off(self, part: Part, reason: str) -> None:
        """Fail a pending collective, for those that have joined it and those that will."""
        position = self._position_of(part)
        self._failures[position] = reason
        for other in self._meetings.pop(position).values():
            self._complete(other, error=reason)

    def _position_of(self, part: Part) -> int:
        return next(at for at, parts in self._meetings.items() if parts.get(part.rank) is part)

    def _arrive(self, part: Part) -> None:
        position = self._positions[part.rank]
        self._positions[part.rank] += 1
        if position in self._failures:
            self._complete(part, error=self._failures[position])
            return
        meeting = self._meetings.setdefault(position, {})
        meeting[part.rank] = part
        if len(meeting) < self._size:
            return
        del self._meetings[position]
        parts = [meeting[rank] for rank in range(self._size)]
        operations = [each.operation for each in parts]
        self._settle(
            parts,
            lambda: agreement.disagreement(operations),
            lambda: results.compute(operations, [each.inputs for each in parts]),
        )

    def _send(self, send: Part) -> None:
        key = send.operation.peer, send.operation.tag
        waiting = self._recvs.get(key, {})
        for source in (send.rank, None):
            if source in waiting:
                self._transfer(send, _take(self._recvs, key, source))
                return
        self._sends.setdefault(key, {}).setdefault(send.rank, deque()).append(send)

    def _recv(self, recv: Part) -> None:
        key = recv.rank, recv.operation.tag
        source = recv.operation.peer
        waiting = self._sends.get(key, {})
        if source is None and waiting:
            source = self._scheduler.random.choice(list(waiting))
        if source in waiting:
            self._transfer(_take(self._sends, key, source), recv)
        else:
            self._recvs.setdefault(key, {}).setdefault(source, deque()).append(recv)

    def _transfer(self, send: Part, recv: Part) -> None:
        recv.source = send.rank
        self._settle(
            (send, recv),
            lambda: agreement.message_disagreement(
                send.rank, send.operation, recv.rank, recv.operation
            ),
            lambda: [(), [results.host_copy(send.inputs[0])]],
        )

    def _settle(
        self,
        parts: Sequence[Part],
        objection: Callable[[], str | None],
        compute: Callable[[], list[Tensors]],
    ) -> None:
        values: list[Tensors] = [()] * len(parts)
        with internals.raw_tensor_access():
            error = objection()
            if error:
                error = f"Ranks disagree: {error}."
            else:
                try:
                    values = compute()
                except RuntimeError as cause:
                    # The fault may be any rank's, and none may be left waiting.
                    error = f"{parts[0].operation.op} failed: {cause}"
        for part, own in zip(parts, values, strict=True):
            self._complete(part, own, error)

    def _complete(self, part: Part, values: Tensors = (), error: str | None = None) -> None:
        part.done = True
        part.values = values
        part.error = error
        part.inputs = ()
        errand = part.errand
        part.errand = None
        if errand is None:
            self._scheduler.wake(part.owner)
        else:
            self._scheduler.assign(part.owner, errand)


def contribution(operation: Operation, factor: float | torch.Tensor | None) -> Tensors:
    """Return what a call puts in: its inputs themselves, unless they must be read at once."""
    inputs, _ = tensors_of(operation)
    if factor is not None:
        with internals.raw_tensor_access():
            scale = factor.item() if isinstance(factor, torch.Tensor) else factor
            return [tensor.cpu() * scale for tensor in inputs]
    if inputs and inputs[0].is_cuda and operation.op != "recv":
        # Only the caller's current stream is ordered after the kernels that fill them.
        with internals.raw_tensor_access():
            return [tensor.cpu() for tensor in inputs]
    return inputs


def _take(queues: dict[_Address, _BySource], key: _Address, source: int | None) -> Part:
    by_source = queues[key]
    part = by_source[source].popleft()
    if not by_source[source]:
        del by_source[source]
        if not by_source:
            del queues[key]
    return part
