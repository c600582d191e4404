"""`--rank-all`, `--rank-start=spawn`, and the notice for what a module reads on import."""

import pytest

from rankwise.backends import GLOO
from rankwise.rank import environment
from rankwise.rank.messages import Layout, Placement
from suites.harness.sessions import run_pytest

CONFTEST = """\
import pytest
import torch.distributed as dist

@pytest.fixture(scope="session", autouse=True)
def world():
    if not dist.is_initialized():
        dist.init_process_group("gloo")
"""

SUITE = """\
import os, unittest
import pytest, torch
import torch.distributed as dist

EVERYTHING = dict(os.environ)

def count_ranks():
    total = torch.ones(1)
    dist.all_reduce(total)
    return total.item()

@pytest.mark.skipif("'WORLD_SIZE' not in os.environ", reason="not under torchrun")
@pytest.mark.parametrize("world_size", [2])
def test_plain(world_size):
    assert count_ranks() == world_size

def test_mismatch():
    dist.all_reduce(torch.ones(1 + dist.get_rank()))

class TestCase(unittest.TestCase):
    def test_method(self):
        self.assertEqual(count_ranks(), 2)

@pytest.mark.ranks(2)
def test_marked():
    assert "MASTER_PORT" not in os.environ
"""

READS_ON_IMPORT = """\
import os, socket
import pytest
import torch.distributed as dist

RANK = int(os.environ.get("RANK", 0))
HOST, HASH = socket.gethostname(), hash("bucket")

def test_own_values():
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, (RANK, HOST, HASH))
    assert [len(set(each)) for each in zip(*values)] == [2, 2, 2]
"""

MARKED = """\
import os
import pytest

IS_MAIN = os.getenv("LOCAL_RANK", "0") == "0"

def later():
    return os.environ["RANK"]

@pytest.mark.ranks(2, 3, backend=["gloo", "threads"])
def test_it():
    later()
"""


def test_an_unmarked_suite_runs_on_ranks_that_make_their_own_group(tmp_path):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_suite.py").write_text(SUITE)
    session = run_pytest(tmp_path, "--rank-all", "--ranks=2", "--rank-reuse")
    verdicts = {
        name: result.verdict[0] or result.outcome for name, result in session.results.items()
    }
    assert verdicts == {
        "test_plain[2-gloo-2ranks]": "passed",
        "test_mismatch[gloo-2ranks]": "mismatch",
        "TestCase::test_method[gloo-2ranks]": "passed",
        "test_marked[gloo-2ranks]": "passed",
    }, session.output
    assert "--rank-all" in session["test_mismatch[gloo-2ranks]"].properties["rank_reproduce"]
    assert "on import" not in session.output


def test_a_suite_that_takes_its_rank_on_import_gets_new_interpreters(tmp_path):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_suite.py").write_text(READS_ON_IMPORT)
    session = run_pytest(tmp_path, "--rank-all", "--rank-nodes=2")
    assert session.outcomes == {"test_own_values[gloo-2ranks]": "passed"}, session.output
    assert "started new interpreters, which is slower, as test_suite.py:5 " in session.output


def test_a_group_that_is_made_on_import_is_refused(tmp_path):
    (tmp_path / "conftest.py").write_text("import torch\ntorch.distributed.init_process_group()")
    session = run_pytest(tmp_path, "--rank-all")
    assert session.status != 0 and "Move that call into a fixture" in session.output, session.output


def test_the_summary_names_a_read_on_import_once(tmp_path):
    (tmp_path / "test_marked.py").write_text(MARKED)
    session = run_pytest(tmp_path)
    assert set(session.outcomes.values()) == {"passed"}, session.output
    assert session.output.count("read on import at test_marked.py:4 (LOCAL_RANK), as ") == 1
    assert 'start="spawn"' in session.output


def test_a_hash_seed_is_drawn_from_the_seed_and_the_rank(monkeypatch):
    def hash_seed(seed, rank):
        monkeypatch.setattr(environment.os, "environ", {"PYTHONHASHSEED": "1"})
        layout = Layout(2, GLOO, "cpu", spawned=True)
        environment.take_on(Placement(layout, rank, None, (), {}, seed=seed), rank)
        return environment.os.environ["PYTHONHASHSEED"]

    drawn = [hash_seed(seed, rank) for seed in (0, 1, 0) for rank in (0, 1)]
    assert len(set(drawn)) == 4 and drawn[:2] == drawn[4:]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--rank-nodes=2", "--ranks=1-4"], ["a[gloo-2", "a[gloo-4", "b[gloo-2", "b[gloo-4"]),
        (["-orank_nodes=3", "--ranks=2-3"], ["a[gloo-3", "b[gloo-3"]),
        (["--rank-backend=threads"], ["a[threads-2"]),
        (["--rank-backend=threads", "-orank_start=spawn"], ["a[threads-2"]),
    ],
)
def test_ranks_that_cannot_exist_are_deselected(pytester, arguments, expected):
    pytester.makepyfile(
        """
        import pytest
        @pytest.mark.ranks
        def test_a(): ...
        @pytest.mark.ranks(start="spawn")
        def test_b(): ...
        """
    )
    lines = pytester.runpytest("--collect-only", "-q", *arguments).outlines
    ids = [line.partition("::test_")[2] for line in lines if "::" in line]
    assert ids == [f"{each}ranks]" for each in expected]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--rank-start=spawn", "--rank-backend=threads"], "thread ranks share one"),
        (["--rank-all", "--rank-adopt"], "Use one of them"),
        (["--rank-all", "--ranks=x"], "'x' is not a rank count"),
    ],
)
def test_options_that_cannot_work_are_refused(pytester, arguments, message):
    result = pytester.runpytest(*arguments)
    assert result.ret == pytest.ExitCode.USAGE_ERROR and message in result.stderr.str()
