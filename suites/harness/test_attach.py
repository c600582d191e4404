"""`--rank-attach`. A session costs seconds to start, so each one holds many cases."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import pytest
import torch.distributed as dist

from rankwise.backends import GLOO, NCCL
from rankwise.devices import leases
from rankwise.devices.gpus import Gpu
from rankwise.launch.attached import gpu_plan, meeting, orders
from rankwise.launch.attached.launched import LaunchedProcess
from rankwise.launch.attached.relay import Relay
from rankwise.launch.launcher import TooFewGpus
from rankwise.plugin.attach.agreement import Manifest, find_disagreement
from rankwise.rank.messages import Layout

IMPORTS = """
import os, pathlib, signal, threading
import pytest, rankwise, torch, torch.distributed as dist
LAUNCHED = os.getpid()
"""


class Ending(NamedTuple):
    codes: list[int]
    outputs: list[str]
    cases: dict[str, ElementTree.Element]

    def outcome(self, name):
        properties = {p.get("name"): p.get("value") for p in self.cases[name].iter("property")}
        if "rank_failure" in properties:
            return properties["rank_failure"], properties["rank_blamed"]
        return next((part.tag for part in self.cases[name] if part.tag != "properties"), "passed")

    def text(self, name):
        return "".join(self.cases[name].itertext())


def clean_environment():
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_", "COV_"))}
    return {**environment, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def make_machine(folder, tests, conftest=""):
    folder.mkdir()
    (folder / "pytest.ini").touch()
    (folder / "conftest.py").write_text(textwrap.dedent(conftest))
    (folder / "test_it.py").write_text(IMPORTS + textwrap.dedent(tests))
    return folder


def launch(*machines):
    """Each machine is (folder, processes, arguments). This stands for torchrun's agents, which
    would hide each process's own exit code and output."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    places = [(machine, local) for machine in machines for local in range(machine[1])]
    processes = []
    try:
        for rank, ((folder, count, arguments), local) in enumerate(places):
            process = {"RANK": rank, "WORLD_SIZE": len(places), "LOCAL_RANK": local}
            process |= {"LOCAL_WORLD_SIZE": count, "TORCHELASTIC_USE_AGENT_STORE": True}
            process |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port}
            command = [sys.executable, "-m", "pytest", "--rank-attach", "--junitxml=junit.xml"]
            with (folder / f"{rank}.log").open("w") as log:
                processes.append(
                    subprocess.Popen(
                        [*command, *arguments],
                        cwd=folder,
                        env=clean_environment() | {k: str(v) for k, v in process.items()},
                        stdout=log,
                        stderr=log,
                    )
                )
        codes = [process.wait(240) for process in processes]
    finally:
        for process in processes:
            process.kill()
    outputs = [(machine[0] / f"{rank}.log").read_text() for rank, (machine, _) in enumerate(places)]
    print(*outputs, sep="\n-----\n")
    cases = ElementTree.parse(machines[0][0] / "junit.xml").iter("testcase")
    named = {case.get("name").partition("[")[0]: case for case in cases if case.get("name")}
    return Ending(codes, outputs, named)


MIXED = """
    @pytest.fixture(scope="session")
    @rankwise.once
    def large_value():
        return os.environ["RANK"] * 20_000_000

    @pytest.mark.ranks(1, 8)
    def test_sum(rank, world_size, tmp_path, large_value):
        total = torch.tensor([rank + 1])
        dist.all_reduce(total)
        assert (world_size, total.item()) == (3, 6)
        local = os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"]
        assert local == [("0", "1"), ("0", "2"), ("1", "2")][rank]
        assert os.getpid() != LAUNCHED and pathlib.Path(__file__).parent == pathlib.Path.cwd()
        assert large_value == "0" * 20_000_000
        (tmp_path / "mine").touch(exist_ok=False)

    @pytest.mark.ranks
    def test_error(rank):
        print("said by", rank)
        assert rank != 2
        dist.barrier()

    @pytest.mark.ranks
    def test_mismatch(rank):
        dist.all_reduce(torch.ones(4, dtype=torch.float64 if rank == 1 else torch.float32))

    @pytest.mark.ranks
    def test_crash(rank):
        if rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()

    @pytest.mark.ranks
    def test_deadlock(rank):
        if rank != 1:
            dist.barrier()

    @pytest.mark.ranks(timeout=1)
    def test_timeout(rank):
        if rank == 2:
            threading.Event().wait()
        dist.barrier()

    @pytest.mark.ranks
    def test_shared(shared_tmp_path): ...

    @pytest.mark.ranks(2, only=True)
    def test_other_size(): ...

    @pytest.mark.ranks(3, backend="threads")
    def test_threads(): ...

    def test_ordinary():
        pathlib.Path(f"ordinary-{os.environ['RANK']}").touch()

    @pytest.mark.ranks(3, only=True)
    def test_last():
        dist.barrier()
"""
NOTES_THE_EXIT = """
    import atexit, os, pathlib

    def pytest_unconfigure():
        if os.environ["RANK"] == "0":
            pathlib.Path("../reported").touch()

    @atexit.register
    def _():
        pathlib.Path(f"../exit-{os.environ['RANK']}").write_text(str(os.path.exists("../reported")))
"""


