"""Each mutant fails its case at the stated rank counts and no others, where it is meant to.

A failure costs fresh ranks. So the whole case runs once, and only the first test that catches the
mutant, in each form, runs on every backend and rank count. With RANKWISE_SOAK set, the whole case
does.
"""

import itertools
import os
import re

import pytest

from suites.harness.sessions import BACKENDS, ROOT, run_pytest
from suites.mutants import catalogue
from suites.regressions.forms import FORMS

LAYOUT = re.compile(r"(\w+)-(\d+)ranks\]$")
SIZES = (1, 2, 3, 4)


def run_mutated(folder, name, tests, backends, sizes):
    """Return the session, once each failure in it is known to be of the intended kind."""
    mutant = catalogue.load(name)
    layouts = [f"--ranks={','.join(map(str, sizes))}", f"--rank-backend={','.join(backends)}"]
    # Compiling takes each fresh rank seconds, and the eager casts catch the same bug.
    quick = ["--rank-reuse", "--tb=native", "-p", "no:cacheprovider", "-k", "not compiled"]
    own = [f"--mutant={name}", *getattr(mutant, "OPTIONS", ())]
    session = run_pytest(folder, *tests, *own, *layouts, *quick)
    for result in failures(session).values():
        assert result.outcome == "failed", result.text
        assert result.verdict[0] in mutant.KINDS, result.text
        assert any(text in result.text for text in mutant.CAUGHT_BY), result.text
        assert f"--mutant={name}" in result.properties["rank_reproduce"]
    return session


def failures(session):
    return {test: result for test, result in session.results.items() if result.outcome != "passed"}


def form_of(test):
    """The form of `shard_module` that a test runs in, if its case has forms."""
    return next((word for word in re.split(r"[\[-]", test) if word in FORMS), None)


@pytest.mark.parametrize("name", catalogue.NAMES)
def test_the_case_catches_the_mutant(name, tmp_path):
    mutant = catalogue.load(name)
    case = str(ROOT / "suites" / "regressions" / mutant.CASE)
    tests, backends = [case], getattr(mutant, "BACKENDS", BACKENDS)
    if not os.environ.get("RANKWISE_SOAK"):
        whole = run_mutated(tmp_path, name, tests, backends[-1:], [min(mutant.FAILS_AT)])
        assert failures(whole), whole.output
        stems = {form_of(test): LAYOUT.sub("", test) for test in reversed(failures(whole))}
        assert stems.keys() == set(map(form_of, whole.results)), whole.output
        tests = [
            f"{case}::{stem}{backend}-{size}ranks]"
            for stem, backend, size in itertools.product(stems.values(), backends, SIZES)
        ]
    session = run_mutated(tmp_path, name, tests, backends, SIZES)
    kinds = list(itertools.product(backends, set(map(form_of, session.results))))
    failing = {kind: set() for kind in kinds}
    for test in failures(session):
        backend, size = LAYOUT.search(test).groups()
        failing[backend, form_of(test)].add(int(size))
    assert failing == {kind: set(mutant.FAILS_AT) for kind in kinds}, session.output
