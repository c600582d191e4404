"""rankwise beside other pytest plugins. They are those of `configs/ecosystem.txt`."""

import re

import pytest

from suites.harness.sessions import paste, run_pytest

DRAWS = """
import random, numpy, pytest, torch, torch.distributed as dist

@pytest.fixture
def equal_models():
    torch.manual_seed(0)

@pytest.mark.ranks(2, backend=["gloo", "threads"])
def test_draws(equal_models):
    mine = random.random(), numpy.random.rand(), torch.rand(1).item()
    dist.all_gather_object(drawn := [0, 0], mine)
    assert [a == b for a, b in zip(*drawn)] == [False, False, True]
    raise ValueError(f"drew {drawn}")
"""
SNAPSHOTS = """
import pytest

def test_plain(snapshot):
    assert snapshot == {plain!r}

{marker}
def test_named(snapshot):
    assert snapshot == "named"

{marker}
def test_asked_for(request):
    assert request.getfixturevalue("snapshot") == "asked for"
"""


def drawn_in(result):
    return re.search(r"drew \[\(.*", result.text)[0]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_the_command_replays_the_draws_of_pytest_randomly_whatever_the_split(tmp_path, start):
    (tmp_path / "test_it.py").write_text(DRAWS)
    options = ["--rank-backend=gloo", f"--rank-start={start}"]
    session = run_pytest(tmp_path, *options, "--splits", "2", "--group=1")
    ((name, result),) = session.results.items()
    again = paste(tmp_path, result.properties["rank_reproduce"])
    assert drawn_in(again[name]) == drawn_in(result)


def test_pytest_randomly_gives_each_rank_and_each_session_its_own_numbers(tmp_path):
    (tmp_path / "test_it.py").write_text(DRAWS)
    sessions = [run_pytest(tmp_path, f"--randomly-seed={seed}") for seed in (1, 2)]
    assert len({drawn_in(result) for each in sessions for result in each.results.values()}) == 4


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_syrupy_is_refused_in_ranks_and_deletes_nothing(tmp_path, workers):
    file = tmp_path / "test_it.py"
    file.write_text(SNAPSHOTS.format(plain="old", marker=""))
    assert run_pytest(tmp_path, "--snapshot-update").status == 0
    stored = tmp_path / "__snapshots__/test_it.ambr"
    before = stored.read_text()
    marker = '@pytest.mark.ranks(2, backend=["gloo", "threads"])'
    file.write_text(SNAPSHOTS.format(plain="newer", marker=marker))
    session = run_pytest(tmp_path, "--snapshot-update", workers)
    assert session.status == 1
    refused = [name for name, result in session.results.items() if "rankwise.run" in result.text]
    assert len(refused) == 4, session.output
    assert stored.read_text() == before.replace("'old'", "'newer'")
