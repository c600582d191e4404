"""The fixtures of a ranked test. This module is a pytest plugin."""

from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    import torch

    from rankwise.rank.context import Rank

SHARED_FOLDER = pytest.StashKey[Path | str]()  # or why there is none


def _this_rank(request: pytest.FixtureRequest) -> "Rank":
    from rankwise.rank import context

    if context.running is None or SHARED_FOLDER not in request.config.stash:
        pytest.fail(
            f"the {request.fixturename!r} fixture exists only inside ranks. Mark the test with "
            "@pytest.mark.ranks(2), and do not ask for it from a @rankwise.once fixture.",
            pytrace=False,
        )
    return context.running


@pytest.fixture(scope="session")
def rank(request: pytest.FixtureRequest) -> int:
    """This rank's number, from 0."""
    return _this_rank(request).number


@pytest.fixture(scope="session")
def world_size(request: pytest.FixtureRequest) -> int:
    """How many ranks run this test."""
    return _this_rank(request).layout.size


@pytest.fixture(scope="session")
def rank_device(request: pytest.FixtureRequest) -> "torch.device":
    """The device that this rank computes on."""
    return _this_rank(request).device


@pytest.fixture
def shared_tmp_path(request: pytest.FixtureRequest) -> Path:
    """One temporary folder for all ranks of this test. `tmp_path` is each rank's own."""
    _this_rank(request)
    folder = request.config.stash[SHARED_FOLDER]
    if isinstance(folder, str):
        pytest.fail(folder, pytrace=False)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder
