"""The `mismatch` of a strict check, and the earlier call that explains many other failures."""

from dataclasses import replace

from rankwise.verdict import paths
from rankwise.verdict.drift import Round
from rankwise.verdict.events import Entered, SourceLine
from rankwise.verdict.meeting import Meeting
from rankwise.verdict.text import fold, minority, name_ranks, paragraphs
from rankwise.verdict.verdicts import parts
from rankwise.verdict.verdicts.verdict import Ranks, Verdict, on_calls, phase_at_fault

_WAY_OUT = "  If that is meant, use `with rankwise.unchecked():`, or mark the test check=True."


def crossed(ranks: Ranks, meeting: Meeting) -> Verdict:
    """Calls that agree in their arguments, but not in where they were made."""
    sides = paths.crossed_sides(meeting)
    arrivals = [meeting.arrivals[rank] for side in sides for rank in side]
    stacks = [_lines(arrival.entered) for arrival in arrivals]
    depth = 0
    while all(depth < len(each) - 1 for each in stacks):
        if len(set(paths.mark_of(each[depth] for each in stacks))) > 1:
            break
        depth += 1
    rows = []
    for arrival, stack in zip(arrivals, stacks, strict=True):
        line = stack[depth]
        rows.append((arrival.rank, (_call_in_module(arrival.entered), line.place, line.source)))

    same_lines = len({paths.mark_of(stack) for stack in stacks}) == 1
    cause = (
        f"ranks make collective #{meeting.position} of {meeting.group} "
        f"from different {'modules' if same_lines else 'lines'}"
    )
    advice = f"  The calls fit, so they mix values that do not belong together.\n{_WAY_OUT}"
    body = paragraphs(parts.rank_table(rows), advice, parts.aftermath(ranks))
    return on_calls("mismatch", ranks, arrivals, minority(sides), cause, body)


def drift(ranks: Ranks, round_: Round) -> Verdict:
    """Replicas that an optimiser's step has left different."""
    digests, *others = round_.differing()
    sides = fold((rank, digest.checksum) for rank, digest in digests.items())
    rows = []
    for rank, digest in digests.items():
        site = round_.steps[rank].site
        rows.append((rank, (f"norm {digest.norm:.9g}", site.place, site.source)))
    first = min(digests)
    cause = (
        f"the replicas of {digests[first].name} differ after optimiser step "
        f"#{round_.steps[first].number}, on {name_ranks(digests)}"
    )
    lines = [parts.rank_table(rows)]
    if others:
        lines.append(f"  so do those of {len(others)} more")
    advice = (
        "  Their gradients were not averaged, as when the forward goes round DDP or stays in "
        f"no_sync,\n  or the ranks changed or stepped them differently.\n{_WAY_OUT}"
    )
    body = paragraphs("\n".join(lines), advice, parts.aftermath(ranks))
    phase = phase_at_fault(ranks, round_.phases)
    return Verdict("mismatch", minority(sides.values()), phase, cause, body)


def with_parting(verdict: Verdict, parting: Meeting | None) -> Verdict:
    """Add the collective from which the ranks had been out of step, if there is one."""
    if parting is None:
        return verdict
    rows = ((rank, parts.call_cells(arrival)) for rank, arrival in parting.checked.items())
    title = f"  their lines first differed at collective #{parting.position} of {parting.group}:"
    return replace(verdict, body=paragraphs(verdict.body, f"{title}\n{parts.rank_table(rows)}"))


def _lines(entered: Entered) -> tuple[SourceLine, ...]:
    """The user's, outermost first, or else the library's line that made the call."""
    return (entered.provenance and entered.provenance.lines) or (entered.site,)


def _call_in_module(entered: Entered) -> str:
    return f"{entered.signature} in {entered.module}" if entered.module else str(entered.signature)
