"""`--rank-adopt` takes the launchers that are built on `multiprocessing`."""

import atexit
import os
import re
import sys
from unittest import mock

import pytest

from rankwise.launch.children.head_start import HeadStart
from rankwise.launch.children.imports import Imports, Inputs, mentioning_place_read
from suites.harness.sessions import lay_out, run_pytest

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
NOT_ADOPTED = re.compile("no_group|pytest_is_a_rank")
FAULTS = {
    **{
        f"test_fault[by_{launcher}-dtypes_differ]": ("mismatch", "0,1", "int32[4]")
        for launcher in ("spawn", "fork", "elastic", "pool", "executor")
    },
    "test_fault[by_pool-sizes_differ]": ("mismatch", "0,1", "float32[404]"),
    "test_fault[by_processes-sizes_differ]": ("mismatch", "0,1", "float32[404]"),
    "test_fault[by_spawn-both_receive]": ("deadlock", "0,1", "dist.recv(torch.ones(1), 1 - rank)"),
    **{
        f"test_fault[by_{launcher}-rank_1_returns]": ("deadlock", "1", "finished without joining")
        for launcher in ("spawn", "elastic", "pool", "executor")
    },
    "test_fault[by_spawn-rank_1_raises]": ("error", "1", "ProcessRaisedException"),
    "test_fault[by_pool-rank_1_raises]": ("error", "1", "only rank 0 gets past this"),
    "test_fault[by_pool-rank_1_raises_last]": ("error", "1", "only rank 0 gets past this"),
    "test_fault[by_queue-rank_1_raises]": ("error", "1", "only rank 0 gets past this"),
    "test_fault[by_pool-rank_1_dies]": ("crash", "1", "SIGKILL"),
    "test_fault[by_pool-never_waited_for]": ("deadlock", "1", "finished without joining"),
    "TestKeptPool::test_mismatch": ("mismatch", "0,1", "collective #2"),
    "TestKeptPool::test_second_mismatch": ("mismatch", "0,1", "collective #4"),
    "Continuous::test_2_mismatch": ("mismatch", "0,1", "int32[4]"),
    "Continuous::test_3_error": ("error", "1", "only rank 0 gets past this"),
}
FORKED = """
import time
import torch
import torch.distributed as dist

def worker(rank, store, seconds):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    time.sleep(seconds * rank)
    dist.barrier()

def test_endless(tmp_path):
    torch.multiprocessing.start_processes(worker, (tmp_path / "s", 600), 2, start_method="fork")

def crossed(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    if rank:
        dist.all_reduce(torch.ones(1))
    else:
        dist.all_reduce(torch.zeros(1))

def test_crossed(tmp_path):
    torch.multiprocessing.start_processes(crossed, (tmp_path / "s",), 2, start_method="fork")

def test_plain():
    pass
"""


# A template that had a head start has imported torch._dynamo before the test's module.
EARLY = """
import multiprocessing, os, sys
HAD_A_HEAD_START = "torch._dynamo" in sys.modules
COLOUR, IMPORTED_BY = os.environ.get("COLOUR"), os.getpid()
import pytest, torch

def facts():
    return HAD_A_HEAD_START, COLOUR, os.getpid() != IMPORTED_BY

@pytest.mark.parametrize(("colour", "early"), {cases})
def test_it(monkeypatch, colour, early):
    monkeypatch.setenv("COLOUR", colour)
    monkeypatch.setenv("{variable}", "1")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(facts) == (early, colour, True)
"""

# Each fork of the template is slow to start, as on a busy machine.
ENDED_AT_ONCE = """
import multiprocessing, os, signal, time
import pytest, torch

os.register_at_fork(after_in_child=lambda: time.sleep(0.2))

def nap():
    time.sleep(20)

@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_it(number):
    process = multiprocessing.get_context("spawn").Process(target=nap)
    process.start()
    os.kill(process.pid, number)
    process.join()
    assert process.exitcode == (-number if number == signal.SIGTERM else 1)
"""


