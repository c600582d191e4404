"""EXPECTTEST_ACCEPT=1 with several ranks, sizes and workers."""

import ast

import pytest

from rankwise.launch.snapshots import Book
from rankwise.rank.snapshots import Snapshot
from suites.harness.sessions import run_pytest

BEFORE = '''\
import pytest, rankwise
from expecttest import assert_expected_inline

def test_ordinary():
    assert_expected_inline("a\\nb", """""")

@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("again", range(2))
def test_many(again):
    assert_expected_inline("c\\nd\\ne", """""")
    assert_expected_inline("right", """right""")
    assert_expected_inline(
        "f",
        """\\
long
and wrong""",
    )

@pytest.mark.ranks(2)
def test_ranks_disagree(rank):
    assert_expected_inline(f"rank {rank}", """rank 0""")

@pytest.mark.ranks(1, 2)
def test_sizes_disagree(world_size):
    assert_expected_inline(f"size {world_size}", """""")

class TestCase(rankwise.RankTestCase):
    ranks = (1, 2)
    def test_method(self):
        self.assertExpectedInline("g\\nh", """""")
'''
AFTER = (
    BEFORE.replace('"a\\nb", """"""', '"a\\nb", """\\\na\nb"""')
    .replace('"c\\nd\\ne", """"""', '"c\\nd\\ne", """\\\nc\nd\ne"""')
    .replace('"""\\\nlong\nand wrong"""', '"""f"""')
    .replace('"g\\nh", """"""', '"g\\nh", """\\\ng\nh"""')
)


def test_each_snapshot_is_rewritten_once_unless_there_is_disagreement(tmp_path):
    (file := tmp_path / "test_snapshots.py").write_text(BEFORE)
    session = run_pytest(tmp_path, "-n2", "--rank-backend=gloo,threads", EXPECTTEST_ACCEPT="1")
    assert file.read_text() == AFTER, session.output
    failed = {
        name.partition("[")[0] for name, r in session.results.items() if r.outcome != "passed"
    }
    assert failed == {"test_ranks_disagree", "test_sizes_disagree"}
    for backend in ("gloo", "threads"):
        text = session[f"test_ranks_disagree[{backend}-2ranks]"].text
        assert "  rank 0:\n    rank 0\n  rank 1:\n    rank 1" in text
    assert "'size 1'" in session.output and "'size 2'" in session.output


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "text", ['ends in "', '"""', 'a """" b', "back\\slash\\", "\x00\r\t", "é→\n", "\n\n", "\\\n"]
)
def test_any_text_becomes_a_literal_that_reads_back(tmp_path, text, newline):
    (file := tmp_path / "t.py").write_text('x = 1\nf("é", "")  # kept\n', newline=newline)
    book = Book()
    book.add(Snapshot(str(file), 2, "", text), "a test")
    assert book.write() == (1, [])
    assert ast.parse(file.read_bytes()).body[1].value.args[1].value == text
    assert file.read_bytes().endswith(f")  # kept{newline}".encode())


def test_an_expected_text_that_is_not_inline_is_left_alone(tmp_path):
    (file := tmp_path / "t.py").write_text(source := "f(actual, EXPECTED)\n")
    book = Book()
    book.add(Snapshot(str(file), 1, "old", "new"), "a test")
    count, (complaint,) = book.write()
    assert (count, file.read_text()) == (0, source)
    assert "Write it inline" in complaint
