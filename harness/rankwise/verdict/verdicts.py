"""Each kind of failure: whom it blames, and its text."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from rankwise.verdict.events import PHASES, Phase, PhaseEnded, Stack
from rankwise.verdict.ledger import Call, Meeting, Need
from rankwise.verdict.progress import Progress, lost_peer
from rankwise.verdict.stuck import Standstill
from rankwise.verdict.text import (
    blocks,
    first_line,
    fold,
    labelled_rows,
    name_ranks,
    paragraphs,
    table,
)

Kind = Literal["error", "crash", "mismatch", "deadlock", "timeout"]
Ranks = Sequence[Progress]


@dataclass(frozen=True)
class Verdict:
    kind: Kind
    blamed: tuple[int, ...]
    phase: Phase
    cause: str
    body: str
    lead: PhaseEnded | None = None  # an error's own report, whose traceback goes before the body

    @property
    def headline(self) -> str:
        return f"{self.kind}: {self.cause}"

    def __str__(self) -> str:
        return paragraphs(self.headline, self.lead.traceback if self.lead else "", self.body)


def error(ranks: Ranks, failures: dict[int, PhaseEnded], standstill: Standstill) -> Verdict:
    causes = {rank: end for rank, end in failures.items() if not lost_peer(end)} or failures
    first = min(causes, key=lambda rank: (PHASES.index(causes[rank].phase), rank))
    lead = causes[first]
    groups = fold((rank, (first_line(end.summary),)) for rank, end in causes.items())
    # Only a traceback that ends elsewhere adds to the leading one.
    elsewhere = {_last_line(end.traceback): rank for rank, end in reversed(causes.items())}
    del elsewhere[_last_line(lead.traceback)]
    body = paragraphs(
        "\n".join(table(labelled_rows(groups))) if len(groups) > 1 else "",
        blocks({causes[rank].traceback: [rank] for rank in sorted(elsewhere.values())}),
        "\n".join(table(_waiting_rows(standstill, exclude=failures))),
        _aftermath(ranks, exclude=causes),
    )
    whose = f" (below, rank {first})" if len(groups) > 1 else ""
    cause = f"{name_ranks(causes)} failed{whose}: {first_line(lead.summary)}"
    return Verdict("error", tuple(sorted(causes)), _phase(ranks, [lead.phase]), cause, body, lead)


def crash(ranks: Ranks) -> Verdict:
    dead = {rank: p.exited for rank, p in enumerate(ranks) if p.exited}
    ways = fold((rank, exited.how) for rank, exited in dead.items())
    stacks = []
    for rank, exited in dead.items():
        if exited.stack:
            stacks.append((rank, _stack(exited.stack)))
        elif site := ranks[rank].last_site:
            stacks.append((rank, f"no stack; its last call was at {site.place}   {site.source}"))
    shared = any(exited.everyone for exited in dead.values()) and len(ranks) > 1
    body = paragraphs(
        blocks(fold(stacks), "last Python stack of {}:"),
        "  The other thread ranks shared its process, and ended with it." if shared else "",
        _other_errors(ranks),
        _aftermath(ranks, exclude={*dead, *_own_errors(ranks)}),
    )
    cause = "; ".join(f"{name_ranks(group)} {how}" for how, group in ways.items())
    return Verdict("crash", tuple(dead), _phase(ranks, (ranks[r].phase for r in dead)), cause, body)


def mismatch(ranks: Ranks, meeting: Meeting, last_agreed: Meeting | None) -> Verdict:
    calls = meeting.calls
    if meeting.position == 0:
        return _members_differ(ranks, calls)
    sides = sorted(fold((r, c.entered.signature.terms) for r, c in calls.items()).values(), key=len)
    rows = labelled_rows(fold((rank, _cells(call)) for rank, call in calls.items()))
    notes = []
    if meeting.position is None:
        cause, blamed = f"a send and its receive disagree, in {meeting.group}", list(calls)
    else:
        cause = f"ranks disagree on collective #{meeting.position} of {meeting.group}"
        if len(sides) == 1:
            conflicts = list(meeting.split_conflicts())
            counts = Counter(rank for pair in conflicts for rank in pair)
            blamed = [rank for rank, count in counts.items() if count == max(counts.values())]
            notes.append("  what rank {} sends is not what rank {} expects".format(*conflicts[0]))
        else:
            blamed = _minority(sides)
        if absent := set(meeting.group.members).difference(calls):
            notes.append(f"  not there yet: {name_ranks(absent)}")
        if last_agreed:
            agreed = last_agreed.first.entered.signature
            notes.append(f"  last agreed: #{last_agreed.position} {agreed}")
    lines = table(rows)
    if len(sides) > 1 and len(rows[-1]) > 2:
        lines.append(_carets(lines[-1], rows[-1][1], rows[0][1]))
    failed_before = {r: end for r, end in _own_errors(ranks).items() if r not in calls}
    body = paragraphs(
        "\n".join(line for line in lines + notes if line.strip()),
        _handling(calls.values()),
        blocks(fold((rank, end.traceback) for rank, end in failed_before.items()), "{} failed:"),
        _aftermath(ranks, exclude=failed_before),
    )
    phase = _phase(ranks, (call.phase for call in calls.values()))
    return Verdict("mismatch", tuple(sorted(blamed)), phase, cause, body)


def _members_differ(ranks: Ranks, calls: dict[int, Call]) -> Verdict:
    sides = sorted(fold((rank, c.entered.group) for rank, c in calls.items()).values(), key=len)
    rows = fold((r, (f"making {c.entered.group}", *_cells(c)[1:])) for r, c in calls.items())
    body = paragraphs(
        "\n".join(table(labelled_rows(rows))),
        "  Every rank must call new_group for every group, its own or not, in one order.",
        _aftermath(ranks, exclude=()),
    )
    cause = "ranks disagree on the members of a new group"
    phase = _phase(ranks, (call.phase for call in calls.values()))
    return Verdict("mismatch", tuple(sorted(_minority(sides))), phase, cause, body)


def _minority(sides: list[list[int]]) -> list[int]:
    """All but the last and largest side, or on a tie, all."""
    tie = len(sides[-1]) == len(sides[-2])
    return [rank for side in (sides if tie else sides[:-1]) for rank in side]


def abandoned(ranks: Ranks, needs: dict[Meeting, Need], gone: Iterable[int]) -> Verdict:
    """Calls that can never be matched, because the ranks they need have finished."""
    blamed = sorted({rank for need in needs.values() for rank in need.ranks}.intersection(gone))
    oldest: dict[int, Call] = {}
    for call in sorted((c for m in needs for c in m.calls.values()), key=lambda c: c.ticket):
        oldest.setdefault(call.rank, call)
    blamed = blamed or sorted(oldest)  # a receive from any source, in a group of one
    rows = labelled_rows(fold((rank, _cells(call)) for rank, call in oldest.items()))
    if idle := [rank for rank in blamed if rank not in oldest]:
        rows.append((name_ranks(idle), "finished"))
    cause = f"{name_ranks(blamed)} finished without joining {_title(next(iter(needs)))}"
    body = paragraphs("\n".join(table(rows)), _handling(oldest.values()))
    phase = _phase(ranks, (call.phase for call in oldest.values()))
    return Verdict("deadlock", tuple(blamed), phase, cause, body)


def cycle(ranks: Ranks, standstill: Standstill) -> Verdict:
    blamed = standstill.in_cycles()
    calls = [meeting.calls[rank] for rank, meeting in standstill.waits.items()]
    body = paragraphs("\n".join(table(_waiting_rows(standstill))), _handling(calls))
    cause = f"{name_ranks(blamed)} {'wait for each other' if blamed[1:] else 'waits for itself'}"
    return Verdict("deadlock", tuple(blamed), _phase(ranks, (c.phase for c in calls)), cause, body)


def ring(ranks: Ranks, fences: Sequence[tuple[int, Meeting]]) -> Verdict:
    """Calls on CUDA streams, each of which can start only when the next is done."""
    calls = [meeting.calls[rank] for rank, meeting in fences]
    rows = labelled_rows(fold((c.rank, (f"in {c.entered.group}", *_cells(c))) for c in calls))
    blamed = tuple(sorted({call.rank for call in calls}))
    cause = f"the CUDA streams of {name_ranks(blamed)} wait for each other"
    phase = _phase(ranks, (call.phase for call in calls))
    return Verdict("deadlock", blamed, phase, cause, "\n".join(table(rows)))


def stall(ranks: Ranks, kind: Kind) -> Verdict:
    """Thread ranks that all wait, for something other than a call: a key in a store, say."""
    waiting = [rank for rank, progress in enumerate(ranks) if not progress.parked]
    cause = f"no rank can go on, with {name_ranks(waiting)} still waiting"
    phase = _phase(ranks, (ranks[rank].phase for rank in waiting))
    return Verdict(kind, tuple(waiting), phase, cause, _all_stacks(ranks))


def timeout(ranks: Ranks, seconds: float) -> Verdict:
    statuses = {rank: p.status for rank, p in enumerate(ranks) if not p.parked}
    running = [r for r, status in statuses.items() if not (status and status.waits)]
    culprits = [r for r in running if not ((status := statuses[r]) and status.starved)] or running
    threaded = [r for r, p in enumerate(ranks) if p.status and p.status.busy]
    if culprits:
        cause = f"{name_ranks(culprits)} still running after {seconds:g} s"
    elif threaded:
        cause = (
            f"still waiting after {seconds:g} s, with a thread at work on {name_ranks(threaded)}"
        )
    else:
        cause = f"{name_ranks(statuses)} still waiting after {seconds:g} s"
    blamed = culprits or threaded or list(statuses) or list(range(len(ranks)))
    body = paragraphs(_all_stacks(ranks), _other_errors(ranks))
    phase = _phase(ranks, (ranks[rank].phase for rank in statuses))
    return Verdict("timeout", tuple(blamed), phase, cause, body)


def _phase(ranks: Ranks, phases: Iterable[Phase]) -> Phase:
    """The earliest phase, and never so late that a call that did not end would count as passed."""
    phase = PHASES[min(map(PHASES.index, phases), default=1)]
    if phase == "teardown" and not all("call" in p.ended or p.phase == phase for p in ranks):
        return "call"
    return phase


def _title(meeting: Meeting) -> str:
    if meeting.position is None:
        return f"a {meeting.first.entered.signature.op} in {meeting.group}"
    if meeting.position == 0:
        return f"the making of {meeting.group}"
    return f"collective #{meeting.position} of {meeting.group}"


def _cells(call: Call) -> tuple[str, ...]:
    entered = call.entered
    return str(entered.signature), entered.site.place, entered.site.source


def _waiting_rows(standstill: Standstill, exclude: Iterable[int] = ()) -> list[tuple[str, ...]]:
    waits = {r: meeting for r, meeting in standstill.waits.items() if r not in set(exclude)}
    reasons = {}
    for meeting, members in fold(waits.items()).items():
        awaited = standstill.awaited(members[0])
        where = "" if meeting.group.default else f" in {meeting.group}"
        reasons[meeting] = f"waiting for {name_ranks(awaited)}{where}" if awaited else "waiting"
    return labelled_rows(fold((r, (reasons[m], *_cells(m.calls[r]))) for r, m in waits.items()))


def _carets(line: str, signature: str, other: str) -> str:
    """Underline the first part of a signature that differs from another's."""
    start = line.index(signature)
    for mine, theirs in zip(_parts(signature), [*_parts(other), *[""] * len(line)], strict=False):
        if mine != theirs:
            return " " * line.index(mine, start) + "^" * len(mine)
        start = line.index(mine, start) + len(mine)
    return ""


