"""`--rank-attach`: one session across the processes that torchrun launched.

This module is a pytest plugin. Every process collects the tests. That of rank 0 then runs the
session, and the others only lend it a rank for each test.
"""

from dataclasses import replace

import pytest

from rankwise.launch.attached.launched import LaunchedProcess, NotLaunched, this_process
from rankwise.plugin import options
from rankwise.plugin.planning import deselect


def pytest_configure(config: pytest.Config) -> None:
    try:
        process = this_process()
    except NotLaunched as error:
        raise pytest.UsageError(
            f"--rank-attach works only under torchrun, and {error}. Drop the option, or run: "
            "torchrun --standalone --nproc-per-node=2 -m pytest --rank-attach"
        ) from None
    refusal = _refusal(config, process)
    chosen = config.stash[options.KEY]
    # The limit guards one machine against a slip, and these processes exist already.
    most = max(chosen.most_processes, process.size)
    only_size = range(process.size, process.size + 1)
    config.stash[options.KEY] = replace(
        chosen, size_ranges=(only_size,), most_processes=most, nodes=1
    )
    if config.pluginmanager.has_plugin("rankwise-clean"):
        return
    from rankwise.plugin.attach.follower import Follower
    from rankwise.plugin.attach.leader import Leader

    # A refusal waits until the processes have met, so that none is left waiting for another.
    config.option.dist, config.option.tx = "no", []
    role = Follower if process.rank else Leader
    config.pluginmanager.register(role(config, process, refusal), "rankwise-attached")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    deselect(config, items, lambda _, plan: plan.backend.shares_process or plan.nodes > 1)


def _refusal(config: pytest.Config, process: LaunchedProcess) -> str:
    chosen = config.stash[options.KEY]
    if config.getoption("tx", None):
        return (
            "--rank-attach cannot be used with -n: each launched process runs one rank of one test "
            "at a time. Drop -n, or add -n 0."
        )
    if chosen.adopt:
        return (
            "--rank-attach cannot be used with --rank-adopt: torch's test cases choose their own "
            "size and meet in a local file. Run them without torchrun."
        )
    if chosen.nodes > 1 and config.getoption("rank_nodes"):
        return (
            "--rank-attach cannot be used with --rank-nodes: the ranks are on torchrun's real "
            "machines. Drop --rank-nodes, and give torchrun --nnodes."
        )
    named_one = any(backend.shares_process for backend in chosen.backends or ())
    if named_one or all(backend.shares_process for backend in chosen.default_backends):
        return (
            "--rank-attach cannot use the threads backend, whose ranks share one process. "
            "Pass --rank-backend=gloo or nccl, or run without torchrun."
        )
    given = config.getoption("ranks")
    if given and process.size not in (chosen.sizes or ()):
        return (
            f"--ranks={given} leaves out {process.size}, the number of processes that torchrun "
            "launched, and --rank-attach runs tests at no other size. Drop --ranks."
        )
    return ""
