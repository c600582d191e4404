"""`deadlock`: calls that are proved never to complete."""

from collections.abc import Iterable, Sequence

from rankwise.verdict.meeting import Arrival, Meeting, Need
from rankwise.verdict.stuck import Standstill
from rankwise.verdict.text import fold, labelled_rows, name_ranks, paragraphs, table
from rankwise.verdict.verdicts import parts
from rankwise.verdict.verdicts.verdict import Ranks, Verdict, on_calls


def abandoned(ranks: Ranks, needs: dict[Meeting, Need], gone: Iterable[int]) -> Verdict:
    """Calls that can never be matched, because the ranks they need have finished."""
    arrivals = [each for meeting in needs for each in meeting.arrivals.values()]
    oldest: dict[int, Arrival] = {}
    for arrival in sorted(arrivals, key=lambda each: each.ticket):
        oldest.setdefault(arrival.rank, arrival)
    needed = {rank for need in needs.values() for rank in need.ranks}
    # Nobody is needed by a receive from any source in a group of one.
    blamed = tuple(sorted(needed.intersection(gone) or oldest))
    rows = labelled_rows(fold((rank, parts.call_cells(each)) for rank, each in oldest.items()))
    idle = [rank for rank in blamed if rank not in oldest]
    if idle:
        rows.append((name_ranks(idle), "finished"))
    cause = f"{name_ranks(blamed)} finished without joining {_title(next(iter(needs)))}"
    body = paragraphs("\n".join(table(rows)), parts.while_handling(oldest.values()))
    return on_calls("deadlock", ranks, oldest.values(), blamed, cause, body)


def cycle(ranks: Ranks, standstill: Standstill) -> Verdict:
    """Ranks that wait for each other."""
    blamed = tuple(standstill.in_cycles())
    arrivals = [meeting.arrivals[rank] for rank, meeting in standstill.waits.items()]
    verb = "wait for each other" if len(blamed) > 1 else "waits for itself"
    body = paragraphs(parts.who_waits(standstill), parts.while_handling(arrivals))
    return on_calls("deadlock", ranks, arrivals, blamed, f"{name_ranks(blamed)} {verb}", body)


def ring(ranks: Ranks, fences: Sequence[tuple[int, Meeting]]) -> Verdict:
    """Calls on CUDA streams, each of which can start only when the next is done."""
    arrivals = [meeting.arrivals[rank] for rank, meeting in fences]
    rows = ((each.rank, (f"in {each.entered.group}", *parts.call_cells(each))) for each in arrivals)
    blamed = tuple(sorted({arrival.rank for arrival in arrivals}))
    cause = f"the CUDA streams of {name_ranks(blamed)} wait for each other"
    return on_calls("deadlock", ranks, arrivals, blamed, cause, parts.rank_table(rows))


def _title(meeting: Meeting) -> str:
    if meeting.is_message:
        return f"a {meeting.first.signature.op} in {meeting.group}"
    if meeting.is_collective:
        return f"collective #{meeting.position} of {meeting.group}"
    return f"the making of {meeting.group}"
