"""The fixtures of a ranked test. This module is a pytest plugin."""

from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    import torch

    from rankwise.rank.context import Rank

SHARED_FOLDER = pytest.StashKey[Path | str]()  # or why there is none


def _this_rank(fixture: str) -> "Rank":
    """Takes a name, as `request` costs each rank more than the rest of a fixture does."""
    from rankwise.rank import context

    if context.running is None:
        pytest.fail(
            f"the {fixture!r} fixture exists only inside ranks. Mark the test with "
            "@pytest.mark.ranks(2), and do not ask for it from a @rankwise.once fixture.",
            pytrace=False,
        )
    return context.running


@pytest.fixture(scope="session")
def rank() -> int:
    """This rank's number, from 0."""
    return _this_rank("rank").number


@pytest.fixture(scope="session")
def world_size() -> int:
    """How many ranks run this test."""
    return _this_rank("world_size").layout.size


@pytest.fixture(scope="session")
def rank_device() -> "torch.device":
    """The device that this rank computes on."""
    return _this_rank("rank_device").device


@pytest.fixture(scope="session")
def rank_attempt() -> int:
    """0, or 1 once the ranks have started again after a fault from `rankwise.inject`."""
    return _this_rank("rank_attempt").injector.restarts


@pytest.fixture
def shared_tmp_path(request: pytest.FixtureRequest) -> Path:
    """One temporary folder for all ranks of this test. `tmp_path` is each rank's own."""
    _this_rank("shared_tmp_path")
    folder = request.config.stash[SHARED_FOLDER]
    if isinstance(folder, str):
        pytest.fail(folder, pytrace=False)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder
