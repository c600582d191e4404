"""`rankwise.run` and `RankTestCase`, with no pytest session of their own."""

import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import rankwise
from suites.harness.sessions import environment, lay_out


def total(value):
    dist.all_reduce(tensor := torch.tensor(value * (dist.get_rank() + 1)))
    return dist.get_rank(), tensor


def draw():
    return torch.rand(1).item()


def python(folder, *arguments, **options):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=environment(folder),
        capture_output=True,
        text=True,
        timeout=300,
        **options,
    )


def scheduling_policies():
    tasks = Path("/proc/self/task").iterdir()
    of_gloo = [int(task.name) for task in tasks if "gloo" in (task / "comm").read_text()]
    assert of_gloo
    return {os.sched_getscheduler(thread) for thread in (0, *of_gloo)}


@pytest.mark.skipif("sys.platform != 'linux'", reason="the policy is Linux's")
def test_ranks_and_gloos_threads_are_scheduled_as_a_batch_job_and_their_caller_is_not():
    before = os.sched_getscheduler(0)
    expected = os.SCHED_BATCH if before == os.SCHED_OTHER else before
    assert rankwise.run(scheduling_policies) == [{expected}] * 2
    assert os.sched_getscheduler(0) == before


@pytest.mark.parametrize("backend", ["gloo", "threads"])
def test_results_come_in_rank_order_after_this_process_has_trained(backend):
    weight = torch.ones(256, 256, requires_grad=True)
    (weight @ weight).sum().backward()
    assert rankwise.run(total, 10, ranks=3, backend=backend) == [(0, 60), (1, 60), (2, 60)]


def test_a_local_function_may_use_torchs_special_modules():
    def negate():
        return torch.ops.aten.neg(torch.ones(())).item(), torch.backends.cudnn.benchmark

    assert rankwise.run(negate, ranks=1) == [negate()]


def test_seeds_differ_by_rank_and_seed_and_repeat():
    first = rankwise.run(draw)
    assert first == rankwise.run(draw, backend="threads")
    assert len({*first, *rankwise.run(draw, seed=1)}) == 4


def test_a_failure_cites_the_line_of_a_local_function_and_can_be_pickled():
    def fails():
        if dist.get_rank() == 1:
            raise KeyError("in a local function")

    with pytest.raises(rankwise.RankFailure, match=r'raise KeyError\("in a local') as failure:
        rankwise.run(fails)
    copy = pickle.loads(pickle.dumps(failure.value))
    assert (copy.kind, copy.blamed, str(copy)) == ("error", (1,), str(failure.value))


def test_ranks_have_the_callers_present_environment_and_folder(monkeypatch, tmp_path, capsys):
    rankwise.run(draw, ranks=1)
    monkeypatch.setenv("SET_LATER", "yes")
    monkeypatch.chdir(tmp_path)
    rankwise.run(lambda: print(os.environ["SET_LATER"], os.getcwd(), end=""), ranks=1)
    assert capsys.readouterr().out == f"[rank 0] yes {tmp_path}\n"


def test_ranks_have_the_callers_arguments(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--steps=3"])
    assert rankwise.run(lambda: sys.argv, ranks=1) == [["train.py", "--steps=3"]]


def test_local_ranks_listen_on_loopback_only():
    def addresses():
        links = (os.readlink(entry) for entry in os.scandir("/proc/self/fd"))
        inodes = {link[8:-1] for link in links if link.startswith("socket:")}
        rows = [line.split() for name in ("tcp", "tcp6") for line in open(f"/proc/net/{name}")]  # noqa: SIM115
        return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and row[9] in inodes}

    assert rankwise.run(addresses) == [{"0100007F"}] * 2


def test_a_rank_may_fork_children_of_its_own():
    def load():
        loader = torch.utils.data.DataLoader(range(4), num_workers=1)
        return total(sum(loader).item())[1].item()

    assert rankwise.run(load) == [18, 18]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([draw], {"ranks": 0}, "0 is not a rank count"),
        ([draw], {"ranks": 65}, "more than the limit of 64"),
        ([draw], {"backend": "mpi"}, "'mpi' is not a backend"),
        ([draw], {"timeout": -1}, "-1 is not a timeout"),
        ([4], {}, "4 cannot be called"),
        ([total, threading.Lock()], {}, "cannot be pickled"),
    ],
)
def test_bad_input(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rankwise.run(*arguments, **options)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (threading.Lock, "result cannot be pickled"),
        (lambda: (yield), "its body never ran"),
        (lambda: torch.ones(1, device="sim"), r"\.cpu\(\)"),
    ],
)
def test_a_result_that_cannot_come_back(function, message):
    with pytest.raises(rankwise.RankFailure, match=message):
        rankwise.run(function, ranks=1, device="sim")


@pytest.mark.parametrize(
    "function", [lambda: rankwise.calls().__enter__(), lambda: rankwise.device_memory()]
)
def test_asking_about_a_rank_outside_one(function):
    with pytest.raises(RuntimeError, match="only inside a rank"):
        function()


def test_from_a_script_with_no_main_guard_and_from_a_prompt(tmp_path):
    program = (
        "import rankwise\n"
        "def size():\n"
        "    import torch.distributed as dist\n"
        "    return dist.get_world_size()\n"
        "\n"
        "print(rankwise.run(size, ranks=3))\n"
    )
    (tmp_path / "script.py").write_text(program)
    assert python(tmp_path, "script.py").stdout == "[3, 3, 3]\n"
    assert python(tmp_path, "-i", input=program).stdout == "[3, 3, 3]\n"


def test_a_test_case_under_unittest(tmp_path):
    finished = python(lay_out(tmp_path, "cases"), "-m", "unittest", "-v")
    lines = [line.strip() for line in finished.stderr.splitlines()]
    endings = [line.rpartition(" ... ")[2] for line in lines if " ... " in line]
    counts = "failures=3, skipped=2, expected failures=1, unexpected successes=1"
    assert lines[-1] == f"FAILED ({counts})", finished.stderr
    assert (tmp_path / "torn-down").read_text().count("test_passes 3") == 3
    assert endings.count("ok") == 2
    assert "FAIL: test_fails_at_three (test_cases.Sizes.test_fails_at_three) [gloo-3ranks]" in lines
    assert "AssertionError: error: rank 2 failed: AssertionError: 2 not less than 2" in lines
    assert "skipped 'on rank 1'" in endings
