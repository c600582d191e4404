"""`race`: two accesses to the same bytes, one of them a write, that nothing orders."""

from collections.abc import Mapping

from rankwise.verdict.events import Phase, Raced, SourceLine
from rankwise.verdict.race import Access
from rankwise.verdict.text import MOST_VARIANTS, fold, name_ranks, paragraphs, table
from rankwise.verdict.verdicts import parts
from rankwise.verdict.verdicts.verdict import Ranks, Verdict, phase_at_fault


def race(ranks: Ranks, races: Mapping[int, tuple[Phase, Raced]]) -> Verdict:
    """`races` has each rank's first."""
    reports = fold((rank, (each.race.summary, _body(each))) for rank, (_, each) in races.items())
    (summary, body), *others = reports
    parts_of_body = [body]
    for other in others[:MOST_VARIANTS]:
        parts_of_body += [f"  {name_ranks(reports[other])} {other[0]}", other[1]]
    errors = parts.own_errors(ranks)
    text = paragraphs(*parts_of_body, parts.tracebacks(errors), parts.aftermath(ranks, errors))
    cause = f"{name_ranks(reports[summary, body])} {summary}"
    phase = phase_at_fault(ranks, (phase for phase, _ in races.values()))
    return Verdict("race", tuple(sorted(races)), phase, cause, text)


def _body(raced: Raced) -> str:
    race = raced.race
    rows = [_row("earlier", race.earlier, raced.earlier), _row("now", race.now, raced.now)]
    return paragraphs("\n".join(table(rows)), f"  order them: {race.fix}")


def _row(when: str, access: Access, line: SourceLine | None) -> tuple[str, ...]:
    use = f"{'writes' if access.writes else 'reads '} {access.tensor}"
    if line is None:
        return when, access.stream, use, access.operator
    # Where a library made the access, the user's line does not show what it was.
    inside = "" if access.inner == access.place else f"   ({access.operator})"
    return when, access.stream, use, line.place, line.source + inside
