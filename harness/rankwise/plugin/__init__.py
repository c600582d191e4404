"""The pytest plugin: the only layer that imports pytest.

Every session loads this module, so whatever only ranked tests need is imported when one is found.
"""

import os
from collections.abc import Generator

import pytest

from rankwise.plugin import collection, options
from rankwise.plugin.pytest_process.summary import Summary
from rankwise.plugin.rank_process import fixtures


def pytest_addoption(parser: pytest.Parser) -> None:
    options.declare(parser)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "ranks(*sizes, backend=None, device=None, timeout=None, only=False, check=True): "
        "run the test on this many torch.distributed ranks, once for each size and backend.",
    )
    chosen = config.stash[options.KEY] = options.read(config)
    if chosen.device == "cuda" or any(each.needs_own_gpus for each in chosen.default_backends):
        # Else a `skipif(not torch.cuda.is_available())` starts CUDA, and nothing can be forked.
        os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    config.pluginmanager.register(collection, "rankwise-collection")
    config.pluginmanager.register(fixtures, "rankwise-fixtures")
    config.pluginmanager.register(Summary(), "rankwise-summary")
    if chosen.adopt:
        config.pluginmanager.import_plugin("rankwise.plugin.adopt")
    if chosen.attach:
        config.pluginmanager.import_plugin("rankwise.plugin.attach")
    if os.environ.get("EXPECTTEST_ACCEPT"):
        from rankwise.plugin.pytest_process.accepting import Accepting

        config.pluginmanager.register(Accepting(config), "rankwise-accepting")


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session: pytest.Session) -> Generator[None, object, object]:
    config = session.config
    taken_over = config.stash[options.KEY].attach or config.pluginmanager.has_plugin(
        "rankwise-clean"
    )
    if taken_over or config.option.collectonly or not any(map(collection.plan_of, session.items)):
        return (yield)
    from rankwise.plugin.pytest_process.session import RankedSession

    with RankedSession(session):
        return (yield)
