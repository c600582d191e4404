"""The pytest plugin: the only layer that imports pytest.

Every session loads this module, so whatever only ranked tests need is imported when one is found.
`pytest_process/` and `rank_process/` hold what runs on one side alone.
"""

import os
from collections.abc import Generator

import pytest

from rankwise.launch.settings import ARGUMENTS
from rankwise.plugin import collection, every_test, import_reads, options, virtual_gpus
from rankwise.plugin.other_plugins.syrupy import KeepSnapshots
from rankwise.plugin.planning import plan_of
from rankwise.plugin.pytest_process.summary import Summary
from rankwise.plugin.rank_process import fixtures
from rankwise.support import Unsupported, relying_on


def pytest_addoption(parser: pytest.Parser) -> None:
    options.declare(parser)


@pytest.hookimpl(wrapper=True, tryfirst=True)  # before pytest captures the line about compiling
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, object, object]:
    # Else a `skipif(not torch.cuda.is_available())` starts CUDA, and nothing can be forked. A
    # conftest may ask, and only a marker may say that ranks will use GPUs.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    virtual_gpus.install_before_conftests(early_config)
    return (yield)


@pytest.hookimpl(wrapper=True, specname="pytest_load_initial_conftests")
def pytest_prepare_for_imports(early_config: pytest.Config) -> Generator[None, object, object]:
    import_reads.watch(early_config)
    every_test.prepare_early(early_config)
    return (yield)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"ranks(*sizes, {'=..., '.join(ARGUMENTS)}=...): "
        "run the test on this many torch.distributed ranks, once for each size and backend.",
    )
    chosen = options.read(config)
    config.stash[options.KEY] = chosen
    import_reads.watch(config)
    every_test.prepare(config, chosen)
    if chosen.virtual_gpus:
        virtual_gpus.install(chosen.virtual_gpus)  # in case a conftest has loaded this plugin
        config.pluginmanager.register(virtual_gpus.Marking(chosen.virtual_gpus), "rankwise-virtual")
    config.pluginmanager.register(collection, "rankwise-collection")
    config.pluginmanager.register(fixtures, "rankwise-fixtures")
    config.pluginmanager.register(Summary(), "rankwise-summary")
    if config.getoption("update_snapshots", False):
        config.pluginmanager.register(KeepSnapshots(config), "rankwise-syrupy")
    if chosen.adopt:
        _load(config, "rankwise.plugin.adopt", "--rank-adopt")
    if chosen.attach:
        _load(config, "rankwise.plugin.attach", "--rank-attach")
    if os.environ.get("EXPECTTEST_ACCEPT"):
        from rankwise.plugin.pytest_process.accepting import Accepting

        config.pluginmanager.register(Accepting(config), "rankwise-accepting")


def _load(config: pytest.Config, plugin: str, feature: str) -> None:
    try:
        with relying_on("pytest", feature):
            config.pluginmanager.import_plugin(plugin)
    except Unsupported as error:
        raise pytest.UsageError(str(error)) from None


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session: pytest.Session) -> Generator[None, object, object]:
    config = session.config
    import_reads.watch(config).stop()
    # An attached session and a clean interpreter each have a loop of their own.
    if config.stash[options.KEY].attach or config.pluginmanager.has_plugin("rankwise-clean"):
        return (yield)
    # Before pytest 8, the session of xdist's controller has no items.
    ranked = next(filter(plan_of, getattr(session, "items", ())), None)
    if ranked is None or config.option.collectonly:
        return (yield)
    try:
        with relying_on("pytest", "ranked tests"):
            from rankwise.plugin import pytest_internals

            pytest_internals.require(ranked)
        with relying_on("torch", "ranked tests"):
            from rankwise.plugin.pytest_process.session import RankedSession
    except Unsupported as error:
        config.stash[collection.UNSUPPORTED] = str(error)
        return (yield)
    with RankedSession(session):
        return (yield)
