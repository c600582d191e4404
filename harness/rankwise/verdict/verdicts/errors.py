"""`error` and `crash`: a rank raised, or its process ended."""

from collections.abc import Collection, Iterable, Mapping

from rankwise.verdict.events import PHASES, PhaseEnded
from rankwise.verdict.meeting import Arrival, Need
from rankwise.verdict.stuck import Standstill
from rankwise.verdict.text import blocks, first_line, fold, name_ranks, paragraphs
from rankwise.verdict.verdicts import parts
from rankwise.verdict.verdicts.verdict import Ranks, Verdict, phase_at_fault


def error(
    ranks: Ranks,
    failures: dict[int, PhaseEnded],
    standstill: Standstill,
    timed_out: Mapping[int, tuple[Arrival, Need]] | None = None,
) -> Verdict:
    causes = {rank: end for rank, end in failures.items() if not end.lost_peer} or failures
    first = _first_to_fail(causes)
    lead = causes[first]
    summaries = {rank: (first_line(end.summary),) for rank, end in causes.items()}
    differ = len(set(summaries.values())) > 1
    body = paragraphs(
        parts.rank_table(summaries.items()) if differ else "",
        _other_tracebacks(causes, lead),
        _unanswered(causes, timed_out or {}),
        _left_early(ranks, causes) if lead.lost_peer else "",
        parts.who_waits(standstill, exclude=failures),
        parts.aftermath(ranks, exclude=causes),
    )
    whose = f" (below, rank {first})" if differ else ""
    cause = f"{name_ranks(causes)} failed{whose}: {first_line(lead.summary)}"
    phase = phase_at_fault(ranks, [lead.phase])
    return Verdict("error", tuple(sorted(causes)), phase, cause, body, lead)


def crash(ranks: Ranks) -> Verdict:
    dead = {rank: progress.exited for rank, progress in enumerate(ranks) if progress.exited}
    stacks = []
    for rank, exited in dead.items():
        site = ranks[rank].last_site
        if exited.stack:
            stacks.append((rank, parts.stack_text(exited.stack)))
        elif site:
            stacks.append((rank, f"no stack; its last call was at {site.place}   {site.source}"))
    took_others = len(ranks) > 1 and any(exited.everyone for exited in dead.values())
    errors = parts.own_errors(ranks)
    body = paragraphs(
        blocks(fold(stacks), "last Python stack of {}:"),
        "  The other thread ranks shared its process, and ended with it." if took_others else "",
        parts.tracebacks(errors),
        parts.aftermath(ranks, exclude={*dead, *errors}),
    )
    ways = fold((rank, exited.how) for rank, exited in dead.items())
    cause = "; ".join(f"{name_ranks(group)} {how}" for how, group in ways.items())
    phase = phase_at_fault(ranks, (ranks[rank].phase for rank in dead))
    return Verdict("crash", tuple(dead), phase, cause, body)


def _first_to_fail(causes: dict[int, PhaseEnded]) -> int:
    """`causes` are in the order they were heard. Of ranks that raised alike, the lowest leads."""
    earliest = min(causes.values(), key=lambda end: PHASES.index(end.phase))
    kind = earliest.phase, _exception_type(earliest)
    return min(rank for rank, end in causes.items() if (end.phase, _exception_type(end)) == kind)


def _exception_type(end: PhaseEnded) -> str:
    """pytest leaves it out of the summary of a plain `assert`."""
    name, colon, _ = end.summary.partition(":")
    return name if colon and " " not in name else "AssertionError"


def _unanswered(failed: Iterable[int], timed_out: Mapping[int, tuple[Arrival, Need]]) -> str:
    """A rank that fails at a time limit is blamed, but the cause is the rank that never came."""
    rows = []
    for rank in timed_out.keys() & failed:
        arrival, need = timed_out[rank]
        rows.append(
            (rank, (f"never joined by {name_ranks(need.ranks)}", *parts.call_cells(arrival)))
        )
    return parts.rank_table(rows)


def _left_early(ranks: Ranks, failed: Collection[int]) -> str:
    """gloo lets one rank out of a call, or of making a group, while another is still in it."""
    left = [rank for rank, progress in enumerate(ranks) if progress.finished and rank not in failed]
    if not left:
        return ""
    return (
        f"  {name_ranks(left)} had finished, and may have hung up too soon. Call dist.barrier() "
        "before a rank exits or destroys its group."
    )


def _other_tracebacks(causes: dict[int, PhaseEnded], lead: PhaseEnded) -> str:
    """Only a traceback that ends elsewhere adds to the leading one."""
    endings = {_last_line(lead.traceback)}
    shown = {}
    for rank, end in sorted(causes.items()):
        ending = _last_line(end.traceback)
        if ending not in endings:
            endings.add(ending)
            shown[end.traceback] = [rank]
    return blocks(shown)


def _last_line(traceback: str) -> str:
    return traceback.rstrip().rpartition("\n")[2]
