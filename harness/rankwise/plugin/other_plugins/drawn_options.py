"""Options whose plugin draws a value when none is given. Another session must be told it."""

import pytest

_FLAGS = {"randomly_seed": "--randomly-seed"}  # by the name under which the value is left


def drawn_options(config: pytest.Config) -> list[str]:
    values = {flag: config.getoption(name, None) for name, flag in _FLAGS.items()}
    return [f"{flag}={value}" for flag, value in values.items() if value is not None]
