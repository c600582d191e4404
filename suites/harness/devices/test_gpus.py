"""Listing GPUs. The probe really runs, in its own process, against a stand-in for the driver."""

from types import SimpleNamespace

import pytest
import torch

from rankwise.backends import GLOO
from rankwise.devices import cuda_probe, gpus, leases
from rankwise.devices.gpus import Gpu, visible_gpus
from rankwise.launch import forking
from rankwise.launch.launcher import lease_gpus
from rankwise.rank.messages import Layout

DRIVER = """
import ctypes, os, runpy

class Driver:
    def __init__(self, name):
        if os.environ["DRIVER_STATUS"] == "missing":
            raise OSError(name)
        self.visible = [int(n) for n in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if n]
    def cuInit(self, flags):
        return int(os.environ["DRIVER_STATUS"]) if self.visible else 100
    def cuDeviceGetCount(self, count):
        count[0] = len(self.visible)
    def cuDeviceGet(self, device, ordinal):
        device[0] = self.visible[ordinal]
    def cuDeviceGetUuid_v2(self, raw, device):
        raw.raw = bytes(15) + bytes([device.value])

ctypes.CDLL = Driver
runpy.run_path({probe!r}, run_name="__main__")
"""


@pytest.fixture(autouse=True)
def cuda_machine(monkeypatch, tmp_path):
    probe = tmp_path / "probe.py"
    probe.write_text(DRIVER.format(probe=cuda_probe.__file__))
    monkeypatch.setattr(gpus, "_PROBE", probe)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setenv("DRIVER_STATUS", "0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,1")
    gpus._ask_driver.cache_clear()
    yield
    gpus._ask_driver.cache_clear()


def test_a_gpu_keeps_its_name_whatever_its_ordinal(monkeypatch):
    one, two = (f"00000000-0000-0000-0000-00000000000{n}" for n in (1, 2))
    assert visible_gpus() == [Gpu(0, two), Gpu(1, one)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert visible_gpus() == [Gpu(0, one)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("variable", "value"),
    [("CUDA_VISIBLE_DEVICES", ""), ("DRIVER_STATUS", "missing"), ("DRIVER_STATUS", "34")],
    ids=["all hidden", "no driver", "stub driver"],
)
def test_having_no_gpus_is_no_fault(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    assert visible_gpus() == []


def test_torch_without_cuda_can_use_none(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    assert visible_gpus() == []


def test_a_broken_driver_is_named(monkeypatch):
    monkeypatch.setenv("DRIVER_STATUS", "803")
    with pytest.warns(RuntimeWarning, match="cuInit returned CUDA error 803"):
        assert visible_gpus() == []


@pytest.mark.parametrize("status", ["missing", "0"])
def test_having_asked_cuda_stops_forking_only_where_there_is_a_gpu(monkeypatch, status):
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    monkeypatch.setenv("DRIVER_STATUS", status)
    assert ("CUDA was initialised" in forking.why_not_forked()) == (status == "0")


def test_ranks_are_confined_to_their_lease_by_the_names_that_the_user_gave(monkeypatch):
    assert gpus.confining_to(visible_gpus()[1:]) == {"CUDA_VISIBLE_DEVICES": "1"}
    assert gpus.confining_to(visible_gpus()[:1]) == {"CUDA_VISIBLE_DEVICES": "2"}
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert gpus.confining_to([Gpu(3, "x"), Gpu(5, "y")]) == {"CUDA_VISIBLE_DEVICES": "3,5"}


def test_a_test_that_makes_its_own_group_leases_every_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(leases, "DEFAULT_DIRECTORY", tmp_path / "leases")
    own_group = Layout(1, GLOO, "cpu", init=False)
    assert lease_gpus(own_group._replace(init=True)) is None
    assert lease_gpus(own_group._replace(virtual_gpus=2)) is None
    with lease_gpus(own_group) as held:
        assert held.gpus == visible_gpus()


@pytest.mark.parametrize(("status", "started"), [(0, True), (3, False)])
def test_a_driver_that_answers_has_been_started(monkeypatch, status, started):
    driver = SimpleNamespace(cuDeviceGetCount=lambda count: status)
    monkeypatch.setattr(gpus.ctypes, "CDLL", lambda name, mode: driver)
    assert gpus.driver_has_started() is started
