"""`sim`: a second device for a machine with no GPU, whose tensors live in host memory.

Importing this package changes nothing in torch. `register()` does, for the life of the process.
"""

from rankwise.devices.account import Account
from rankwise.devices.sim.registration import prepare, register

__all__ = ["Account", "prepare", "register"]
