"""This repository's own pytest option, `--mutant`."""

import pytest

from suites.mutants import catalogue


def pytest_addoption(parser):
    parser.addoption(
        "--mutant",
        choices=catalogue.NAMES,
        help="put a known bug back into shardwise, to see its regression case fail",
    )


def pytest_configure(config):
    # Patched here and not in a fixture, so that thread ranks, which share modules, all see the
    # bug from start to end.
    if name := config.getoption("mutant"):
        patch = pytest.MonkeyPatch()
        config.add_cleanup(patch.undo)
        catalogue.load(name).apply(patch)