def _parts(signature: str) -> list[str]:
    return signature.replace("[", " [").split()


def _handling(calls: Iterable[Call]) -> str:
    tracebacks = fold((call.rank, call.entered.handling) for call in calls)
    tracebacks.pop("", None)
    return blocks(tracebacks, "{} made that call while handling:")


def _own_errors(ranks: Ranks) -> dict[int, PhaseEnded]:
    ends = ((rank, progress.failure("failed", "xfailed")) for rank, progress in enumerate(ranks))
    return {rank: end for rank, end in ends if end and not lost_peer(end)}


def _other_errors(ranks: Ranks) -> str:
    return blocks(fold((r, end.traceback) for r, end in _own_errors(ranks).items()), "{} failed:")


def _aftermath(ranks: Ranks, exclude: Iterable[int]) -> str:
    """One line for each thing that the cause went on to do to other ranks."""
    sayings = []
    for rank in set(range(len(ranks))).difference(exclude):
        if exited := ranks[rank].exited:
            sayings.append((rank, (exited.how,)))
        elif end := ranks[rank].failure("failed", "xfailed"):
            said = "lost a peer" if lost_peer(end) else f"failed: {first_line(end.summary, 100)}"
            sayings.append((rank, (said,)))
    return "\n".join(f"  then {' '.join(row)}" for row in labelled_rows(fold(sayings)))


def _all_stacks(ranks: Ranks) -> str:
    def describe(progress: Progress) -> str:
        if progress.finished:
            state = "finished"
        elif progress.holding and (end := progress.failure("failed", "xfailed", "skipped")):
            state = f"{end.outcome}: {first_line(end.summary)}"
        elif progress.status and progress.status.waits:
            state = "waiting in a collective"
        elif progress.status and progress.status.starved:
            state = "waiting for its turn"
        else:
            state = "running" if progress.stack else "running, or still starting"
        text = f"{state}\n{_stack(progress.stack)}".rstrip()
        if progress.status and progress.status.background:
            text += f"\nwith a thread at work\n{_stack(progress.status.background)}"
        return text

    # Any rank's stack may hold the answer, so only equal ones are folded.
    return blocks(fold((r, describe(p)) for r, p in enumerate(ranks)), most=len(ranks))


def _stack(stack: Stack) -> str:
    lines = [f"{line.place} in {line.function}\n  {line.source}".rstrip() for line in stack]
    if len(lines) > 24:
        lines[12:-12] = [f"... {len(lines) - 24} more ..."]
    return "\n".join(lines)


def _last_line(traceback: str) -> str:
    return traceback.rstrip().rpartition("\n")[2]