def run_adopted(folder, *arguments, cold=False):
    return run_pytest(folder, "--rank-adopt", *arguments, cold=cold, GLOO_SOCKET_IFNAME=LOOPBACK)


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    folder = lay_out(tmp_path_factory.mktemp("launchers"), "launchers")
    (folder / "reads_rank.py").write_text('import os\nRANK = os.environ.get("RANK")\n')
    return run_adopted(folder, "-v")


def notice_on(session, test):
    (line,) = (
        line for line in session.output.splitlines() if re.match(f"rankwise: .*{test}", line)
    )
    return line


def test_the_caller_sees_what_it_always_did(session):
    others = {name: each for name, each in session.results.items() if name not in FAULTS}
    assert others.pop("Continuous::test_4_after_an_error").outcome == "skipped"
    assert len(others) == 25, session.output
    assert {name: each.text for name, each in others.items() if each.outcome != "passed"} == {}


@pytest.mark.parametrize("name", FAULTS)
def test_faults_get_our_verdicts(session, name):
    kind, blamed, words = FAULTS[name]
    assert (session[name].outcome, session[name].verdict) == ("failed", (kind, blamed))
    assert words in session[name].text


def test_a_failure_has_a_command_to_reproduce_it(session):
    command = session["TestKeptPool::test_mismatch"].properties["rank_reproduce"]
    assert command == "pytest test_launchers.py::TestKeptPool::test_mismatch --rank-adopt"


def test_the_summary_counts_and_lists_what_was_not_watched(session):
    left = [name for name in session.results if NOT_ADOPTED.search(name)]
    adopted = len(session.results) - len(left) - 1
    assert f"{adopted} tests adopted, {len(left)} not adopted, 1 skipped." in session.output
    assert re.findall(r"^  test_launchers.py::(\S+)$", session.output, re.MULTILINE) == left


def test_a_fault_that_fails_no_test_is_mentioned(session):
    assert "taken as meant: mismatch" in notice_on(session, "test_mismatch_that_the_test_expects")
    assert "rank 1 failed" in notice_on(session, "test_error_that_nobody_asks_about")
    assert "crash: rank 1" in notice_on(session, "test_death_that_nobody_asks_about")


@pytest.mark.slow
def test_options_and_the_count_under_xdist(tmp_path):
    lay_out(tmp_path, "launchers_on_gpus")
    (tmp_path / "test_forked.py").write_text(FORKED)
    options = ["--rank-timeout=10", "--rank-strict", "--rank-virtual-gpus=2", "-n1"]
    session = run_adopted(tmp_path, *options)
    assert session["test_it[total]"].outcome == "passed", session.output
    assert session["test_it[dtypes_differ]"].verdict == ("mismatch", "0,1")
    assert session["test_it[both_receive]"].verdict == ("deadlock", "0,1")
    assert session["test_it[reads_too_early]"].verdict == ("race", "0,1")
    assert session["test_crossed"].verdict == ("mismatch", "0,1"), session.output
    assert session["test_endless"].verdict == ("timeout", "1"), session.output
    assert "time.sleep(seconds * rank)" in session["test_endless"].text
    assert "6 tests adopted, 1 not adopted." in session.output


def test_the_summary_says_so_when_nothing_is_adopted(tmp_path):
    (tmp_path / "test_plain.py").write_text("def test_it():\n    pass\n")
    assert "rankwise: 0 tests adopted, 1 not adopted." in run_adopted(tmp_path).output


def test_ranks_that_a_test_leaves_hanging_do_not_keep_pytest_from_exiting(tmp_path):
    session = run_adopted(lay_out(tmp_path, "left_running"))
    assert session.outcomes == {"test_it[deadlock]": "passed", "test_it[after_a_death]": "passed"}
    assert "left running: deadlock" in session.output
    assert "left running: they still waited for each other" in session.output


def test_a_signal_reaches_a_child_that_is_still_being_forked(tmp_path):
    (tmp_path / "test_signal.py").write_text(ENDED_AT_ONCE)
    session = run_adopted(tmp_path)
    assert list(session.outcomes.values()) == ["passed"] * 2, session.output


