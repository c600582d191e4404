"""An ordinary test measures what is left, before and after a sweep of kills."""

import os
import tempfile
from pathlib import Path

import pytest

import rankwise

KILLS = int(os.environ["KILLS"])


def descendants(pid):
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [each for child in children for each in (child, *descendants(child))]


def sweep(kills, folder, attempt):
    if attempt == 0:
        with rankwise.inject("kill"):
            for _ in range(kills):
                (folder / "step").mkdir(exist_ok=True)


@pytest.fixture
def measure(record_property, tmp_path_factory):
    processes = [os.getpid(), *descendants(os.getpid())]
    record_property("descriptors", [len(os.listdir(f"/proc/{pid}/fd")) for pid in processes])
    record_property("temporary", len(os.listdir(tempfile.gettempdir())))
    record_property("folders", len(os.listdir(tmp_path_factory.getbasetemp())))


@pytest.mark.ranks(1)
def test_one_kill(shared_tmp_path, rank_attempt):
    sweep(1, shared_tmp_path, rank_attempt)


def test_before(measure):
    assert descendants(os.getpid())


@pytest.mark.ranks(1)
def test_many_kills(shared_tmp_path, rank_attempt):
    sweep(KILLS, shared_tmp_path, rank_attempt)


def test_after(measure):
    assert descendants(os.getpid())