def test_two_machines_give_one_report_and_go_on_after_every_kind_of_fault(tmp_path):
    first, second = (make_machine(tmp_path / name, MIXED, NOTES_THE_EXIT) for name in "ab")
    (second / "temp").mkdir()
    (second / "temp" / "kept").touch()
    ending = launch((first, 1, ["--basetemp=temp"]), (second, 2, ["--basetemp=temp"]))

    assert ending.codes == [1, 1, 1]
    assert {name: ending.outcome(name) for name in ending.cases} == {
        "test_sum": "passed",
        "test_error": ("error", "2"),
        "test_mismatch": ("mismatch", "1"),
        "test_crash": ("crash", "2"),
        "test_deadlock": ("deadlock", "1"),
        "test_timeout": ("timeout", "2"),
        "test_shared": "passed",  # this machine's machines do all see the folder of rank 0
        "test_ordinary": "passed",
        "test_last": "passed",
    }
    assert ending.cases["test_sum"].get("name") == "test_sum[gloo-3ranks]"
    assert "5 failed, 4 passed, 2 deselected" in ending.outputs[0]
    assert "said by 2" in ending.outputs[0]
    assert "assert 2 != 2" in ending.text("test_error")
    assert "threading.Event().wait()" in ending.text("test_timeout")
    assert re.fullmatch(r"rankwise: the session ended with exit code 1\..*\n", ending.outputs[1])
    assert ending.outputs[2] == ""
    assert not (second / "junit.xml").exists()
    assert (second / "temp" / "kept").exists()
    assert [path.name for path in tmp_path.glob("*/ordinary-*")] == ["ordinary-0"]
    assert [path.read_text() for path in tmp_path.glob("exit-*")] == ["True"] * 3


REUSED = """
    pytestmark = pytest.mark.ranks

    def test_shared(rank, shared_tmp_path):
        (shared_tmp_path / str(rank)).touch()
        dist.barrier()
        assert len(list(shared_tmp_path.iterdir())) == 2

    def test_fails(rank):
        assert rank != 1

    def test_first():
        pathlib.Path("pid").write_text(str(os.getpid()))

    def test_reused():
        assert pathlib.Path("pid").read_text() == str(os.getpid())
        dist.barrier()

    def test_interrupted(rank):
        if rank == 1:
            os.kill(LAUNCHED, signal.SIGINT)
        threading.Event().wait()

    def test_never(): ...
"""


@pytest.mark.slow
def test_reuse_then_ctrl_c_on_another_machine_then_the_printed_command(tmp_path):
    machines = [make_machine(tmp_path / name, REUSED) for name in "ab"]
    ending = launch(*((machine, 1, ["--rank-reuse"]) for machine in machines))

    assert ending.codes == [2, 2]
    assert list(ending.cases) == ["test_shared", "test_fails", "test_first", "test_reused"]
    assert ending.outcome("test_reused") == "passed"
    assert "needs a --basetemp that the machines share, and none was" in ending.text("test_shared")
    assert all(re.search("rank 1 on .* got SIGINT", output) for output in ending.outputs)
    for machine in machines:
        with pytest.raises(ProcessLookupError):
            os.kill(int((machine / "pid").read_text()), 0)

    # Under torchrun itself, between a test that one node can pass and one that -x must not reach.
    command = shlex.split(re.search("reproduce: (.*)", ending.text("test_fails"))[1])
    command.insert(command.index("pytest") + 1, "test_it.py::test_shared")
    again = subprocess.run(
        [*command, "-x", "test_it.py::test_never"],
        cwd=machines[0],
        env=clean_environment(),
        capture_output=True,
        text=True,
        timeout=240,
    )
    print(again.stdout, again.stderr)
    assert "attached to 2 processes" in again.stdout
    assert again.stdout.count("test session starts") == 1
    assert "FAILED test_it.py::test_fails[gloo-2ranks]" in again.stdout
    assert "1 failed, 1 passed in" in again.stdout
    assert re.findall(r"exitcode +: (-?\d+)", again.stderr) == ["1", "1"]


