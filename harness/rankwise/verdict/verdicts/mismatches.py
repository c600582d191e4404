"""`mismatch`: ranks made different calls where they had to make the same."""

from collections import Counter
from itertools import chain, repeat

from rankwise.verdict.meeting import MAKING, Meeting
from rankwise.verdict.text import fold, labelled_rows, minority, name_ranks, paragraphs, table
from rankwise.verdict.verdicts import parts
from rankwise.verdict.verdicts.verdict import Ranks, Verdict, phase_at_fault


def mismatch(ranks: Ranks, meeting: Meeting, last_agreed: Meeting | None) -> Verdict:
    if meeting.position == MAKING:
        return _members_differ(ranks, meeting)
    arrivals = meeting.arrivals
    sides = fold((rank, arrival.signature.terms) for rank, arrival in arrivals.items())
    lines = _calls_table(meeting, underline=len(sides) > 1)
    if meeting.is_message:
        cause = f"a send and its receive disagree, in {meeting.group}"
        blamed = tuple(sorted(arrivals))
    else:
        cause = f"ranks disagree on collective #{meeting.position} of {meeting.group}"
        if len(sides) > 1:
            blamed = minority(sides.values())
        else:
            blamed, note = _blame_splits(meeting)
            lines.append(note)
        lines += _surroundings(meeting, last_agreed)
    errors = parts.own_errors(ranks)
    failed_before = {rank: end for rank, end in errors.items() if rank not in arrivals}
    body = paragraphs(
        "\n".join(lines),
        parts.while_handling(arrivals.values()),
        parts.tracebacks(failed_before),
        parts.aftermath(ranks, exclude=failed_before),
    )
    phase = phase_at_fault(ranks, (arrival.phase for arrival in arrivals.values()))
    return Verdict("mismatch", blamed, phase, cause, body)


def _members_differ(ranks: Ranks, making: Meeting) -> Verdict:
    arrivals = making.arrivals.values()
    sides = fold((each.rank, each.entered.group) for each in arrivals)
    rows = (
        (each.rank, (f"making {each.entered.group}", *parts.site_cells(each))) for each in arrivals
    )
    body = paragraphs(
        parts.rank_table(rows),
        "  Every rank must call new_group for every group, its own or not, in one order.",
        parts.aftermath(ranks),
    )
    cause = "ranks disagree on the members of a new group"
    phase = phase_at_fault(ranks, (each.phase for each in arrivals))
    return Verdict("mismatch", minority(sides.values()), phase, cause, body)


def _blame_splits(meeting: Meeting) -> tuple[tuple[int, ...], str]:
    """The ranks in most of an all-to-all's conflicts, and a line about the first conflict."""
    conflicts = list(meeting.split_conflicts())
    counts = Counter(rank for pair in conflicts for rank in pair)
    most = max(counts.values())
    blamed = tuple(sorted(rank for rank, count in counts.items() if count == most))
    sender, receiver = conflicts[0]
    return blamed, f"  what rank {sender} sends is not what rank {receiver} expects"


def _surroundings(meeting: Meeting, last_agreed: Meeting | None) -> list[str]:
    lines = []
    absent = set(meeting.group.members).difference(meeting.arrivals)
    if absent:
        lines.append(f"  not there yet: {name_ranks(absent)}")
    if last_agreed:
        lines.append(f"  last agreed: #{last_agreed.position} {last_agreed.first.signature}")
    return lines


def _calls_table(meeting: Meeting, underline: bool) -> list[str]:
    calls = fold((rank, parts.call_cells(arrival)) for rank, arrival in meeting.arrivals.items())
    rows = labelled_rows(calls)
    lines = table(rows)
    all_shown = len(rows[-1]) > 2
    carets = _carets(lines[-1], rows[-1][1], rows[0][1]) if underline and all_shown else ""
    return [*lines, carets] if carets else lines


def _carets(line: str, signature: str, other: str) -> str:
    """Underline the first word of a signature that differs from another's."""
    column = line.index(signature)
    for mine, theirs in zip(_words(signature), chain(_words(other), repeat("")), strict=False):
        column = line.index(mine, column)
        if mine != theirs:
            return " " * column + "^" * len(mine)
        column += len(mine)
    return ""


def _words(signature: str) -> list[str]:
    return signature.replace("[", " [").split()
