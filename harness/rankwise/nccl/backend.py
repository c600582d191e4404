"""`ProcessGroupNCCL`, as torch's Python and a test see it."""

import os
import weakref
from dataclasses import dataclass, field
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from rankwise.backends import LONGEST_SHORT_TIMEOUT
from rankwise.devices import virtual
from rankwise.devices.virtual.internals import unobserved
from rankwise.dispatch import calls
from rankwise.nccl import checks, internals, overlaps
from rankwise.nccl.communicator import Communicator
from rankwise.nccl.routes import also_into, route_of
from rankwise.nccl.streams import Host, Launch, Queue, Results, tickets_ahead
from rankwise.support import Unsupported
from rankwise.verdict.operation import Operation, is_dropped_by_nccl

__tracebackhide__ = True

# The methods that make a call. They take the same arguments as a process group's.
_CALLS = ("all", "barrier", "broadcast", "gather", "recv", "reduce", "scatter", "send")


class NCCLConfig(SimpleNamespace):
    """Settings that tune NCCL. None changes a result, so they are only kept."""


@dataclass
class Options:
    """Those of torch's NCCL."""

    is_high_priority_stream: bool = False
    config: NCCLConfig = field(default_factory=NCCLConfig)
    global_ranks_in_group: list[int] = field(default_factory=list)
    group_name: str = ""
    backend: str = "nccl"
    _timeout: timedelta = internals.DEFAULT_TIMEOUT


@dataclass
class _Batch:
    """The calls since the start of coalescing."""

    operations: list[Operation] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    queue: Queue | None = None


