"""Ranks that do not end, where no call explains it. The report is every rank's stack."""

from rankwise.verdict.progress import Progress
from rankwise.verdict.text import blocks, first_line, fold, name_ranks, paragraphs
from rankwise.verdict.verdicts import parts
from rankwise.verdict.verdicts.verdict import Kind, Ranks, Verdict, phase_at_fault


def stall(ranks: Ranks, kind: Kind) -> Verdict:
    """Thread ranks that all wait, for something other than a call: a key in a store, say."""
    waiting = [rank for rank, progress in enumerate(ranks) if not progress.parked]
    cause = f"no rank can go on, with {name_ranks(waiting)} still waiting"
    phase = phase_at_fault(ranks, (ranks[rank].phase for rank in waiting))
    return Verdict(kind, tuple(waiting), phase, cause, _all_stacks(ranks))


def timeout(ranks: Ranks, seconds: float) -> Verdict:
    unfinished = [rank for rank, progress in enumerate(ranks) if not progress.parked]
    not_waiting = [rank for rank in unfinished if not _waits(ranks[rank])]
    running = [rank for rank in not_waiting if not _starves(ranks[rank])] or not_waiting
    at_work = [rank for rank, each in enumerate(ranks) if each.status and each.status.busy]
    after = f"after {seconds:g} s"
    if running:
        blamed, cause = running, f"{name_ranks(running)} still running {after}"
    elif at_work:
        blamed = at_work
        cause = f"still waiting {after}, with a thread at work on {name_ranks(at_work)}"
    else:
        blamed = unfinished or list(range(len(ranks)))
        cause = f"{name_ranks(unfinished)} still waiting {after}"
    body = paragraphs(_all_stacks(ranks), parts.tracebacks(parts.own_errors(ranks)))
    phase = phase_at_fault(ranks, (ranks[rank].phase for rank in running or unfinished))
    return Verdict("timeout", tuple(blamed), phase, cause, body)


def _waits(progress: Progress) -> bool:
    return bool(progress.status and progress.status.waits)


def _starves(progress: Progress) -> bool:
    return bool(progress.status and progress.status.starved)


def _all_stacks(ranks: Ranks) -> str:
    # Any rank's stack may hold the answer, so only equal ones are folded.
    return blocks(fold(enumerate(map(_whereabouts, ranks))), most=len(ranks))


def _whereabouts(progress: Progress) -> str:
    text = f"{_state(progress)}\n{parts.stack_text(progress.stack)}".rstrip()
    if progress.status and progress.status.background:
        text += f"\nwith a thread at work\n{parts.stack_text(progress.status.background)}"
    return text


def _state(progress: Progress) -> str:
    if progress.finished:
        return "finished"
    end = progress.first_end("failed", "xfailed", "skipped")
    if progress.holding and end:
        return f"{end.outcome}: {first_line(end.summary)}"
    if _waits(progress):
        return "waiting in a collective"
    if _starves(progress):
        return "waiting for its turn"
    return "running" if progress.stack else "running, or still starting"
