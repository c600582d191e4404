"""Adding the simulated device to a process, in an interpreter of its own."""

import subprocess
import sys

PROGRAM = """
import os
import torch
from rankwise.devices import sim

accelerator = torch.accelerator.current_accelerator()
sim.prepare()
assert torch.accelerator.current_accelerator() == accelerator and not hasattr(torch, "sim")

if os.fork() == 0:
    torch.utils.rename_privateuse1_backend("other")
    try:
        sim.register()
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()

torch.ones(1, requires_grad=True).sum().backward()
x = torch.ones(2, device=sim.register(), requires_grad=True)
with torch.autograd.set_multithreading_enabled(False):
    (x * 3).sum().backward()
print(x.grad)
"""


def test_only_register_adds_the_device_and_it_may_follow_a_backward():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    refusal, gradient = result.stdout.splitlines()
    assert "'other' has taken it" in refusal
    assert gradient == "tensor([3., 3.], device='sim:0')"
    assert "Overriding" not in result.stderr
