"""Whether the launched processes have the same session in mind."""

import textwrap
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, TypeVar

from rankwise.launch.attached.launched import LaunchedProcess
from rankwise.verdict.text import MOST_VARIANTS, fold, name_ranks

Part = TypeVar("Part", str, tuple[str, ...], frozenset[str])

_MOST_MACHINES = 3


class Manifest(NamedTuple):
    """What one launched process was asked to run, and what it collected."""

    refusal: str  # why it cannot take part
    settings: tuple[str, ...]
    tests: frozenset[str]
    errors: dict[str, str]  # from collection, by node id
    sees_folder: bool  # the temporary folder of rank 0


Manifests = Mapping[LaunchedProcess, Manifest]  # in rank order


def find_disagreement(manifests: Manifests, narrowed: bool) -> str:
    """Empty if there is none. `narrowed` says that rank 0 alone has picked tests by its cache."""
    return (
        _refusals(manifests)
        or _different_options(manifests)
        or _collection_errors(manifests)
        or _different_tests(manifests, narrowed)
    )


def name_processes(processes: Collection[LaunchedProcess]) -> str:
    machines = list(dict.fromkeys(process.machine for process in processes))
    if len(machines) > _MOST_MACHINES:
        machines[_MOST_MACHINES:] = ["..."]
    return f"{name_ranks(process.rank for process in processes)} on {', '.join(machines)}"


def _refusals(manifests: Manifests) -> str:
    refusals = _variants(manifests, lambda manifest: manifest.refusal)
    if len(refusals) == 1:
        return next(iter(refusals))
    return "\n".join(f"{who}: {text}" for text, who in refusals.items() if text)


def _different_options(manifests: Manifests) -> str:
    variants = _variants(manifests, lambda manifest: manifest.settings)
    if len(variants) == 1:
        return ""
    common = set.intersection(*map(set, variants))
    lines = ["the machines were given different options."]
    for words, who in variants.items():
        own = " ".join(word for word in words if word not in common)
        lines.append(f"  {who}: {own or 'none of these'}")
    return "\n".join([*lines, "Run one command on every machine."])


def _collection_errors(manifests: Manifests) -> str:
    ours = next(iter(manifests.values()))

    def first_own_error(manifest: Manifest) -> str:
        for node, text in manifest.errors.items():
            if node not in ours.errors:
                return f"{node}:\n{textwrap.indent(text, '  ')}"
        return ""

    for error, who in _variants(manifests, first_own_error).items():
        if error:
            return f"unlike rank 0, {who} could not collect {error}"
    return ""


def _different_tests(manifests: Manifests, narrowed: bool) -> str:
    ours = next(iter(manifests.values()))
    lines = []
    for tests, who in _variants(manifests, lambda manifest: manifest.tests).items():
        lines += _listed(f"missing for {who}", ours.tests - tests)
        # Whatever rank 0 failed to collect is reported by pytest itself.
        if not (narrowed or ours.errors):
            lines += _listed(f"missing for rank 0, but not for {who}", tests - ours.tests)
    if not lines:
        return ""
    advice = (
        "Give every machine the same files, packages and arguments, and keep test ids free of "
        "values that are random or depend on the machine."
    )
    return "\n".join(["the machines collected different tests.", *lines, advice])


def _variants(manifests: Manifests, part: Callable[[Manifest], Part]) -> dict[Part, str]:
    """The first few values of one part of the manifests, each with the processes that have it."""
    groups = fold((process.rank, part(manifest)) for process, manifest in manifests.items())
    return {
        value: name_processes([process for process in manifests if process.rank in ranks])
        for value, ranks in list(groups.items())[:MOST_VARIANTS]
    }


def _listed(title: str, tests: frozenset[str]) -> list[str]:
    if not tests:
        return []
    shown = sorted(tests)[:MOST_VARIANTS]
    if len(tests) > len(shown):
        shown.append(f"and {len(tests) - len(shown)} more")
    return [f"  {title}:", *(f"    {test}" for test in shown)]
