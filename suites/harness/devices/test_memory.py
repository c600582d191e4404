"""Counting a rank's bytes."""

import gc

import pytest
import torch

import rankwise
from rankwise.devices import account, memory, sim
from rankwise.devices.memory import DeviceMemory

on_sim = pytest.mark.ranks(1, device="sim", only=True)


@on_sim
def test_sim_counts_bytes_exactly_and_without_the_garbage_collector(rank_device):
    gc.disable()
    try:
        x = torch.zeros(100, device=rank_device)
        view = x[50:].view(5, 10)
        assert rankwise.device_memory() == DeviceMemory(400, 400)
        x.add_(x.double())
        del x
        assert rankwise.device_memory(reset_peak=True) == DeviceMemory(400, 1200)
        assert rankwise.device_memory() == DeviceMemory(400, 400)

        view.untyped_storage().resize_(0)
        assert rankwise.device_memory().current == 0
        with pytest.raises(RuntimeError, match="storage was freed"):
            view + 1
        view.untyped_storage().resize_(400)
        assert view.fill_(2).sum().item() == 100
        view.resize_(150)
        assert rankwise.device_memory().current == 800
        del view

        layer = torch.nn.Linear(10, 10, device=rank_device)
        layer(torch.ones(10, device=rank_device)).relu().sum().backward()
        assert rankwise.device_memory().current == 2 * 440
        layer.cpu()
        assert rankwise.device_memory().current == 0
    finally:
        gc.enable()


@on_sim
def test_a_free_is_credited_to_the_account_that_was_charged(rank_device):
    own, first, second = account._find_account, sim.Account(), sim.Account()
    account.charge_to(lambda: first)
    x = torch.zeros(10, device=rank_device)
    account.charge_to(lambda: second)
    y = x.double()
    del x
    account.charge_to(own)
    assert (first.current, first.peak, second.current) == (0, 40, y.nbytes)


@pytest.mark.ranks(3, device="sim")
def test_each_rank_counts_its_own_bytes(rank, rank_device):
    held = torch.zeros(rank + 1, device=rank_device)
    torch.distributed.barrier()
    assert rankwise.device_memory().current == held.nbytes


def test_the_cpu_has_no_count():
    with pytest.raises(RuntimeError, match=r"runs on cpu.*--rank-device=sim"):
        memory.read(torch.device("cpu"), sim.Account(), reset_peak=False)


@pytest.fixture
def allocate_on_cuda(monkeypatch):
    """Stands in for the counters of CUDA's allocator, which cover the whole process."""
    process = sim.Account()
    monkeypatch.setattr(account, "_outside_ranks", sim.Account())
    monkeypatch.setattr(account, "_find_account", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda gpu: process.current)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda gpu: process.peak)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda gpu: process.reset_peak())
    return process.charge


def test_thread_ranks_on_cuda_are_charged_for_their_own_turns(allocate_on_cuda):
    cuda, first, second = torch.device("cuda", 0), sim.Account(), sim.Account()
    account.charge_to(lambda: first)
    allocate_on_cuda(500)
    allocate_on_cuda(-400)
    account.charge_to(lambda: second)
    allocate_on_cuda(30)
    assert memory.read(cuda, second, reset_peak=False) == DeviceMemory(30, 30)
    account.charge_to(lambda: first)
    allocate_on_cuda(50)
    allocate_on_cuda(-10)
    assert memory.read(cuda, first, reset_peak=True) == DeviceMemory(140, 500)
    assert memory.read(cuda, first, reset_peak=False) == DeviceMemory(140, 140)
