"""The parts that the reports of several kinds of failure have."""

from collections.abc import Collection, Iterable, Mapping

from rankwise.verdict.events import PhaseEnded, Stack
from rankwise.verdict.meeting import Arrival
from rankwise.verdict.stuck import Standstill
from rankwise.verdict.text import blocks, first_line, fold, labelled_rows, name_ranks, table
from rankwise.verdict.verdicts.verdict import Ranks

_MOST_STACK_LINES = 24


def call_cells(arrival: Arrival) -> tuple[str, ...]:
    """What was called, where, and that line's source."""
    return str(arrival.signature), *site_cells(arrival)


def site_cells(arrival: Arrival) -> tuple[str, ...]:
    return arrival.entered.site.place, arrival.entered.site.source


def rank_table(cells: Iterable[tuple[int, tuple[str, ...]]]) -> str:
    """A row for each rank, with equal rows folded into one."""
    return "\n".join(table(labelled_rows(fold(cells))))


def who_waits(standstill: Standstill, exclude: Collection[int] = ()) -> str:
    waits = {rank: meeting for rank, meeting in standstill.waits.items() if rank not in exclude}
    cells = []
    for meeting, waiters in fold(waits.items()).items():
        awaited = standstill.awaited(waiters[0])
        where = "" if meeting.group.default else f" in {meeting.group}"
        reason = f"waiting for {name_ranks(awaited)}{where}" if awaited else "waiting"
        cells += [(rank, (reason, *call_cells(meeting.arrivals[rank]))) for rank in waiters]
    return rank_table(cells)


def while_handling(arrivals: Iterable[Arrival]) -> str:
    """The exceptions that ranks had caught as they made these calls."""
    tracebacks = fold((arrival.rank, arrival.entered.handling) for arrival in arrivals)
    tracebacks.pop("", None)
    return blocks(tracebacks, "{} made that call while handling:")


def own_errors(ranks: Ranks) -> dict[int, PhaseEnded]:
    """The ranks' failures, less those that only say that another rank went away."""
    ends = {rank: progress.first_end("failed", "xfailed") for rank, progress in enumerate(ranks)}
    return {rank: end for rank, end in ends.items() if end and not end.lost_peer}


def tracebacks(errors: Mapping[int, PhaseEnded]) -> str:
    return blocks(fold((rank, end.traceback) for rank, end in errors.items()), "{} failed:")


def aftermath(ranks: Ranks, exclude: Collection[int] = ()) -> str:
    """One line for each thing that the cause went on to do to other ranks."""
    effects = []
    for rank, progress in enumerate(ranks):
        if rank in exclude:
            continue
        end = progress.first_end("failed", "xfailed")
        if progress.exited:
            effects.append((rank, (progress.exited.how,)))
        elif end and end.lost_peer:
            effects.append((rank, ("lost a peer",)))
        elif end:
            effects.append((rank, (f"failed: {first_line(end.summary, 100)}",)))
    return "\n".join(f"  then {' '.join(row)}" for row in labelled_rows(fold(effects)))


def stack_text(stack: Stack) -> str:
    lines = [f"{line.place} in {line.function}\n  {line.source}".rstrip() for line in stack]
    hidden, kept = len(lines) - _MOST_STACK_LINES, _MOST_STACK_LINES // 2
    if hidden > 0:
        lines[kept:-kept] = [f"... {hidden} more ..."]
    return "\n".join(lines)
