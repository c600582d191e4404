"""Virtual GPUs: working `cuda` devices on a machine with none, and the races between their streams.

Importing this package changes nothing in torch. `install()` does, for the life of the process.
"""

from rankwise.devices.virtual.build import BuildError
from rankwise.devices.virtual.installation import MAX_DEVICES, give_way_to_sim, install, installed
from rankwise.devices.virtual.jobs import (
    Backlog,
    Job,
    enqueue,
    finish_ahead,
    jobs_ahead,
    track,
    use_backlog,
    waits_early,
)
from rankwise.devices.virtual.races import report_races, unchecked
from rankwise.devices.virtual.state import RankContexts, reset
from rankwise.devices.virtual.storage import host_view
from rankwise.devices.virtual.streams import private_stream

__all__ = [
    "MAX_DEVICES",
    "Backlog",
    "BuildError",
    "Job",
    "RankContexts",
    "enqueue",
    "finish_ahead",
    "give_way_to_sim",
    "host_view",
    "install",
    "installed",
    "jobs_ahead",
    "private_stream",
    "report_races",
    "reset",
    "track",
    "unchecked",
    "use_backlog",
    "waits_early",
]
