"""pytest-randomly seeds `random` and numpy at each phase, with one seed for every rank."""

import random
from collections.abc import Callable

import numpy
import pytest
import torch

from rankwise.rank.context import this_rank


def vary_seeds_by_rank(config: pytest.Config) -> None:
    """In a rank, if the plugin is there and seeds tests."""
    plugins = config.pluginmanager
    if not config.getoption("randomly_reset_seed", False):
        return
    randomly = plugins.get_plugin("randomly") or plugins.get_plugin("pytest_randomly")
    if randomly:
        plugins.unregister(randomly)
        plugins.register(_SeedsByRank(randomly), "rankwise-randomly")


class _SeedsByRank:
    """Stands in for pytest-randomly, as no hook can be placed between its own and pytest's."""

    def __init__(self, randomly: object) -> None:
        self._randomly = randomly

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._reseed("pytest_runtest_setup", item)

    def pytest_runtest_call(self, item: pytest.Item) -> None:
        self._reseed("pytest_runtest_call", item)

    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        self._reseed("pytest_runtest_teardown", item)

    def _reseed(self, hook_name: str, item: pytest.Item) -> None:
        hook: Callable[[pytest.Item], None] = getattr(self._randomly, hook_name)
        torch_seed = torch.initial_seed()
        hook(item)
        rank = this_rank("a ranked test")
        random.seed(f"{random.getrandbits(64)}/{rank.seed}/{rank.number}")
        numpy.random.seed(random.getrandbits(32))
        # It seeds torch only if a package asks it to. Else a fixture's `manual_seed` must stand.
        if torch.initial_seed() != torch_seed:
            torch.manual_seed(random.getrandbits(32))