class ProcessGroupNCCL:
    """One rank's backend of one group. Unless it is bound to a device, it connects on first use."""

    Options = Options
    NCCLConfig = NCCLConfig
    supports_coalescing = True
    supports_splitting = True
    supports_shrinking = False
    supports_time_estimate = False
    host: ClassVar[Host]

    def __init__(
        self, store: dist.Store, rank: int, size: int, options: Any = None, **timeout: timedelta
    ) -> None:
        if not isinstance(options, Options):
            options = Options(_timeout=options or timeout.get("timeout", Options._timeout))
        self.options = options
        self.bound_device_id: torch.device | None = None
        self.store = store
        self.holder: weakref.ref[dist.ProcessGroup] | None = None
        self._rank, self._size = rank, size
        self._timeout: timedelta = options._timeout  # several groups may share the options
        self._always_blocks = os.environ.get("TORCH_NCCL_BLOCKING_WAIT") == "1"
        self._queues: dict[tuple[torch.device, int | None], Queue] = {}  # by device and peer
        self._batch: _Batch | None = None
        self._collectives = 0
        self._own_group: dist.ProcessGroup | None = None

    def check(self, call: calls.Call) -> None:
        if call.operation.op == "unknown":
            raise Unsupported(
                f"rankwise cannot simulate {call.name} of torch {torch.__version__} on virtual "
                "GPUs. Use a newer rankwise."
            )
        checks.check(call.operation, self._rank, self._size, self.bound_device_id)
        if self._batch is None:
            checks.check_messages_to_self([call.operation], self._rank)
        call.behind = tickets_ahead(self._device_of(call))

    def carry(self, call: calls.Call) -> dist.Work | None:
        operation = call.operation
        inputs, outputs = checks.tensors_of(operation)
        is_message = operation.op in ("send", "recv")
        route = None
        if not is_dropped_by_nccl(operation):
            route = route_of(operation, self._rank, self._size, _factor_of(call))
            overlaps.check([route], self._rank)
        launch = Launch(operation.op, route, call.ticket, outputs or inputs)
        device = self._device_of(call)
        is_stacked = operation.op == "all_gather" and checks.are_even(outputs)
        if route and is_stacked and call.argument("async_op", True):
            # Torch gathers into one tensor, and that is the value of the work's future.
            with unobserved():
                stacked = outputs[0].new_empty((self._size, *outputs[0].shape))
            launch = launch._replace(route=also_into(route, stacked), results=[stacked])
        by_itself = is_message and self._batch is None and self.bound_device_id is None
        queue = self._queue(device, operation.peer if by_itself else None)
        self._collectives += not is_message
        if self._batch is not None:
            self._batch.operations.append(operation)
            self._batch.launches.append(launch)
            self._batch.queue = queue
            return None
        asynchronous = call.argument("async_op", True)
        results = queue.launch([launch], asynchronous)
        results.blocks_host = operation.op == "barrier"
        return self._work_of(results, asynchronous)

    def _work_of(self, results: Results, asynchronous: bool) -> dist.Work | None:
        results.blocks_host |= self._always_blocks
        if asynchronous:
            return results.as_work()
        results.wait()
        return None

    def _queue(self, device: torch.device, peer: int | None) -> Queue:
        queue = self._queues.get((device, peer))
        if queue is not None:
            return queue
        members = range(self._size) if peer is None else sorted((self._rank, peer))
        store = dist.PrefixStore(f"virtual/{'all' if peer is None else members}", self.store)
        communicator = Communicator(
            self.host.network, store, self._rank, members, device, self._limit()
        )
        queue = self._queues[device, peer] = Queue(self.host, communicator, device, self._limit)
        return queue

    def _limit(self) -> float | None:
        return self._timeout.total_seconds() if self._timeout <= LONGEST_SHORT_TIMEOUT else None

    def _device_of(self, call: calls.Call) -> torch.device:
        inputs, outputs = checks.tensors_of(call.operation)
        tensors = inputs or outputs
        return tensors[0].device if tensors else self._device_for_barrier(call)

    def _device_for_barrier(self, call: calls.Call) -> torch.device:
        """NCCL never takes the current device. With nothing to go by, it guesses from the rank."""
        named = call.argument("device_ids", ())
        if named:
            return torch.device("cuda", named[0])
        used = sorted((device for device, _ in self._queues), key=lambda device: device.index)
        if used:
            return used[0]
        members = self.options.global_ranks_in_group
        rank = members[self._rank] if members else self._rank
        return torch.device("cuda", rank % virtual.installed())

    # From here on, torch's own interface.

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def name(self) -> str:
        return "nccl"

    _get_backend_name = name

    def eager_connect_single_device(self, device: torch.device) -> None:
        self.bound_device_id = device
        self._queue(device, None)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """The members do not wait for the other ranks here. The observer holds them to that."""

    def _start_coalescing(self, device: torch.device | None = None) -> None:
        self._batch = _Batch()

    def _end_coalescing(self, device: torch.device | None = None) -> dist.Work | None:
        batch, self._batch = self._batch, None
        if batch is None or batch.queue is None:
            return None
        checks.check_messages_to_self(batch.operations, self._rank)
        overlaps.check([each.route for each in batch.launches if each.route], self._rank)
        return self._work_of(batch.queue.launch(batch.launches, True), True)

    def shutdown(self) -> None:
        try:
            for queue in self._queues.values():
                queue.finish()
        finally:
            self.abort()

    def abort(self) -> None:
        for queue in self._queues.values():
            queue.abort("Its group was destroyed.")

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = self.options._timeout = timeout

    _set_default_timeout = set_timeout

    def _is_initialized(self) -> bool:
        return bool(self._queues)

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives

    def supports_tensor_alloc(self, device: object) -> bool:
        return False

    def _do_nothing(self, *args: object) -> None:
        pass

    _set_sequence_number_for_group = _group_start = _group_end = _do_nothing
    _add_ephemeral_timeout = _do_nothing

    def __getattr__(self, name: str) -> Any:
        """A test may call a backend directly. That goes by way of its group, as all calls do."""
        if not name.lstrip("_").startswith(_CALLS) or not hasattr(dist.ProcessGroup, name):
            raise AttributeError(f"the NCCL of virtual GPUs has no {name!r}")
        group = self.holder and self.holder()
        if group is None:
            self._own_group = internals.new_group(
                self.store, self._rank, self._size, {"cuda": self}
            )
        return getattr(group or self._own_group, name)


def _factor_of(call: calls.Call) -> float:
    if call.operation.reduce_op != "PREMUL_SUM":
        return 1.0
    factor = internals.take_factor(call.argument("reduce_op", None))
    if factor is None:
        raise RuntimeError(
            "Virtual GPUs cannot see the factor of this PREMUL_SUM. Pass it to a function of "
            "torch.distributed, and not to a method of the group."
        )
    return float(factor)
