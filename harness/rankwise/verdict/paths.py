"""Compares where in their code the ranks made calls that otherwise agree."""

import os
from collections.abc import Iterable
from dataclasses import replace

from rankwise.verdict.events import Entered, SourceLine
from rankwise.verdict.meeting import Meeting
from rankwise.verdict.signature import Group
from rankwise.verdict.text import fold

# The ops in which every rank plays the same part, and so has no reason for a line of its own.
_SYMMETRIC = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")


def is_symmetric(entered: Entered) -> bool:
    return entered.signature.op.startswith(_SYMMETRIC)


def mark_of(lines: Iterable[SourceLine]) -> tuple[tuple[str, int], ...]:
    """What is compared of some lines. Machines may keep the same file in different folders."""
    return tuple((os.path.basename(line.path), line.number) for line in lines)


def crossed_sides(meeting: Meeting) -> list[list[int]]:
    """The ranks, grouped by the module and the lines that a strict check holds them to."""
    sayings = []
    for rank, arrival in meeting.checked.items():
        provenance = arrival.entered.provenance
        if provenance is not None and provenance.lines is not None:
            sayings.append((rank, (provenance.module, mark_of(provenance.lines))))
    return list(fold(sayings).values())


def is_crossed(meeting: Meeting) -> bool:
    """Whether a complete collective joins calls that came from different places."""
    entered = meeting.first.entered
    if entered.provenance is None or not is_symmetric(entered):
        return False
    return len(crossed_sides(meeting)) > 1


def is_only_crossed(meeting: Meeting) -> bool:
    """Whether a disputed call has no plainer fault."""
    if not (meeting.is_collective and meeting.complete and is_crossed(meeting)):
        return False
    return not (any(map(meeting.objects_to, meeting.arrivals.values())) or meeting.has_conflicts())


class Partings:
    """Keeps, for each group, the first collective that its ranks made from different lines.

    It agreed, so it is no fault by itself. But a rank that skips a call is out of step from there
    on, and is found out only much later.
    """

    def __init__(self) -> None:
        self._first: dict[Group, Meeting] = {}

    def note(self, meeting: Meeting) -> None:
        """Take a collective that has agreed."""
        site = meeting.first.entered.site
        for arrival in meeting.arrivals.values():
            if arrival.entered.site != site:
                break
        else:
            return
        checked = [arrival.entered.site for arrival in meeting.checked.values()]
        if len(set(mark_of(checked))) > 1:
            kept = replace(meeting, arrivals=meeting.checked)  # a copy, as calls may be withdrawn
            known = self._first.get(meeting.group, kept)
            self._first[meeting.group] = min(known, kept, key=_interest)

    def first(self, before: Meeting | None = None) -> Meeting | None:
        """News of later calls may have come by the time that one is found at fault."""
        earlier = [each for each in self._first.values() if not _follows(each, before)]
        return min(earlier, key=_interest, default=None)


def _interest(meeting: Meeting) -> tuple[bool, int, str]:
    """A root often has a line of its own, so such a call counts only for want of another."""
    ticket = min(arrival.ticket for arrival in meeting.arrivals.values())
    return not is_symmetric(meeting.first.entered), ticket, meeting.group.name


def _follows(meeting: Meeting, other: Meeting | None) -> bool:
    if other is None:
        return False
    ranks = meeting.arrivals.keys() & other.arrivals.keys()
    return any(meeting.arrivals[rank].ticket > other.arrivals[rank].ticket for rank in ranks)
