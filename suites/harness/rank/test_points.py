"""What is a point of `rankwise.inject`, what it refuses, and how a rank reads its own failure."""

import importlib
import logging
import os
import shutil
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import rankwise
from rankwise.rank import context
from rankwise.rank.injector import Injector, cause_of
from rankwise.verdict.injected import Cause, Injection, Target

in_a_rank = pytest.mark.ranks(1, backend="gloo", only=True)


@contextmanager
def detached(target=None):
    """Give the rank an injector that the supervisor does not hear, so that no sweep follows."""
    rank, sent = context.running, []
    own, rank.injector = rank.injector, Injector(0, Injection(target), sent.append)
    try:
        yield rank.injector
    finally:
        rank.injector = own


def points_of(action):
    """Each point's moment, and after an open, the size of the file."""
    points = []

    def reach(moment, path=None):
        points.append(f"{moment} {os.path.getsize(path)}" if moment.startswith("after") else moment)

    with detached() as injector, rankwise.inject("kill"):
        injector.reach = reach
        action()
    return points


def opening(name):
    return [f'before open("{name}")', f'after open("{name}") 0']


@in_a_rank
def test_each_change_to_a_file_is_a_point(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a").write_text("old")
    assert points_of(lambda: Path("a").write_text("new")) == opening("a")
    assert points_of(lambda: torch.save(1, "a")) == opening("a")
    assert points_of(lambda: torch.save(1, "é")) == opening("é")  # which Python writes
    assert torch.load("a") == 1
    assert points_of(lambda: os.close(os.open(b"b", os.O_CREAT | os.O_EXCL))) == opening("b")
    assert points_of(lambda: tarfile.open("c", "w").close()) == opening("c")
    assert points_of(lambda: os.replace("a", "b")) == ['before rename("a", "b")']
    assert points_of(lambda: os.symlink("b", "a")) == ['before symlink("b", "a")']
    assert points_of(lambda: os.makedirs("d/e")) == ['before mkdir("d")', 'before mkdir("d/e")']
    assert len(points_of(lambda: shutil.rmtree("d"))) == 2
    assert len(points_of(lambda: tempfile.NamedTemporaryFile(dir=".").close())) == 3
    with ThreadPoolExecutor() as pool:
        assert points_of(lambda: pool.submit(os.remove, "b").result()) == ['before remove("b")']
    points = points_of(lambda: dcp.save({"x": torch.ones(1)}, checkpoint_id="f"))
    assert {*opening("f/__0_0.distcp"), "before gather"} <= set(points)
    assert 'before rename("f/.metadata.tmp", "f/.metadata")' in points


@in_a_rank
def test_a_safetensors_file_is_empty_only_if_it_is_written_in_place(tmp_path, monkeypatch):
    safetensors = pytest.importorskip("safetensors.torch")
    monkeypatch.chdir(tmp_path)
    Path("a").write_text("old")
    os.link("a", "same")
    points = points_of(lambda: safetensors.save_file({"x": torch.ones(1)}, "a"))
    assert points == (opening("a") if os.path.samefile("a", "same") else opening("a")[:1])
    assert safetensors.load_file("a") == {"x": 1}


@in_a_rank
def test_reads_imports_logs_and_our_own_work_are_not_points(tmp_path, monkeypatch, request):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    (tmp_path / "fresh_module.py").write_text("open(__file__ + '.cache', 'w').close()")

    def bystanders():
        Path(__file__).read_text()
        importlib.import_module("fresh_module")
        logging.FileHandler(tmp_path / "log").close()
        Path(os.devnull).write_text("")
        request.getfixturevalue("shared_tmp_path")
        rankwise.assert_replicated(torch.ones(1))

    assert points_of(bystanders) == []
    assert (tmp_path / "fresh_module.py.cache").exists()


@in_a_rank
def test_an_error_is_raised_at_its_point_alone(tmp_path):
    def run_to(point):
        (tmp_path / "a").write_text("old")
        with detached(Target(0, point)):
            with rankwise.inject("error"):
                dist.barrier()
            dist.barrier()
            with rankwise.inject("error"):
                (tmp_path / "a").write_text("new")

    with pytest.raises(RuntimeError, match="injected by rankwise, before barrier"):
        run_to(1)
    for point, left in ((2, "old"), (3, "")):
        with pytest.raises(OSError, match="injected by rankwise"):
            run_to(point)
        assert (tmp_path / "a").read_text() == left
    run_to(4)


@in_a_rank
def test_what_a_rank_refuses():
    with detached() as injector:
        with pytest.raises(ValueError, match="rank 1, which is out of range: this test has 1 rank"):
            rankwise.inject("kill", rank=[1, 0])
        with rankwise.inject("kill"), pytest.raises(RuntimeError, match="cannot be nested"):
            rankwise.inject("delay").__enter__()
        injector.injection = None
        with pytest.raises(RuntimeError, match="can run only once"):
            rankwise.inject("kill")


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"fault": "crash"}, "'crash' is not a fault"),
        ({"rank": -1}, "rank=-1"),
        ({"rank": True}, "rank=True"),
        ({"rank": "1"}, "rank='1'"),
        ({"at": 0}, "from 1 up"),
        ({"at": 1.5}, "at=1.5"),
        ({"at": []}, r"at=\[\]"),
        ({"at": range(5, -1, -1)}, "from 1 up"),
        ({"seconds": 0}, "not a delay"),
        ({"seconds": float("nan")}, "not a delay"),
        ({}, "only inside a rank"),
    ],
)
def test_bad_use(arguments, text):
    with pytest.raises((ValueError, RuntimeError), match=text):
        rankwise.inject(**{"fault": "kill", **arguments})


