"""Times a pytest command from outside, and as a plugin, each of its tests from inside."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]


def _note(event):
    with open(os.environ["STOPWATCH"], "a") as file:
        print(time.time(), event, file=file)


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        _note(dict(report.user_properties).get("rank_failure", report.outcome))


def pytest_runtest_logfinish():
    _note("finished")


@dataclass
class Timing:
    seconds: float
    events: list[tuple[float, str]]

    def times_of(self, event):
        return [at for at, name in self.events if name == event]

    @property
    def one_more_test(self):
        first, *_, last = ends = self.times_of("finished")
        return (last - first) / (len(ends) - 1)


def time_pytest(subject, *options, program="ddp_step", tests=1, ranks=2, patience=None):
    """With `patience`, give up that long after a fault. Without, every test must pass."""
    plugins = ["-p", "benchmarks.stopwatch", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", "-q", "-c", os.devnull, "--noconftest", *plugins]
    with tempfile.NamedTemporaryFile("r") as log, tempfile.TemporaryFile("w+") as output:
        settings = {"PROGRAM": program, "TESTS": tests, "RANKS": ranks, "STOPWATCH": log.name}
        environment = {**os.environ, **{name: str(value) for name, value in settings.items()}}
        environment["OMP_NUM_THREADS"] = "1"  # what ranks get by default, so the peer's do too
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has bytecode
        start = time.perf_counter()
        with subprocess.Popen(
            [*command, f"benchmarks/subjects/{subject}.py", f"--rootdir={ROOT}", *options],
            cwd=ROOT,
            env=environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        ) as session:
            while patience and session.poll() is None and not os.path.getsize(log.name):
                time.sleep(0.1)
            with suppress(subprocess.TimeoutExpired):
                session.wait(patience)
            seconds, status = time.perf_counter() - start, session.poll()
            with suppress(ProcessLookupError):
                os.killpg(session.pid, signal.SIGKILL)
        timing = Timing(seconds, [(float(at), name) for at, name in map(str.split, log)])
        if not patience and (status != 0 or len(timing.times_of("passed")) != tests):
            output.seek(0)
            raise RuntimeError(f"{subject} did not pass {tests} tests:\n{output.read()}")
    if not timing.times_of("finished"):
        timing.events.append((time.time(), "hang" if status is None else f"exit({status})"))
    return timing
