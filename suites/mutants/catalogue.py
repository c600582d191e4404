"""The mutants: each module in `bugs/` puts one bug back into shardwise, from outside.

A module is named after its mutant and defines:

CASE       the file in `suites/regressions/` that must catch it
FAILS_AT   the rank counts, from 1 to 4, at which that case must fail; at the others it must pass
KINDS      the verdicts that those failures may have
CAUGHT_BY  texts, one of which each failure's report holds: the assertions meant to catch it
apply      a function of a `pytest.MonkeyPatch`, called once in the pytest process

One that only some ranks can show also has BACKENDS, and the OPTIONS that they need.
"""

import importlib
from pathlib import Path

NAMES = sorted(
    path.stem.replace("_", "-") for path in (Path(__file__).parent / "bugs").glob("[a-z]*.py")
)


def load(name):
    return importlib.import_module(f"suites.mutants.bugs.{name.replace('-', '_')}")
