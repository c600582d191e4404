"""Compares the replicas of parameters after each optimiser step."""

from dataclasses import dataclass, field

from rankwise.verdict.events import Digest, Phase, Stepped
from rankwise.verdict.signature import Group

# A rank that makes no calls can run far ahead. Its steps past this many are not compared.
_MOST_OPEN = 256

# How many collectives of the group came before a step, and how many steps since the last of them.
# Counting steps alone would pair the wrong ones once a rank had left one out, as in `Join`.
_Moment = tuple[int, int]


@dataclass
class Round:
    """One step, as the ranks of a group of replicas have reported it."""

    group: Group
    steps: dict[int, Stepped] = field(default_factory=dict)  # by rank
    phases: set[Phase] = field(default_factory=set)

    def differing(self) -> list[dict[int, Digest]]:
        """Each parameter that is not the same on all ranks that stepped it."""
        parameters: dict[str, dict[int, Digest]] = {}
        for rank, step in sorted(self.steps.items()):
            for digest in step.digests:
                parameters.setdefault(digest.key, {})[rank] = digest
        return [
            digests
            for digests in parameters.values()
            if len({digest.checksum for digest in digests.values()}) > 1
        ]


class Replicas:
    """Holds only the steps that some rank has yet to report."""

    def __init__(self) -> None:
        self.drifted: Round | None = None
        self._open: dict[Group, dict[_Moment, Round]] = {}
        self._latest: dict[Group, dict[int, _Moment]] = {}

    def note(self, rank: int, phase: Phase, collectives: int, step: Stepped) -> None:
        """`collectives` is the number that the rank has entered in the step's group."""
        latest = self._latest.setdefault(step.group, {})
        before, count = latest.get(rank, (-1, 0))
        moment = latest[rank] = collectives, count + 1 if collectives == before else 1

        rounds = self._open.setdefault(step.group, {})
        for missed in [at for at, each in rounds.items() if at < moment and rank not in each.steps]:
            del rounds[missed]
        if moment not in rounds:
            passed = any(at >= moment for other, at in latest.items() if other != rank)
            if passed or len(rounds) >= _MOST_OPEN:
                return
            rounds[moment] = Round(step.group)
        round_ = rounds[moment]
        round_.steps[rank] = step
        round_.phases.add(phase)
        if len(round_.steps) == len(step.group.members):
            del rounds[moment]
            if self.drifted is None and round_.differing():
                self.drifted = round_
