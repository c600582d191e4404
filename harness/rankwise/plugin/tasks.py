"""What the pytest process and a rank say to each other about an item."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import pytest

Address = tuple[str, ...]


def address_of(item: pytest.Item) -> Address:
    """Finds the item in any process that collected its file, whatever else that collected."""
    names: list[str] = []
    for node in reversed(item.listchain()):
        if isinstance(node, pytest.File | pytest.Session):
            break
        names.insert(0, node.name)
    return str(item.path), *names


@dataclass(frozen=True)
class RunItem:
    """The task of running an item's three phases."""

    item: Address
    location: tuple[str, int | None, str]  # the item's, which each rank would look for in its file
    folder: Path | None  # the start of the names of this run's temporary folders
    keep_for: Address | None = None  # the next item, whose wider fixtures are kept
    once: dict[tuple[str, str], bytes] = field(default_factory=dict)
    no_shared_folder: str = ""  # why the ranks cannot share one, if they cannot


def shared_folder(start: Path) -> Path:
    return start.with_name(f"{start.name}-shared")


def own_folder(start: Path, rank: int) -> Path:
    return start.with_name(f"{start.name}-rank{rank}")


TASK = pytest.StashKey[RunItem]()  # in a rank, on the config: the task at hand


@dataclass(frozen=True)
class LeaveScopes:
    """For ranks that are kept: tear down the fixtures that this next item has no use for."""

    keep_for: Address | None


class SubtestEnded(NamedTuple):
    """From a rank: the packed report of one subtest."""

    description: str
    report: bytes


class Warned(NamedTuple):
    """From a rank: a warning for the session's summary."""

    message: str
    category: tuple[str, str]  # module and name
    file: str
    line: int