def test_a_wait_is_in_vain_unless_another_child_is_at_work(tmp_path):
    session = run_adopted(lay_out(tmp_path, "bystanders"), "-k", "not server")
    failed = {name: each.verdict for name, each in session.results.items() if each.text}
    hanging = [name for name in session.results if "hangs" in name]
    assert failed == dict.fromkeys(hanging, ("error", "1")), session.output
    assert (len(hanging), len(session.results)) == (4, 8)


def test_the_time_limit_ends_a_wait_that_another_child_might_have_ended(tmp_path):
    session = run_adopted(lay_out(tmp_path, "bystanders"), "-k", "server", "--rank-timeout=1")
    assert session["test_hangs_beside_a_server"].verdict == ("error", "1"), session.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variable", "cases"),
    [("SHAPE", [("red", True), ("blue", False)]), ("OMP_NUM_THREADS", [("red", False)])],
)
def test_a_template_starts_early_and_serves_while_its_imports_are_right(tmp_path, variable, cases):
    (tmp_path / "test_early.py").write_text(EARLY.format(variable=variable, cases=cases))
    session = run_adopted(tmp_path, cold=True)
    assert list(session.outcomes.values()) == ["passed"] * len(cases), session.output


@pytest.fixture
def head_start():
    """That of a torch which has read COLOUR."""
    with mock.patch.dict(os.environ):
        yield HeadStart(Inputs({"COLOUR"}), os.environ)


@pytest.mark.parametrize(
    ("variable", "fits"), [("SHAPE", True), ("COLOUR", False), ("OMP_STACKSIZE", False)]
)
def test_a_head_start_is_void_where_torch_has_read_another_value(head_start, variable, fits):
    assert head_start.move_to({**os.environ, variable: "new"}, sys.path) == fits
    assert (os.environ.get(variable) == "new") == fits


@pytest.mark.parametrize(("file", "fits"), [("own.py", True), ("pluggy.py", False)])
def test_a_head_start_is_void_where_the_project_hides_a_module(head_start, tmp_path, file, fits):
    (tmp_path / file).touch()
    assert head_start.move_to(dict(os.environ), [str(tmp_path), *sys.path]) == fits


@pytest.mark.parametrize(
    ("module", "unnoticed"),
    [
        ("import torch", True),
        ("os.environ['SHAPE'] = 'round'; from torch.nn import Linear", True),
        ("import json", False),
        ("os.environ['COLOUR'] = 'red'; import torch; del os.environ['COLOUR']", False),
    ],
)
def test_a_head_start_is_void_unless_the_module_would_get_the_same_torch(
    head_start, module, unnoticed
):
    import torch  # noqa: F401

    with head_start.watching():
        exec(module, {"os": os})
    assert head_start.went_unnoticed == unnoticed


def test_a_read_of_the_rank_before_the_fork_is_mentioned_with_its_line(capsys):
    with mentioning_place_read():
        dict(os.environ)
    assert capsys.readouterr().err == ""
    with mentioning_place_read():
        exec(compile("\nos.getenv('LOCAL_RANK')", "/project/settings.py", "exec"))
    assert "(LOCAL_RANK at /project/settings.py:2)" in capsys.readouterr().err


def test_a_copy_of_the_environment_is_no_read_of_the_current_tests_name():
    imports = Imports()
    with imports.noting_inputs():
        copies = [os.environ.copy()]
        copies.append({**os.environ})
        os.getenv("COLOUR")
    assert imports.inputs.variables == {"COLOUR"}
    assert not imports.inputs.differ({"PYTEST_CURRENT_TEST": "a"}, {"PYTEST_CURRENT_TEST": "b"})
    assert imports.inputs.differ({}, {"SHAPE": "round"})  # this file is the project's own


def test_imports_that_no_fork_can_stand_in_for_are_noticed():
    imports = Imports()
    with imports.noting_inputs(), imports.noting_effects():
        os.getenv("RANK")
        atexit.unregister(atexit.register(lambda: None))
    assert imports.inputs.place_read.startswith(f"RANK at {__file__}:")
    assert imports.has_exit_handler
