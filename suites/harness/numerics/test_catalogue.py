"""`compare` locates each planted bug, and names its cause."""

import functools
import os
import re
from dataclasses import replace

import pytest

import rankwise
from suites.harness.numerics.catalogue import BUGS
from suites.harness.numerics.programs import Program

# A bug is hardest to see in bfloat16.
PRECISIONS = ["float32", "bfloat16"] if os.environ.get("RANKWISE_SOAK") else ["bfloat16"]


def report_of(name, precision):
    bug = BUGS[name]
    program = Program(replace(bug.plan, precision=precision))
    bug.plant(program)
    try:
        program.run()
    except AssertionError as error:
        return str(error)
    return "it passed"


def reports_at(size):
    names = [name for name, bug in BUGS.items() if bug.plan.ranks == size]
    return {(name, each): report_of(name, each) for name in names for each in PRECISIONS}


@functools.cache
def launched(size):
    """A launch costs more than a bug does, so all that need this many ranks share one."""
    return rankwise.run(reports_at, size, ranks=size, backend="threads", timeout=600)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", BUGS)
def test_is_located(name, precision):
    bug = BUGS[name]
    report, *others = (reports[name, precision] for reports in launched(bug.plan.ranks))
    headline = f"the model first differs from the reference at {bug.place}"
    assert re.fullmatch(headline, report.splitlines()[0]), report
    assert re.search(bug.cause, report), report
    assert f"for {precision}" in report
    assert set(others) == {report}