@pytest.mark.parametrize(
    ("handler", "then", "left_block", "cause"),
    [
        ("raise", "", False, Cause.INJECTED),
        ("sys.exit(1)", "", False, Cause.INJECTED),
        ("raise KeyError('x')", "", False, Cause.INJECTED),
        ("text = str(error)", "raise ValueError(text)", False, Cause.INJECTED),
        ("assert False", "", True, Cause.BUG),
        ("pytest.fail('x')", "", True, Cause.BUG),
        ("undefined", "", True, Cause.BUG),
        ("pass", "try: assert False\nfinally: raise OSError", True, Cause.BUG),
        ("pass", "raise ValueError", True, Cause.GAVE_UP),
        ("pass", "raise ValueError", False, Cause.OTHER),
        ("pass", "int('')", True, Cause.OTHER),
    ],
)
def test_the_cause_of_a_failure(handler, then, left_block, cause):
    source = (
        f"try: raise OSError('injected by rankwise')\nexcept OSError as error: {handler}\n{then}"
    )
    with pytest.raises(BaseException) as raised:
        exec(compile(source, "train.py", "exec"), {"sys": sys, "pytest": pytest})
    assert cause_of(raised.value, left_block) is cause


@pytest.mark.parametrize(
    ("first", "slip", "clause", "cause"),
    [
        ("raise OSError('injected by rankwise')", "undefined", "finally", Cause.BUG),
        ("raise OSError('injected by rankwise')", "{}[0]", "finally", Cause.BUG),
        ("raise OSError('injected by rankwise')", "undefined", "except Exception", Cause.BUG),
        ("raise OSError('injected by rankwise')", "{}[0]", "except KeyError", Cause.INJECTED),
        ("raise OSError('no such file')", "{}[0]", "finally", Cause.INJECTED),
    ],
)
def test_a_later_error_does_not_hide_a_slip_in_a_handler(tmp_path, first, slip, clause, cause):
    file = tmp_path / "train.py"
    file.write_text(
        f"try: {first}\nexcept OSError:\n"
        f"    try: {slip}\n    {clause}: raise RuntimeError('injected by rankwise')\n"
    )
    with pytest.raises(RuntimeError) as raised:
        exec(compile(file.read_text(), file, "exec"), {})
    assert cause_of(raised.value, left_block=False) is cause
