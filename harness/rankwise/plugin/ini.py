"""Reads ini keys as text, whatever type they were written in.

`getini` insists on one type for a key, and in TOML people write `ranks` as a number, a list or a
text. So TOML is read here, through public names only, as every session does this.
"""

import importlib
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import pytest


def values_of(
    config: pytest.Config, keys: Sequence[str], early: Sequence[str] = ()
) -> dict[str, str]:
    """The text of each of these keys that is set. `early` has `-o`s that are not filed yet."""
    overrides = {}
    for override in config.getoption("override_ini", None) or early:
        key, _, text = override.partition("=")
        overrides[key] = text
    if config.inipath and config.inipath.suffix == ".toml":
        in_file = _section_of_toml(config.inipath)
    else:
        in_file = {key: _from_ini_file(config, key) for key in keys if key not in overrides}
    given = {**in_file, **overrides}
    texts = {key: _as_text(given[key]) for key in keys if key in given}
    return {key: text for key, text in texts.items() if text}


def _section_of_toml(file: Path) -> Mapping[str, object]:
    # On Python 3.10 pytest depends on tomli.
    toml = importlib.import_module("tomllib" if sys.version_info >= (3, 11) else "tomli")
    document = toml.loads(file.read_text(encoding="utf-8"))
    if file.name in ("pytest.toml", ".pytest.toml"):
        return dict(document.get("pytest", {}))
    section = document.get("tool", {}).get("pytest", {})
    return dict(section.get("ini_options", section))


def _from_ini_file(config: pytest.Config, key: str) -> object:
    try:
        return config.getini(key)
    except (ValueError, pytest.UsageError) as error:  # only a switch is converted
        raise pytest.UsageError(f"the ini key {key}: {error}. Use true or false.") from None


def _as_text(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