DYING = """
    pytestmark = pytest.mark.ranks

    def test_own_folder(tmp_path):
        (tmp_path / "mine").touch()

    def test_shared(shared_tmp_path): ...

    def test_dies(rank):
        if rank == 1:
            os.kill(LAUNCHED, signal.SIGKILL)
        threading.Event().wait()

    def test_never(): ...
"""


def test_a_launched_process_that_dies_fails_its_test_and_ends_the_session(tmp_path):
    first = make_machine(tmp_path / "a", DYING)
    # As on a machine of its own, the folder of rank 0 is not there.
    blind = "import os; exists = os.path.exists\n"
    blind += "os.path.exists = lambda path: '/a/temp' not in str(path) and exists(path)"
    second = make_machine(tmp_path / "b", DYING, blind)
    ending = launch((first, 1, ["--basetemp=temp"]), (second, 1, ["--basetemp=temp"]))

    assert ending.codes == [2, -signal.SIGKILL]
    assert list(ending.cases) == ["test_own_folder", "test_shared", "test_dies"]
    assert ending.outcome("test_own_folder") == "passed"
    assert [path.parts[-3][-5:] for path in first.glob("temp/*/*0/mine")] == ["rank0"]
    assert "temp is not shared with rank 1" in ending.text("test_shared")
    assert ending.outcome("test_dies") == ("crash", "1")
    assert re.search("launched for rank 1 on .* died", ending.outputs[0])


def test_machines_that_collected_different_tests_run_none(tmp_path):
    first = make_machine(tmp_path / "a", "def test_both(): ...\ndef test_here(): ...")
    second = make_machine(tmp_path / "b", "def test_both(): ...\ndef test_there(): ...")
    ending = launch((first, 1, []), (second, 1, []))

    assert (ending.codes, ending.cases) == ([4, 4], {})
    for output in ending.outputs:
        assert "the machines collected different tests" in output
        assert re.search(r"missing for rank 1 on .*:\n +test_it.py::test_here\n", output)
        assert re.search(r"missing for rank 0, .*:\n +test_it.py::test_there\n", output)


