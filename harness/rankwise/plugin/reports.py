"""Carries pytest's reports out of the ranks, and turns a verdict into one."""

import pickle
from collections.abc import Container
from typing import Any

import pytest

from rankwise.verdict.text import name_ranks, paragraphs
from rankwise.verdict.verdicts import Verdict

Packed = dict[str, Any]

# What a phase's report takes from its item, which the pytest process has as well.
OF_THE_ITEM = frozenset({"nodeid", "location", "keywords", "when", "$report_type"})


def pack(config: pytest.Config, report: pytest.TestReport, without: Container[str] = ()) -> bytes:
    """The report as builtins only, which is all that xdist can send on."""
    data = config.hook.pytest_report_to_serializable(config=config, report=report)
    return pickle.dumps({key: _plain(value) for key, value in data.items() if key not in without})


def unpack(payload: object) -> Packed | None:
    return pickle.loads(payload) if isinstance(payload, bytes) else None


def restore(config: pytest.Config, data: Packed) -> pytest.TestReport:
    report: pytest.TestReport = config.hook.pytest_report_from_serializable(
        config=config, data=data
    )
    return report


def brief(report: pytest.TestReport) -> str:
    """The exception, or the reason for the skip."""
    longrepr = report.longrepr
    if isinstance(longrepr, tuple):
        return longrepr[2].removeprefix("Skipped: ")
    missing_fixture = getattr(longrepr, "errorstring", None)
    if missing_fixture:
        return str(missing_fixture)
    crash = getattr(longrepr, "reprcrash", None)
    return str(crash.message if crash else longrepr or "")


def describe_failure(item: pytest.Item, verdict: Verdict, closing: str) -> Packed:
    """A `longrepr`, serialised: for an error, the blamed rank's own, with the cause above it."""
    lead = unpack(verdict.lead.payload) if verdict.lead else None
    longrepr = lead["longrepr"] if lead else None
    if isinstance(longrepr, dict) and longrepr["reprcrash"]:
        name_ranks_in(longrepr, name_ranks(verdict.blamed), verdict.headline)
        longrepr["sections"] = [
            *longrepr["sections"],
            ("ranks", paragraphs(verdict.body, closing), "-"),
        ]
        return longrepr
    path, line, _ = item.location
    return {
        "reprcrash": {"path": path, "lineno": (line or 0) + 1, "message": verdict.headline},
        "reprtraceback": {
            "reprentries": [_text_entry(paragraphs(str(verdict), closing))],
            "extraline": None,
            "style": "native",
        },
        "sections": [],
        "chain": None,
    }


def name_ranks_in(longrepr: Packed, ranks: str, headline: str) -> None:
    """Put the headline above a serialised traceback, and the ranks before its one-line summary."""
    crash = longrepr["reprcrash"]
    chain = longrepr["chain"] or [(longrepr["reprtraceback"], crash, None)]
    first_traceback, last_crash = chain[0][0], chain[-1][1]
    first_traceback["reprentries"].insert(0, _text_entry(headline))
    for each in [crash] if last_crash is crash else [crash, last_crash]:
        if each:
            each["message"] = f"{ranks}: {each['message']}"


def _text_entry(text: str) -> Packed:
    return {"type": "ReprEntryNative", "data": {"lines": [text + "\n"]}}


def _plain(value: object) -> object:
    if value is None or type(value) in (bool, int, float, bytes):
        return value
    if type(value) is str and value.isascii():
        return value
    if isinstance(value, dict):
        return {_plain(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return str(value).encode(errors="backslashreplace").decode()
