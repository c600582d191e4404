"""`--rank-virtual-gpus`: installs them, and marks the run so that none takes it for real."""

import pytest

from rankwise.launch.options import OPTIONS
from rankwise.launch.settings import SettingError
from rankwise.plugin import ini
from rankwise.support import Unsupported
from rankwise.verdict.text import count

_OPTION = OPTIONS["virtual_gpus"]


def install_before_conftests(config: pytest.Config) -> None:
    """pytest has parsed the options that it knows by now, but has not filed them."""
    early = config.known_args_namespace
    text = getattr(early, _OPTION.key, None)
    if text is None:
        overrides = getattr(early, "override_ini", None) or ()
        text = ini.values_of(config, [_OPTION.key], overrides).get(_OPTION.key, "0")
    try:
        number = _OPTION.value_of(text)
    except SettingError:
        return  # It is reported with the other options.
    if number and isinstance(number, int) and not getattr(early, "rank_require_devices", False):
        install(number)


def install(number: int) -> None:
    from rankwise.rank import virtual_gpus

    try:
        virtual_gpus.install(number)
    except (RuntimeError, Unsupported) as error:
        raise pytest.UsageError(f"{_OPTION.flag}={number}: {error}") from None


class Marking:
    """A pytest plugin."""

    def __init__(self, number: int) -> None:
        self._words = f"{count(number, 'virtual GPU')} on each machine"

    def pytest_report_header(self) -> str:
        return f"rankwise: virtual GPUs stand in for cuda and nccl ({self._words})"

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        item.user_properties.append(("rank_gpus", "virtual"))

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        terminalreporter.line("rankwise: this run used virtual GPUs, and no real one.", yellow=True)