@pytest.mark.parametrize(
    ("argument", "changes", "message"),
    [
        ("-q", {"RANK": "", "MASTER_ADDR": ""}, "*only under torchrun, and RANK, MASTER_ADDR are*"),
        ("-q", {"RANK": "one"}, "*RANK is 'one', which is not a number*"),
        ("-n2", {}, "*cannot be used with -n*add -n 0*"),
        ("--rank-backend=gloo,threads", {}, "*cannot use the threads backend*"),
        ("--rank-adopt", {}, "*cannot be used with --rank-adopt*"),
        ("--ranks=2,4", {}, "*--ranks=2,4 leaves out 1*"),
        ("absent.py", {}, "*file or directory not found: absent.py*"),
    ],
)
def test_a_session_that_cannot_work_is_refused(pytester, monkeypatch, argument, changes, message):
    process = dict.fromkeys(("RANK", "LOCAL_RANK", "MASTER_PORT"), "0")
    process |= {"WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
    for name, value in (process | changes | {"TORCHELASTIC_USE_AGENT_STORE": "False"}).items():
        monkeypatch.setenv(name, value)
    pytester.makepyfile("def test_it(): ...")
    result = pytester.runpytest_inprocess("--rank-attach", argument)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([message])
    result.stdout.no_fnmatch_line("*passed*")


def processes(*machines):
    return [
        LaunchedProcess(
            rank, len(machines), machines[:rank].count(m), machines.count(m), ("", 0), m
        )
        for rank, m in enumerate(machines)
    ]


USUAL = Manifest("", ("--rank-seed=0", "--fast"), frozenset({"t.py::a"}), {}, True)


@pytest.mark.parametrize(
    ("changes", "narrowed", "message"),
    [
        ({}, False, ""),
        ({"tests": frozenset({"t.py::a", "t.py::b"})}, True, ""),
        ({"tests": frozenset()}, True, "missing for ranks 1-2 on y:\n    t.py::a\n"),
        ({"refusal": "no such file"}, False, "ranks 1-2 on y: no such file"),
        ({"errors": {"t.py": "No module"}}, False, "on y could not collect t.py:\n  No module"),
        (
            {"settings": ("--rank-seed=1", "--fast", "--mutant=m")},
            False,
            "options.\n  rank 0 on x: --rank-seed=0\n  ranks 1-2 on y: --rank-seed=1 --mutant=m\n",
        ),
    ],
)
def test_a_disagreement_names_the_machines_and_what_differs(changes, narrowed, message):
    other = USUAL._replace(**changes)
    manifests = dict(zip(processes("x", "y", "y"), (USUAL, other, other), strict=True))
    found = find_disagreement(manifests, narrowed)
    assert message in found
    assert bool(found) == bool(message)


def test_only_a_caller_with_the_password_is_let_in():
    store, (first, second) = dist.HashStore(), processes("x", "x")
    with ThreadPoolExecutor() as pool:
        gathering = pool.submit(meeting.gather, first, store, 60)
        address = "127.0.0.1", int(store.get(meeting.KEY)[:4], 16)
        with socket.create_connection(address), socket.create_connection(address) as mistaken:
            mistaken.sendall(bytes(35) + b"\1")
            assert mistaken.recv(64) == b""
            with meeting.join(second, store, 60) as ours, gathering.result()[1] as theirs:
                ours.sendall(b"hello")
                assert theirs.recv(64) == b"hello"
    assert not store.check([meeting.KEY])


def test_a_process_that_never_comes_is_not_waited_for_for_ever():
    store, (first, second) = dist.HashStore(), processes("x", "x")
    assert meeting.gather(first, store, 0.05) == {}
    with pytest.raises(meeting.NoMeeting, match="started without --rank-attach"):
        meeting.join(second, store, 0.05)


def gpus_of(process, count):
    return [Gpu(index, f"{process.machine}{index}") for index in range(count)]


def test_local_rank_picks_the_gpu_and_one_process_leases_for_each_machine():
    job = processes("y", "y", "x", "x")
    chosen = gpu_plan.choose_gpus(Layout(4, NCCL, "cuda"), {s: gpus_of(s, 3) for s in job})
    assert [gpu.name for gpu in chosen.values()] == ["y0", "y1", "x0", "x1"]
    assert gpu_plan.leases_for(chosen) == [
        (2, (Gpu(0, "x0"), Gpu(1, "x1"))),
        (0, (Gpu(0, "y0"), Gpu(1, "y1"))),
    ]


def test_gloo_ranks_share_a_gpu_and_nccl_ranks_never_do():
    one_each = {process: gpus_of(process, 1) for process in processes("x", "x")}
    shared = gpu_plan.choose_gpus(Layout(2, GLOO, "cuda"), one_each)
    assert gpu_plan.leases_for(shared) == [(0, (Gpu(0, "x0"),))]
    with pytest.raises(TooFewGpus, match=r"needs 2 GPUs on x .* rank 1 can see 1"):
        gpu_plan.choose_gpus(Layout(2, NCCL, "cuda"), one_each)
    two_nodes = {process._replace(local_rank=0): gpus for process, gpus in one_each.items()}
    with pytest.raises(TooFewGpus, match="gives ranks 0 and 1 the same one"):
        gpu_plan.choose_gpus(Layout(2, NCCL, "cuda"), two_nodes)


def test_a_relay_waits_for_its_gpus_without_blocking_and_frees_them(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "DEFAULT_DIRECTORY", tmp_path)
    gpus = (Gpu(0, "x0"), Gpu(1, "x1"))
    relay, order = Relay(processes("x")[0], agent=None), orders.LeaseGpus(7, gpus, True)
    with leases.lease(gpus[1:], 1):
        assert relay.obey(order) is False
    while not relay.obey(order):
        relay.wait(0.01, {})
    relay.obey(orders.End(7))
    with leases.lease(gpus, 2) as again:
        assert again.gpus == list(gpus)
