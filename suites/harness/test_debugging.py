"""`--pdb` and `breakpoint()`, typed at in a pseudo-terminal."""

import time

import pexpect
import pytest

from suites.harness.sessions import BACKENDS, PYTEST, environment, lay_out, read_results


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_debugging_session(tmp_path, backend):
    terminal = pexpect.spawn(
        PYTEST[0],
        [*PYTEST[1:], "--pdb", f"--rank-backend={backend}"],
        cwd=lay_out(tmp_path, "debugging"),
        env=environment(tmp_path),
        encoding="utf-8",
        timeout=120,
    )

    def prompt():
        terminal.expect(r"\(Pdb rank (\d)\) ")
        return int(terminal.match[1])

    def look_at_the_secret(rank, doing):
        terminal.sendline("p secret")
        assert prompt() == rank
        assert f"'{doing} on {rank}'" in terminal.before

    with terminal:
        for rank, doing in ((1, "failed"), (0, "waiting")):
            assert prompt() == rank
            look_at_the_secret(rank, doing)
            terminal.sendline("continue")

        first = prompt()
        time.sleep(3.5)  # longer than the test's timeout, which must be paused
        look_at_the_secret(first, "stopped")
        terminal.sendline("next")  # into a barrier that needs the other rank, which is stopped too
        assert prompt() == 1 - first
        look_at_the_secret(1 - first, "stopped")
        terminal.sendline("continue")
        assert prompt() == first
        terminal.sendline("continue")

        assert prompt() == 1
        terminal.sendline("continue")
        prompt()
        terminal.sendline("quit")  # once, though the other rank has stopped too
        terminal.expect("Exit: Quitting debugger")
        terminal.expect(pexpect.EOF)
    outcomes = [result.outcome for result in read_results(tmp_path).values()]
    assert outcomes == ["failed", "failed", "passed", "passed", ""]
