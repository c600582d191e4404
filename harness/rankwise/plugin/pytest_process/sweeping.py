"""What a pytest session shows of a sweep of injected faults, and tidies up after it."""

import shutil
import sys
from pathlib import Path

import pytest

from rankwise.launch.progress_line import show_progress
from rankwise.launch.sweep import Sweep
from rankwise.plugin import options
from rankwise.plugin.pytest_process import summary
from rankwise.plugin.pytest_process.terminal import lent_terminal
from rankwise.plugin.tasks import own_folder, shared_folder


def looks_injected(item: pytest.Function) -> bool:
    """A block in a helper is known only once it has run."""
    names = getattr(getattr(item.function, "__code__", None), "co_names", ())
    return "rank_attempt" in item.fixturenames or {"rankwise", "inject"} <= set(names)


def show(config: pytest.Config, progress: str) -> None:
    # A worker has no terminal, and output that is not captured would be written over the words.
    if not hasattr(config, "workerinput") and config.getoption("capture", "no") in ("fd", "sys"):
        with lent_terminal(config):
            show_progress(sys.stdout, progress)


def remove_folders(folder: Path, size: int) -> None:
    """Those of a point that was survived, as a thousand checkpoints could fill a disk."""
    for each in (shared_folder(folder), *(own_folder(folder, rank) for rank in range(size))):
        shutil.rmtree(each, ignore_errors=True)


def add_tally(report: pytest.TestReport, config: pytest.Config, sweep: Sweep) -> None:
    if sweep.tally:
        summary.add_notice(report, f"{report.nodeid} {sweep.tally}.")
    elif config.stash[options.KEY].fault and not sweep.has_blocks:
        summary.add_notice(report, "--rank-fault did nothing in tests with no inject() block.")
