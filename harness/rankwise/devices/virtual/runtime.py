"""The functions under `torch.cuda`, which torch's own Python then runs on unchanged."""

import enum
import threading
import uuid
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch

from rankwise.devices.virtual import internals
from rankwise.devices.virtual.library import native
from rankwise.patching import patch

MEMORY = 80 << 30
_WARN, _RAISE = 1, 2  # set_sync_debug_mode


@dataclass(frozen=True)
class Properties:
    """Those of an A100, so that libraries take the paths that need nothing newer."""

    uuid: uuid.UUID
    pci_bus_id: int
    name: str = "rankwise virtual GPU"
    major: int = 8
    minor: int = 0
    total_memory: int = MEMORY
    multi_processor_count: int = 108
    max_threads_per_multi_processor: int = 2048
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 65536
    warp_size: int = 32
    L2_cache_size: int = 40 << 20
    shared_memory_per_block: int = 48 << 10
    shared_memory_per_block_optin: int = 163 << 10
    shared_memory_per_multiprocessor: int = 164 << 10
    clock_rate: int = 1_410_000
    memory_clock_rate: int = 1_593_000
    memory_bus_width: int = 5120
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    pci_device_id: int = 0
    pci_domain_id: int = 0
    gcnArchName: str = "rankwise virtual GPU"


@dataclass
class _Settings(threading.local):
    """Each thread has its own, so that thread ranks do."""

    sync_debug_mode: int = 0
    has_selected_a_device: bool = False
    open_ranges: int = 0
    fractions: dict[int, float] = field(default_factory=dict)


settings = _Settings()


def object_to_synchronizing() -> None:
    message = "called a synchronizing CUDA operation"
    if settings.sync_debug_mode == _RAISE:
        raise RuntimeError(message)
    if settings.sync_debug_mode == _WARN:
        warnings.warn(message, stacklevel=2)


class Cudart:
    """What `torch.cuda.cudart()` returns."""

    cudaError = enum.IntEnum("cudaError", {"success": 0})

    def cudaMemGetInfo(self, index: int) -> tuple[int, int]:
        return MEMORY - torch.cuda.memory_reserved(index), MEMORY

    def cudaHostRegister(self, address: int, nbytes: int, flags: int) -> int:
        native.pin_range(address, nbytes)
        return 0

    def cudaHostUnregister(self, address: int) -> int:
        native.pin_range(address, 0)
        return 0

    def cudaProfilerStart(self) -> int:
        return 0

    cudaProfilerStop = cudaProfilerStart


class Nvtx:
    """Marks for a profiler that is not there."""

    def rangePushA(self, message: str) -> int:
        settings.open_ranges += 1
        return settings.open_ranges - 1

    def rangePop(self) -> int:
        settings.open_ranges -= 1
        return settings.open_ranges

    def rangeStartA(self, message: str) -> int:
        return 0

    def markA(self, message: object) -> None:
        pass

    rangeEnd = markA


class Runtime:
    """CUDA's runtime, in terms of `torch.accelerator`, which reaches our C++."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.cudart = Cudart()
        self.nvtx = Nvtx()
        for index in range(count):
            native.limit_memory(index, MEMORY)

    def set_device(self, index: int) -> None:
        internals.set_device_index(index)
        settings.has_selected_a_device = True

    def exchange_device(self, index: int) -> int:
        if index < 0:
            return -1
        before = torch.accelerator.current_device_index()
        internals.set_device_index(index)
        return before

    def current_stream(self, index: int) -> tuple[int, int, int]:
        stream = torch.accelerator.current_stream(index)
        return stream.stream_id, stream.device_index, stream.device_type

    def default_stream(self, index: int) -> tuple[int, int, int]:
        return 0, *self.current_stream(index)[1:]

    def set_stream(self, stream_id: int, device_index: int, device_type: int) -> None:
        torch.accelerator.set_stream(torch.Stream(stream_id, device_index, device_type))

    def properties(self, index: int) -> Properties:
        return Properties(uuid.UUID(int=index + 1), pci_bus_id=index + 1)

    def memory_fraction(self, index: int) -> float:
        return settings.fractions.get(index, 1.0)

    def set_memory_fraction(self, fraction: float, index: int) -> None:
        index = self.current_stream(index)[1]  # This refuses a device that is not there.
        settings.fractions[index] = fraction
        native.limit_memory(index, int(MEMORY * fraction))

    def sync_debug_mode(self) -> int:
        return settings.sync_debug_mode

    def set_sync_debug_mode(self, mode: int) -> None:
        settings.sync_debug_mode = mode
        native.tell_of_syncs(mode != 0)


def profile_the_cpu_alone() -> None:
    """A profile that asks for CUDA's activity still gets the operators, as the host saw them."""
    profile = torch.autograd.profiler.profile
    initialize: Any = profile.__init__

    def initialize_for_cpu(self: object, *args: Any, **options: Any) -> None:
        if options.pop("use_cuda", False) or options.get("use_device") == "cuda":
            options.update(use_device=None, use_cpu=True)
        initialize(self, *args, **options)

    patch(profile, "__init__", initialize_for_cpu, reason="it would time kernels through CUDA")


def add_generators(count: int) -> None:
    generators = tuple(torch.Generator(f"cuda:{index}") for index in range(count))
    for generator in generators:
        generator.manual_seed(torch.initial_seed())
        native.add_default_generator(internals.address_of(generator))
    internals.set_default_generators(generators)
