"""The children that share one default group, and what the judge makes of them.

A world lasts as long as its group, which for a pool is many tests. Whether a rank has finished or
failed is therefore only supposed, on a copy of the judge, each time that a verdict is wanted.
"""

import copy
import signal
from collections.abc import Mapping, Set
from dataclasses import dataclass

from rankwise.launch.template import describe_exit
from rankwise.rank.child_messages import Left, Probed, Raised
from rankwise.verdict.events import Entered, Event, Exited, Finished, PhaseEnded, Status
from rankwise.verdict.judge import Judge
from rankwise.verdict.verdicts import Verdict

ExitCodes = Mapping[int, int]  # by pid, of the children whose launcher has looked at theirs

_AT_REST = Status((), False, ())


@dataclass
class Member:
    """One child's part in a world."""

    pid: int
    idle: bool = False  # by its latest status
    left: bool = False
    gone: bool = False
    error: PhaseEnded | None = None  # its first in this phase of the test
    rounds: int = 0  # probes that it has answered since anything in the world changed

    @property
    def died(self) -> bool:
        return self.gone and not self.left


class World:
    """It has no clock and no sockets."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.members: dict[int, Member] = {}
        self.active = False  # some rank has made a call in this phase of the test
        self.judged = True  # False once a verdict has left its ranks out of step
        self._judge = Judge(size)

    def join(self, rank: int, pid: int) -> None:
        self.members[rank] = Member(pid)
        self._judge.feed(rank, PhaseEnded("setup", "passed"))

    def hear(self, rank: int, message: Event | Probed | Raised | Left) -> None:
        member = self.members[rank]
        if isinstance(message, Probed):
            self._judge.feed(rank, message.status)
            member.idle = message.idle
            member.rounds += 1
            if self._judge.evidence.ranks[rank].status_repeated:
                return
        elif isinstance(message, Raised):
            member.error = member.error or message.end
        elif isinstance(message, Left):
            member.left = True
        else:
            member.idle = False
            self.active = self.active or isinstance(message, Entered)
            if self.judged:
                self._judge.feed(rank, message)
        self.stir()

    def lose(self, rank: int) -> None:
        self.members[rank].gone = True
        self.members[rank].idle = False
        self.stir()

    def dismiss(self, pids: Set[int]) -> None:
        """Note that these were terminated when they had no task left, which is a regular end."""
        for member in self.members.values():
            member.left = member.left or member.pid in pids

    def stir(self) -> None:
        for member in self.members.values():
            member.rounds = 0

    @property
    def watched(self) -> bool:
        """Whether every rank reports, so that a fault on any of them would show."""
        return self.judged and len(self.members) == self.size

    @property
    def over(self) -> bool:
        return all(member.gone for member in self.members.values())

    @property
    def failed(self) -> bool:
        return any(member.error or member.died for member in self.members.values())

    @property
    def troubled(self) -> bool:
        """Whether a call is unmatched, or a rank has failed."""
        return self.judged and (self._judge.wants_statuses or self.failed)

    @property
    def has_unmatched_calls(self) -> bool:
        ledger = self._judge.evidence.ledger
        return any(need.ranks for need in ledger.leftovers().values())

    def at_work(self) -> list[Member]:
        return [each for each in self.members.values() if not (each.gone or each.idle)]

    def has_stood_still(self, rounds: int) -> bool:
        """Whether every rank that is left has been idle or waiting for so many probes."""
        for rank, member in self.members.items():
            status = self._judge.evidence.ranks[rank].status
            if member.gone:
                continue
            if status is None or member.rounds < rounds or status.background:
                return False
            if status.busy and not member.idle:
                return False
        return True

    def verdict_on_standstill(self, codes: ExitCodes, idle_is_final: bool) -> Verdict | None:
        """The verdict, if some rank is proved to wait for ever."""
        judge = self._supposing(codes, idle_is_final)
        stuck = judge.evidence.standstill().waits
        return _verdict_of(judge) if any(not self.members[rank].gone for rank in stuck) else None

    def verdict(self, codes: ExitCodes) -> Verdict | None:
        """The verdict once the launcher has returned. It ended those whose code it did not read."""
        unread = {member.pid: -signal.SIGTERM for member in self.members.values()}
        return self.verdict_on_wait({**unread, **codes})

    def verdict_on_wait(self, codes: ExitCodes) -> Verdict | None:
        """The verdict on ranks that will be given nothing more to do."""
        return _verdict_of(self._supposing(codes, idle_is_final=True))

    def verdict_on_time(self, codes: ExitCodes, seconds: float) -> Verdict | None:
        ruling = self._supposing(codes, idle_is_final=True).time_out(seconds)
        return ruling if isinstance(ruling, Verdict) else None

    def hidden_fault(self, codes: ExitCodes) -> Verdict | None:
        """The verdict on the calls of a test that has passed, as its ranks may be meant to fail."""
        members = self.members.values()
        evidence = self._judge.evidence
        if evidence.disagree or evidence.races or evidence.streams.ring:
            return self.verdict(codes)
        ended_well = all(each.gone and each.left and not each.error for each in members)
        return self.verdict(codes) if ended_well else None

    def has_felt_mismatch(self, codes: ExitCodes) -> bool:
        """Whether the backend raised or aborted at the mismatch, and the test came to know."""
        evidence = self._judge.evidence
        for rank, member in self.members.items():
            if member.gone and (member.error or member.died):
                if codes.get(member.pid, 0) not in (0, -signal.SIGTERM):
                    return True
                if member.left and member.pid not in codes:
                    continue  # its error ended it, and nobody asked
            pending = evidence.ledger.pending(rank)
            given_up = (pending.get(ticket) for ticket in evidence.ranks[rank].given_up)
            if any(meeting in evidence.ledger.disputed for meeting in given_up):
                return True
        return False

    def has_overlooked_failure(self, codes: ExitCodes, left_to_end: Set[int]) -> bool:
        """Whether a rank has failed by itself, and nobody has looked at its exit code."""
        members = self.members.values()
        failed = {each.pid for each in members if each.died or (each.gone and each.error)}
        asked = any(codes.get(each.pid) for each in members)
        return not asked and bool(failed.intersection(left_to_end).difference(codes))

    def move_on(self) -> None:
        """Begin the next phase or test."""
        self.active = False
        evidence = self._judge.evidence
        evidence.ledger.drop_complete_disputes()
        evidence.races.clear()
        died = any(member.died for member in self.members.values())
        failed = any(member.error for member in self.members.values())
        out_of_step = evidence.disagree or (failed and self.has_unmatched_calls)
        if out_of_step or evidence.streams.ring or died:
            self.judged = False
        for member in self.members.values():
            member.error = None

    def _supposing(self, codes: ExitCodes, idle_is_final: bool) -> Judge:
        judge = copy.deepcopy(self._judge)
        for rank, member in self.members.items():
            if member.gone or idle_is_final:
                for event in self._last_events(rank, member, codes.get(member.pid)):
                    judge.feed(rank, event)
        return judge

    def _last_events(self, rank: int, member: Member, code: int | None) -> list[Event]:
        evidence = self._judge.evidence
        progress = evidence.ranks[rank]
        if member.error and member.error.lost_peer:
            # Our own ranks stay until the verdict. Had its peer, this one would still be waiting.
            in_vain = tuple(progress.given_up.intersection(evidence.ledger.pending(rank)))
            if in_vain:
                return [Status((in_vain,), False, ())] * 2
        if member.error and not (progress.status and progress.status.waits and not member.gone):
            return [member.error, _AT_REST]
        if member.died:
            # SIGTERM is how a launcher ends the ranks that it no longer needs.
            return [] if code == -signal.SIGTERM else [Exited(_how_it_ended(code), ())]
        if member.gone or member.idle:
            ends = [PhaseEnded("call", "passed"), PhaseEnded("teardown", "passed")]
            return [*ends, Finished(reusable=False), _AT_REST]
        return []


def _verdict_of(judge: Judge) -> Verdict | None:
    ruling = judge.rule(impatient=True)
    return ruling if isinstance(ruling, Verdict) else None


def _how_it_ended(code: int | None) -> str:
    return "ended with no result" if code is None else describe_exit(code)
