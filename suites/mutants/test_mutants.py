"""Each mutant fails its case at the stated rank counts and no others, where it is meant to."""

import re

import pytest

from suites.harness.sessions import BACKENDS, ROOT, run_pytest
from suites.mutants import catalogue


@pytest.mark.parametrize("name", catalogue.NAMES)
def test_the_case_catches_the_mutant(name, tmp_path):
    mutant = catalogue.load(name)
    case = ROOT / "suites" / "regressions" / mutant.CASE
    options = [f"--mutant={name}", "--ranks=1-4", f"--rank-backend={','.join(BACKENDS)}"]
    # Compiling takes each fresh rank seconds, and the eager casts catch the same bug.
    quick = ["--rank-reuse", "--tb=short", "-p", "no:cacheprovider", "-k", "not compiled"]
    session = run_pytest(tmp_path, str(case), *options, *quick)
    failing = {backend: set() for backend in BACKENDS}
    for test, result in session.results.items():
        backend, size = re.search(r"(\w+)-(\d+)ranks\]$", test).groups()
        if result.outcome != "passed":
            failing[backend].add(int(size))
            assert result.outcome == "failed", result.text
            assert result.verdict[0] in mutant.KINDS, result.text
            assert any(text in result.text for text in mutant.CAUGHT_BY), result.text
            assert f"--mutant={name}" in result.properties["rank_reproduce"]
    assert failing == {backend: set(mutant.FAILS_AT) for backend in BACKENDS}, session.output
