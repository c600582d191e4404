"""One ranked item, as the pytest process sees it.

pytest still runs its own protocol on the item, so that other plugins' hooks work. Only the work of
each phase is replaced, by waiting for the ranks, and each phase's report by one merged from theirs.
"""

import hashlib
import re
from bdb import BdbQuit
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from rankwise.launch import snapshots
from rankwise.launch.failure import RankFailure
from rankwise.launch.launcher import TooFewGpus
from rankwise.launch.supervisor import Supervisor
from rankwise.launch.trace import Trace
from rankwise.plugin import once, options
from rankwise.plugin.collection import Plan
from rankwise.plugin.pytest_process import merging, reproduce
from rankwise.plugin.pytest_process.crews import Hire
from rankwise.plugin.pytest_process.merging import Finding
from rankwise.plugin.tasks import RunItem, address_of
from rankwise.rank.messages import Job, Layout
from rankwise.rank.snapshots import Snapshot
from rankwise.verdict.events import PHASES, Phase
from rankwise.verdict.text import paragraphs
from rankwise.verdict.verdicts import Verdict

if TYPE_CHECKING:
    from rankwise.plugin.pytest_process.session import RankedSession


class RankedRun:
    def __init__(
        self,
        session: "RankedSession",
        item: pytest.Function,
        plan: Plan,
        nextitem: pytest.Item | None,
    ) -> None:
        self.item, self.plan = item, plan
        self.supervisor: Supervisor | None = None
        self.findings: dict[Phase, Finding] = {}  # what decides each phase, if it did not pass
        self._session, self._nextitem = session, nextitem
        self._options = item.config.stash[options.KEY]
        self._hire: Hire | None = None
        self._seed = self._options.seed
        self._earlier_tests = 0

    def setup(self) -> None:
        __tracebackhide__ = True
        self.end()  # a plugin may run the item again
        self.supervisor, self.findings = None, {}
        merging.forget_failure(self.item)
        values, wide = once.set_up(self.item)
        schedules = self._options.schedules if self.plan.backend.shares_process else 1
        for self._seed in range(self._options.seed, last := self._options.seed + schedules):  # noqa: B020
            supervisor = self._start(values, wide)
            if self._seed == last - 1:
                break
            self._wait(supervisor, for_setup=False)
            if merging.find(supervisor):
                break
            if fault := next(filter(None, self._part_with(supervisor, self._nextitem)), None):
                supervisor.ruling = fault
                break
            supervisor.output.take()
        self._wait(supervisor, for_setup=True)
        self._conclude("setup")

    def call(self) -> None:
        __tracebackhide__ = True
        if self.supervisor:
            self._wait(self.supervisor, for_setup=False)
            self._conclude("call")

    def teardown(self, nextitem: pytest.Item | None) -> None:
        """Its outcome is raised by `conclude_teardown`, once pytest's own teardown has run."""
        supervisor = self.supervisor
        if supervisor is None:
            return
        self._wait(supervisor, for_setup=False)
        finding = merging.find(supervisor)
        if finding in self.findings.values():  # it has been reported, as the setup's or the call's
            finding = None
        faults = [supervisor.clean_up()] if self.findings else []
        if not (finding and self.item.config.getoption("usepdb", False)):
            faults += self._part_with(supervisor, nextitem)
        fault = next(filter(None, faults), None)
        if finding := finding or (Finding("teardown", fault, fault.lead) if fault else None):
            self.findings["teardown"] = finding
        merging.pass_on_remarks(self.item, supervisor, self._session.terminal)
        merging.add_sections(self.item, supervisor, "teardown")

    def conclude_teardown(self) -> None:
        __tracebackhide__ = True
        self._raise(self.findings.get("teardown"))

    def report(self, call: pytest.CallInfo[None]) -> pytest.TestReport | None:
        """The merged report; None where pytest's own is right, as for a skip marker."""
        phase = next(each for each in PHASES if each == call.when)
        finding = self.findings.get(phase)
        if self.supervisor is None or (call.excinfo and not finding):
            return None
        closing = ""
        if finding and finding.verdict:
            command = reproduce.command(self.item, self.plan, self._seed)
            closing = paragraphs(self._circumstances(), f"reproduce: {command}")
            merging.note_failure(self.item, finding, command)
        return merging.merged_report(self.item, self.supervisor, call, phase, finding, closing)

    def rank_to_debug(self, blamed: Sequence[int]) -> int | None:
        """The first blamed rank that has a frame to show, or else one that waits for it."""
        if self.supervisor is None or self._hire is None:
            return None
        ranks = self.supervisor.judge.ranks
        if any(progress.exited and progress.exited.everyone for progress in ranks):
            return None
        for rank in (*blamed, *range(len(ranks))):
            progress = ranks[rank]
            if not progress.exited and (progress.failure("failed") or not progress.parked):
                return rank
        return None

    def end(self) -> None:
        hire, self._hire = self._hire, None
        if hire:
            hire.crew.end()
        if self.supervisor:
            self.supervisor.close()

    def _start(
        self, values: dict[once.Key, bytes], wide: dict[once.Key, bytes], extra: object = None
    ) -> Supervisor:
        __tracebackhide__ = True
        plan, crews, chosen = self.plan, self._session.crews, self._options
        layout = Layout(plan.size, plan.backend, plan.device, plan.grouped)
        try:
            self._hire = crews.take(layout, self.item, wide)
        except TooFewGpus as error:
            shortage = str(error)
        else:
            self._earlier_tests = self._hire.tests
            keep_for = address_of(self._nextitem) if chosen.reuse and self._nextitem else None
            folder = self._session.new_folder(self.item)
            task = RunItem(
                address_of(self.item),
                keep_for,
                values,
                folder,
                crews.source.no_shared_folder,
                extra,
            )
            trace = Trace(_trace_file(chosen.trace, self.item), plan.size) if chosen.trace else None
            output, terminal = self._session.new_output(), self._session.terminal
            job = Job(task, self._seed)
            self.supervisor = Supervisor(
                self._hire.crew, job, plan.timeout, plan.check, output, trace, terminal
            )
            return self.supervisor
        if chosen.require_devices:
            pytest.fail(f"{shortage} (--rank-require-devices)", pytrace=False)
        raise pytest.skip.Exception(shortage, _use_item_location=True)

    def _wait(self, supervisor: Supervisor, for_setup: bool) -> None:
        try:
            supervisor.await_setup() if for_setup else supervisor.await_ruling()
        except pytest.fail.Exception:  # pytest-timeout's alarm: its limit is the shorter one
            supervisor.time_out(round(supervisor.elapsed, 1))
        except BdbQuit:
            pytest.exit("Quitting debugger")

    def _part_with(
        self, supervisor: Supervisor, nextitem: pytest.Item | None
    ) -> list[Verdict | None]:
        """Keep the ranks for the next test, or end them. Returns any fault in ending them."""
        hire, crews = self._hire, self._session.crews
        faults = []
        if hire and self._options.reuse and all(p.finished for p in supervisor.judge.ranks):
            self._hire = None
            if supervisor.reusable and self.plan.grouped:
                crews.keep(hire, self.item, nextitem and self._nextitem)
            else:
                faults.append(crews.dismiss(hire, supervisor.output))
        self.end()
        return faults

    def _conclude(self, phase: Phase) -> None:
        __tracebackhide__ = True
        supervisor = self.supervisor
        if supervisor is None:
            return
        finding = merging.find(supervisor, phase)
        if phase == "call":
            seen = [(r, said) for r, said in supervisor.remarks if isinstance(said, Snapshot)]
            if not finding and (verdict := snapshots.ranks_disagree(seen)):
                finding = Finding("call", verdict)
        if finding:
            self.findings[phase] = finding
        if finding or phase == "call":
            merging.pass_on_remarks(self.item, supervisor, self._session.terminal)
            merging.add_sections(self.item, supervisor, phase)
        self._raise(finding)

    def _raise(self, finding: Finding | None) -> None:
        """Other plugins tell a phase's outcome by what it raised."""
        __tracebackhide__ = True
        if finding and (verdict := finding.verdict):
            raise RankFailure(str(verdict), verdict.kind, verdict.blamed)
        if finding and finding.end:
            pytest.skip(finding.end.summary)

    def _circumstances(self) -> str:
        notes = []
        if count := self._earlier_tests:
            notes.append(
                f"These ranks were reused, after {count} earlier test{'s' * (count > 1)}. If the "
                "test passes by itself, one of those left something behind."
            )
        if self.plan.backend.shares_process and self._options.schedules > 1:
            tried = self._seed - self._options.seed + 1
            notes.append(f"This was schedule {tried} of {self._options.schedules}.")
        return " ".join(notes)


def _trace_file(folder: Path, item: pytest.Item) -> Path:
    name = re.sub(r"[^\w.\[\]-]+", "_", item.nodeid.replace("::", ".").replace("/", "."))
    if len(name.encode()) > 200 or name != item.nodeid.replace("::", ".").replace("/", "."):
        name = f"{name[-48:]}-{hashlib.sha256(item.nodeid.encode()).hexdigest()[:8]}"
    return folder / f"{name}.json"
