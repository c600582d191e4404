"""Runs pytest on a sample, as a user would: in a process and a folder of its own.

A new interpreter takes seconds to import torch, so a session is forked from one that has done so.
Pass `cold=True` where the test is about starting up, imports or coverage.
"""

import functools
import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from suites.harness.warm_python import WarmPython

SAMPLES = Path(__file__).parent / "samples"
ROOT = Path(__file__).parents[2]
PYTEST = [sys.executable, "-m", "pytest"]
BACKENDS = ["gloo", "threads"]
# Without bytecode, every session would compile both packages again.
_INHERITED_NOT = ("PYTEST_", "COV_CORE_", "EXPECTTEST_", "CI", "PYTHONDONTWRITEBYTECODE")
_TIMEOUT = 600


@dataclass
class Result:
    """One item's reports, merged."""

    reports: list = field(default_factory=list)

    @property
    def outcome(self):
        """As pytest's summary would count it. Of a rerun test, the last attempt."""
        start = max(i for i, report in enumerate(self.reports) if report["when"] == "setup")
        words = []
        for report in self.reports[start:]:
            when, outcome = report["when"], report["outcome"]
            if report["xfail"]:
                words.append("xfailed" if outcome == "skipped" else "xpassed")
            elif outcome == "failed" and when in ("setup", "teardown"):
                words.append(f"{when} error")
            elif when == "call" or (outcome == "skipped" and when != "subtest"):
                words.append(outcome)
        return ", ".join(words)

    @property
    def text(self):
        return "\n".join(report["text"] for report in self.reports if report["text"])

    @property
    def properties(self):
        return self.reports[-1]["properties"]

    @property
    def verdict(self):
        return self.properties.get("rank_failure"), self.properties.get("rank_blamed")

    @property
    def sections(self):
        return self.reports[-1]["sections"]


@dataclass
class Session:
    folder: Path
    status: int
    output: str
    results: dict

    def __getitem__(self, name):
        assert name in self.results, self.output
        return self.results[name]

    @property
    def outcomes(self):
        return {name: result.outcome for name, result in self.results.items()}


def lay_out(folder, *samples):
    """Copy samples in as test files."""
    for sample in samples:
        shutil.copy(SAMPLES / f"{sample}.py", folder / f"test_{sample}.py")
    return folder


def environment(folder, **extra):
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_INHERITED_NOT) and name != "OMP_NUM_THREADS"
    }
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        **inherited,
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTEST_PLUGINS": "suites.harness.recorder",
        "PYTEST_DEBUG_TEMPROOT": str(folder),
        "RECORDED_REPORTS": str(folder / "reports.jsonl"),
        "COLUMNS": "100",
        **extra,
    }


def read_results(folder):
    results = {}
    if (file := folder / "reports.jsonl").exists():
        for report in map(json.loads, file.read_text().splitlines()):
            results.setdefault(report["name"], Result()).reports.append(report)
        file.unlink()
    return results


@functools.cache
def _warm_python():
    return WarmPython(environment(ROOT))


def run_pytest(folder, *arguments, cold=False, **variables):
    wanted = environment(folder, **variables)
    if not cold and _warm_python().can_run_in(wanted):
        status, output = _warm_python().run("pytest", arguments, folder, wanted, _TIMEOUT)
        return Session(folder, status, output, read_results(folder))
    finished = subprocess.run(
        [*PYTEST, *arguments],
        cwd=folder,
        env=wanted,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        timeout=_TIMEOUT,
    )
    return Session(folder, finished.returncode, finished.stdout, read_results(folder))


def run_sample(factory, sample, *arguments, **variables):
    return run_pytest(lay_out(factory.mktemp(sample), sample), *arguments, **variables)


def paste(folder, command):
    """Run a reproduce command."""
    program, *arguments = shlex.split(command)
    assert program == "pytest"
    return run_pytest(folder, *arguments)
