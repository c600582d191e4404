"""`--pdb` on a ranked test: the prompt opens in the rank that is at fault."""

from collections.abc import Sequence

import pytest

from rankwise.launch.attempt import Attempt
from rankwise.plugin import pytest_internals


def debug_failure(
    config: pytest.Config, attempt: Attempt, report: pytest.TestReport, blamed: Sequence[int]
) -> None:
    writer = config.get_terminal_writer()
    writer.line()
    for title, text in report.sections:
        writer.sep(">", title)
        writer.line(text.rstrip("\n"))
    writer.sep(">", "traceback")
    report.toterminal(writer)
    rank = attempt.rank_to_debug(blamed)
    if rank is None:
        writer.sep(">", "no rank is left to debug")
        return
    writer.sep(">", f"entering PDB in rank {rank}")
    pytest_internals.mark_as_debugged(report)
    if attempt.debug(rank):
        pytest.exit("Quitting debugger")
