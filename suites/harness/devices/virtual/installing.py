"""A plugin that gives a session two virtual GPUs."""

from rankwise.devices import virtual
from rankwise.rank.frames import Origin, origin

virtual.install(2, is_users=lambda file: origin(file) is Origin.USER)
