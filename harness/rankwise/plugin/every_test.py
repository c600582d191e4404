"""`--rank-all`: runs a suite that was written for `torchrun -m pytest`."""

from contextlib import suppress
from typing import Any, NoReturn

import pytest

from rankwise.backends import DEFAULT_BACKEND
from rankwise.launch import settings
from rankwise.launch.options import OPTIONS, Options
from rankwise.launch.settings import RankRequest, SettingError
from rankwise.plugin import import_reads, ini, options


def prepare_early(config: pytest.Config) -> None:
    """Before the first conftest, when pytest has not yet read the options in earnest."""
    wanted = {name: OPTIONS[name] for name in ("all", "size_ranges", "nodes", "attach")}
    texts = ini.values_of(config, [option.key for option in wanted.values()])
    texts |= {key: str(value) for key, value in vars(config.known_args_namespace).items() if value}
    with suppress(SettingError):  # it is reported when they are read again
        given = {name: each for name, each in wanted.items() if each.key in texts}
        values: dict[str, Any] = {
            name: each.value_of(texts[each.key]) for name, each in given.items()
        }
        prepare(config, Options(**values))


def prepare(config: pytest.Config, chosen: Options) -> None:
    """Have this process look like rank 0, as such suites skip or fail without its variables."""
    if not chosen.all:
        return
    import_reads.watch(config).on_rendezvous = _refuse_early_group
    if chosen.attach or config.pluginmanager.has_plugin("rankwise-clean"):
        return  # it has a real rank's environment, or inherits this one
    from rankwise.rank.environment import torchrun_variables
    from rankwise.rank.messages import Layout, Placement

    size = max((sizes[-1] for sizes in chosen.size_ranges), default=settings.DEFAULT_SIZE)
    layout = Layout(size, DEFAULT_BACKEND, "cpu", nodes=min(chosen.nodes, size))
    environment = pytest.MonkeyPatch()
    config.add_cleanup(environment.undo)
    for name, value in torchrun_variables(Placement(layout, 0, None, (), {}), 0).items():
        environment.setenv(name, value)
    for name in ("MASTER_ADDR", "MASTER_PORT"):
        environment.delenv(name, raising=False)


def request_for_unmarked(config: pytest.Config) -> RankRequest:
    start = "spawn" if why_spawned(config) else None
    return settings.read_request([], {"init": False, "start": start})


def why_spawned(config: pytest.Config) -> str:
    """A suite that takes its rank on import would have every forked rank join as rank 0."""
    chosen = config.stash[options.KEY]
    on_threads = any(backend.shares_process for backend in chosen.default_backends)
    line = config.stash[import_reads.KEY].in_users_code
    if not (chosen.all and line) or chosen.start or chosen.attach or on_threads:
        return ""
    return (
        f"--rank-all started new interpreters, which is slower, as {line.place} reads a rank's "
        "variable on import. If no test needs its own rank's value, pass --rank-start=fork."
    )


def _refuse_early_group() -> NoReturn:
    raise pytest.UsageError(
        "--rank-all cannot run a suite that calls init_process_group before its first test, as no "
        "rank exists then. Move that call into a fixture with scope='session' and autouse=True."
    )
