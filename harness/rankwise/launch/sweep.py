"""The series of a test that uses `rankwise.inject`: count its points, then try each of them."""

from collections import Counter, deque
from dataclasses import replace

from rankwise.launch.outcome import Finding, Outcome
from rankwise.launch.series import Series, Variation
from rankwise.verdict.events import SourceLine
from rankwise.verdict.injected import Block, Fault, Injection, Struck, Target
from rankwise.verdict.text import count, first_line, fold, name_ranks, spans
from rankwise.verdict.verdicts import Verdict

MOST_POINTS = 1000
_HAPPENED = {Fault.KILL: "was killed", Fault.ERROR: "got an error", Fault.DELAY: "was delayed"}

Blocks = tuple[tuple[int, Block], ...]


class _Refusal(Exception):
    """The test's blocks cannot be swept. It has a cause, and what to do."""


class Sweep:
    """Follows each attempt of another series with one for each point that it passed.

    A test with no block has no points, so it runs just as that series has it.
    """

    def __init__(self, series: Series, replay: Target | None = None) -> None:
        self.has_blocks = False
        self._series, self._replay = series, replay
        self._waiting: deque[Target] = deque()
        self._points: Counter[int] = Counter()  # of each rank, selected or not
        self._planned = self._survived = self._unreached = 0
        self._passed_over: list[SourceLine] = []  # the blocks of which `at` selects no point
        self._refusal: _Refusal | None = None
        self._target: Target | None = None
        self._struck: Struck | None = None  # at that target
        self._death: Outcome | None = None  # of the attempt that it ended

    def first(self) -> Variation:
        return self._count(self._series.first())

    def after(self, outcome: Outcome) -> Variation | None:
        injected = outcome.injected
        self.has_blocks = self.has_blocks or bool(injected.blocks)
        self._struck = self._struck or injected.struck
        if injected.died:
            self._death = outcome
            return self._base._replace(injection=Injection(restarts=1))
        if not outcome.passed:
            if self._target and not outcome.verdict:
                self._refusal = _Refusal(
                    f"the test skipped at point {self._target}, so its sweep is not complete",
                    "Skip before any fault, or not at all. With nothing to check, return instead.",
                )
            return None
        if self._struck:
            self._survived += 1
        elif self._target:
            self._unreached += 1
        elif injected.blocks:
            try:
                self._plan(injected.blocks)
            except _Refusal as refusal:
                self._refusal = refusal
                return None
        if self._waiting:
            return self._aim_at(self._waiting.popleft())
        following = self._series.after(outcome)
        return self._count(following) if following else None

    def conclude(self, outcome: Outcome) -> Outcome:
        """The test's outcome, given that of the last attempt."""
        if self._refusal is None:
            return outcome
        cause, advice = self._refusal.args
        verdict = Verdict("error", tuple(range(len(outcome.ends))), "call", cause, f"  {advice}")
        return replace(outcome, of_test=Finding.of(verdict))

    @property
    def target(self) -> Target | None:
        """The point that the latest attempt aimed at, or started again after."""
        return self._target

    @property
    def story(self) -> str:
        """What was done to the latest attempt, for the report of its failure."""
        if self._target is None:
            return ""
        rank, point = self._target
        place = f"point {point} of {self._points[rank]}"
        struck = self._struck
        if struck is None:
            return f"No fault had been injected yet: rank {rank} had not reached {place}."
        story = (
            f"rank {rank} {_HAPPENED[struck.fault]} at {place}, "
            f"{struck.moment} at {struck.site.place}"
        )
        if self._death is None:
            return story
        lines = [
            story,
            *_last_words(self._death),
            "then all ranks started again: this is their failure",
        ]
        return "\n".join(lines)

    @property
    def progress(self) -> str:
        done = self._survived + self._unreached
        return f"point {done + 1} of {self._planned}" if self._target else ""

    @property
    def tally(self) -> str:
        """Such as `survived 3 of 8 points`. Empty if there was no sweep."""
        if not self.has_blocks or self._refusal:
            return ""
        tally = f"survived {self._survived} of {count(self._planned, 'point')}"
        return f"{tally}, and did not reach {self._unreached}" if self._unreached else tally

    def doubt(self, outcome: Outcome) -> str:
        """Why a pass with this last outcome proves less than it seems to, if it does."""
        if not (self.has_blocks and outcome.passed):
            return ""
        if self._passed_over:
            place = self._passed_over[0].place
            return f"rankwise.inject() injected nothing at {place}: at= is past its last point."
        if self._unreached:
            return (
                f"rankwise.inject() injected nothing at {self._unreached} of "
                f"{count(self._planned, 'point')}, as later runs did not reach them. "
                "Does each run start from the same files?"
            )
        return ""

    def _count(self, base: Variation) -> Variation:
        self._base = base
        return self._aim_at(None)

    def _aim_at(self, target: Target | None) -> Variation:
        self._target = target
        self._struck = self._death = None
        return self._base._replace(injection=Injection(target))

    def _plan(self, blocks: Blocks) -> None:
        _refuse_empty(blocks)
        self._points.clear()
        for rank, block in blocks:
            self._points[rank] += block.points
        targets = [Target(rank, point) for rank, block in blocks for point in block.selected]
        swept = {block.site for _, block in blocks if block.selected}
        self._passed_over += [block.site for _, block in blocks if block.site not in swept]
        if self._replay:
            _refuse_unknown(self._replay, targets)
            targets = [self._replay]
        if len(targets) > MOST_POINTS:
            raise _Refusal(
                f"rankwise.inject() at {blocks[0][1].site.place} has {len(targets):,} points over "
                f"all ranks, and at most {MOST_POINTS:,} are tried",
                "Narrow it: put less inside the block, or pass rank=0 or at=range(1, 101).",
            )
        self._waiting.extend(sorted(targets))
        self._planned += len(targets)


def _refuse_empty(blocks: Blocks) -> None:
    """Blocks count by their line, as one in a loop need not have a point each time round."""
    points: Counter[SourceLine] = Counter()
    for _, block in blocks:
        points[block.site] += block.points if block.swept else 0
    for site, number in points.items():
        if number:
            continue
        others = [rank for rank, block in blocks if block.site == site and block.points]
        if others:
            raise _Refusal(
                f"rankwise.inject() at {site.place} has no point on the ranks that rank= names",
                f"It has points on {name_ranks(others)}. Name those, or leave rank= out.",
            )
        raise _Refusal(
            f"rankwise.inject() at {site.place} has no point, so nothing was injected",
            "Put a collective, a message or a change to a file inside its `with` block.",
        )


def _refuse_unknown(replay: Target, targets: list[Target]) -> None:
    if replay not in targets:
        own = [point for rank, point in targets if rank == replay.rank]
        has = f"points {spans(own)}" if own else "no point"
        raise _Refusal(
            f"--rank-fault={replay} is out of range: in this test, rank {replay.rank} has {has}",
            "Leave the option out, to try every point.",
        )


def _last_words(death: Outcome) -> list[str]:
    """What the ranks of a dead job raised, other than that they had lost a peer."""
    raised = []
    for rank, ends in enumerate(death.ends):
        for end in ends.values():
            if end.outcome in ("failed", "xfailed") and not end.lost_peer:
                raised.append((rank, first_line(end.summary)))
    return [f"then {name_ranks(ranks)} failed: {text}" for text, ranks in fold(raised).items()]
