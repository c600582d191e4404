"""Whether the launched processes have the same session in mind."""

import textwrap
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, TypeVar

from rankwise.launch.attached.seat import Seat
from rankwise.verdict.text import MOST_VARIANTS, fold, name_ranks

Said = TypeVar("Said", str, tuple[str, ...], frozenset[str])


class Outlook(NamedTuple):
    """What one process found."""

    refusal: str  # why it cannot take part
    settings: tuple[str, ...]
    tests: frozenset[str]
    errors: dict[str, str]  # from collection, by node id
    sees_folder: bool  # the temporary folder of rank 0


def find_disagreement(outlooks: Mapping[Seat, Outlook], narrowed: bool) -> str:
    """Empty if there is none. `narrowed` says that rank 0 alone has picked tests by its cache."""
    ours = next(iter(outlooks.values()))

    def grouped(view: Callable[[Outlook], Said]) -> dict[Said, str]:
        groups = fold((seat.rank, view(outlook)) for seat, outlook in outlooks.items())
        return {
            said: name_seats([seat for seat in outlooks if seat.rank in ranks])
            for said, ranks in list(groups.items())[:MOST_VARIANTS]
        }

    refusals = grouped(lambda outlook: outlook.refusal)
    if any(refusals):
        label = len(refusals) > 1
        return "\n".join(f"{who}: " * label + text for text, who in refusals.items() if text)

    settings = grouped(lambda outlook: outlook.settings)
    if len(settings) > 1:
        common = set.intersection(*map(set, settings))
        rows = (
            f"  {who}: {' '.join(word for word in words if word not in common) or 'none of these'}"
            for words, who in settings.items()
        )
        return "\n".join(
            ["the hosts were given different options.", *rows, "Run one command on every host."]
        )

    def own_error(outlook: Outlook) -> str:
        new = (
            f"{node}:\n{text}" for node, text in outlook.errors.items() if node not in ours.errors
        )
        return next(new, "")

    for text, who in grouped(own_error).items():
        if text:
            return f"unlike rank 0, {who} could not collect {textwrap.indent(text, '  ').lstrip()}"

    rows_of_tests = []
    for tests, who in grouped(lambda outlook: outlook.tests).items():
        rows_of_tests += _listed(f"missing for {who}", ours.tests - tests)
        # Whatever rank 0 failed to collect is reported by pytest itself.
        if not (narrowed or ours.errors):
            rows_of_tests += _listed(f"missing for rank 0, but not for {who}", tests - ours.tests)
    if not rows_of_tests:
        return ""
    advice = (
        "Give every host the same files, packages and arguments, and keep test ids free of random "
        "or host-dependent values."
    )
    return "\n".join(["the hosts collected different tests.", *rows_of_tests, advice])


def name_seats(seats: Collection[Seat]) -> str:
    machines = list(dict.fromkeys(seat.machine for seat in seats))
    more = ", ..." * (len(machines) > 3)
    return f"{name_ranks(seat.rank for seat in seats)} on {', '.join(machines[:3])}{more}"


def _listed(title: str, tests: frozenset[str]) -> list[str]:
    shown = [f"    {test}" for test in sorted(tests)[:MOST_VARIANTS]]
    rest = len(tests) - len(shown)
    return [f"  {title}:", *shown, *[f"    and {rest} more"] * (rest > 0)] if tests else []
