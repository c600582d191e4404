"""Leases among real processes. Each letter of a string such as "abc" names a GPU."""

import os
import select
import signal
import stat
import subprocess
import sys

import pytest

from rankwise.devices.gpus import Gpu
from rankwise.devices.leases import MOST_SHARERS, lease
from suites.harness.devices import lease_holder

PATIENCE_SECONDS = 120


class Holder:
    def __init__(self, *arguments):
        self.process = subprocess.Popen(
            [sys.executable, lease_holder.__file__, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )

    def tell(self, command):
        self.process.stdin.write(f"{command}\n".encode())

    def hear(self):
        assert select.select([self.process.stdout], [], [], PATIENCE_SECONDS)[0], "it is stuck"
        return self.process.stdout.readline().decode().strip()

    def ask(self, command):
        self.tell(command)
        return self.hear()


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "leases"


@pytest.fixture
def holder(folder):
    started = []

    def start(names, count, mode="exclusive"):
        started.append(Holder(folder, names, count, mode))
        return started[-1]

    yield start
    for each in started:
        with each.process:
            each.process.kill()


def test_requests_get_different_gpus_and_wait_when_too_few_are_free(holder):
    first, second, third = holder("abc", 2), holder("abc", 1), holder("cba", 2)
    assert first.ask("lease") == "holding ab"
    assert second.ask("lease") == "holding c"
    assert third.ask("lease") == "waiting"
    assert holder("d", 1).ask("lease") == "holding d"
    first.tell("release")
    assert third.hear() == "holding ba"


def test_shared_leases_overlap_each_other_but_no_exclusive_one(holder):
    first, second, alone = holder("a", 1, "shared"), holder("a", 1, "shared"), holder("a", 1)
    assert first.ask("lease") == second.ask("lease") == "holding a"
    assert alone.ask("lease") == "waiting"
    assert first.ask("release") == second.ask("release") == "released"
    assert alone.hear() == "holding a"
    assert first.ask("lease") == "waiting"


def test_only_a_few_leases_share_a_gpu(holder):
    *first, last = (holder("a", 1, "shared") for _ in range(MOST_SHARERS + 1))
    assert [each.ask("lease") for each in first] == ["holding a"] * MOST_SHARERS
    assert last.ask("lease") == "waiting"
    assert first[1].ask("release") == "released"
    assert last.hear() == "holding a"


@pytest.mark.parametrize("mode", ["exclusive", "shared"])
def test_small_requests_do_not_starve_a_big_one(holder, mode):
    small, big = holder("ab", 1, mode), holder("ab", 2)
    assert small.ask("lease") == "holding a"
    assert big.ask("lease") == "waiting"
    small.tell("release\nlease")
    assert big.hear() == "holding ab"
    assert [small.hear(), small.hear()] == ["released", "waiting"]


@pytest.mark.parametrize("killed", [False, True], ids=["released", "killed"])
def test_a_lease_ends_with_its_holder_whatever_a_forked_child_does(holder, killed):
    parent, other = holder("a", 1), holder("a", 1)
    assert parent.ask("lease") == "holding a"
    child = int(parent.ask("fork"))
    try:
        assert other.ask("lease") == "waiting"
        if killed:
            parent.process.kill()
        else:
            parent.tell("release")
        assert other.hear() == "holding a"
    finally:
        os.kill(child, signal.SIGKILL)


def test_ctrl_c_ends_a_wait_and_frees_what_it_had_collected(holder):
    interrupted = holder("ab", 2)
    assert holder("a", 1).ask("lease") == "holding a"
    assert interrupted.ask("lease") == "waiting"
    interrupted.process.send_signal(signal.SIGINT)
    assert interrupted.hear() == "interrupted"
    assert holder("ab", 1).ask("lease") == "holding b"


def test_crossing_requests_neither_deadlock_nor_overlap(holder):
    rivals = [holder(*request) for request in (("abc", 3), ("cba", 2), ("ab", 2), ("ca", 1))]
    for rival in rivals:
        rival.tell("churn")
    assert [rival.hear() for rival in rivals] == ["done"] * 4


def test_other_users_can_use_the_files_whatever_the_umask(folder):
    umask = os.umask(0o077)
    try:
        lease([Gpu(0, "MIG-GPU-8932f937/1/0")], 1, directory=folder).release()
    finally:
        os.umask(umask)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o1777
    locks = folder.glob("MIG-*")
    assert [stat.S_IMODE(lock.stat().st_mode) for lock in locks] == [0o644, 0o644]


def test_requests_that_could_wait_for_ever_are_refused(folder):
    gpus = [Gpu(0, "a"), Gpu(1, "b")]
    for count in (0, 3):
        with pytest.raises(ValueError, match=f"Cannot lease {count} of 2 GPUs"):
            lease(gpus, count, directory=folder)
    with lease(gpus, 1, directory=folder), pytest.raises(RuntimeError, match="already holds"):
        lease(gpus, 1, directory=folder)
    with lease(gpus, 2, directory=folder) as held:
        assert held.gpus == gpus
