"""A plugin that gives a session two virtual GPUs."""

from pathlib import Path

from rankwise.devices import virtual

virtual.install(2, is_users=lambda file: Path(file).name.startswith("test_"))
