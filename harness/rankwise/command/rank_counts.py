"""Runs the script at each rank count, and reports."""

import sys
from functools import partial
from pathlib import Path

from rankwise.command.arguments import Asked
from rankwise.launch import settings
from rankwise.launch.failure import FailureAtPoint, RankFailure
from rankwise.launch.launcher import TooFewGpus
from rankwise.launch.output import Live
from rankwise.launch.plan import Plan, plans_for
from rankwise.launch.script import NO_GROUP, Script, check_backend
from rankwise.launch.settings import SettingError
from rankwise.launch.supervisor import Audience
from rankwise.launch.trace import Trace
from rankwise.verdict.grid import grid
from rankwise.verdict.text import count


class RankCounts:
    """Making one checks all that was asked for, before any rank starts."""

    def __init__(self, asked: Asked) -> None:
        self._asked, self._options = asked, asked.options
        self._script = Script.find(asked.script)
        self._name = self._script.name
        self._commands: list[str] = []  # that reproduce each failure
        self._plans = self._make_plans()
        if self._options.trace:
            try:
                self._options.trace.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise SettingError(f"{asked.typed['trace']}: {error.strerror}.") from None

    def run(self) -> int:
        """Returns the command's exit code."""
        letters = {plan.size: self._run_plan(plan) for plan in self._plans}
        _say("", *grid({self._name: letters}))
        if self._commands:
            _say("", f"reproduce: {self._commands[0]}")
            return 1
        return 0 if "." in letters.values() else 2

    def _make_plans(self) -> list[Plan]:
        largest = max((sizes[-1] for sizes in self._options.size_ranges), default=1)
        if largest > settings.MOST_PROCESSES:
            raise SettingError(
                f"{largest} ranks are more than the limit of {settings.MOST_PROCESSES}."
            )
        plans = plans_for(settings.read_request([], {"init": False}), self._options.selection)
        if len({plan.backend for plan in plans}) > 1:
            raise SettingError(f"{self._asked.typed['default_backends']}: name one backend.")
        check_backend(plans[0])
        if all(plan.why_impossible for plan in plans):
            raise SettingError(plans[0].why_impossible)
        return plans

    def _run_plan(self, plan: Plan) -> str:
        """Returns its letter in the grid."""
        ranks = count(plan.size, "rank")
        if plan.why_impossible:
            _say(f"rankwise: left out, as {plan.why_impossible}")
            return "s"
        _say(f"rankwise: {self._name} on {ranks}{_circumstances(plan)}")
        try:
            made_a_group = self._script.run(
                plan, self._options.seed, partial(self._new_audience, plan), self._options.fault
            )
        except TooFewGpus as shortage:
            _say(f"rankwise: left out, as it {shortage}.")
            return "s"
        except SettingError as error:  # the virtual GPUs could not be built
            _say(f"rankwise: left out, as {error}")
            return "s"
        except RankFailure as failure:
            _say("", str(failure), "", f"rankwise: failed on {ranks}")
            point = {"fault": failure.target} if isinstance(failure, FailureAtPoint) else {}
            self._commands.append(self._asked.reproduce(size_ranges=plan.size, **point))
            return "F"
        _say(f"rankwise: passed on {ranks}" + ("" if made_a_group else f", but {NO_GROUP}"))
        return "."

    def _new_audience(self, plan: Plan) -> Audience:
        return Audience(Live(), self._new_trace(plan))

    def _new_trace(self, plan: Plan) -> Trace | None:
        if self._options.trace is None:
            return None
        file = self._options.trace / f"{Path(self._name).name}-{plan.size}ranks.json"

        def complain(error: OSError) -> None:
            print(f"rankwise: {file} is missing or cut short: {error.strerror}.", file=sys.stderr)

        return Trace(file, plan.size, complain)


def _circumstances(plan: Plan) -> str:
    nodes = f", on {plan.nodes} pretend nodes" if plan.nodes > 1 else ""
    return nodes + (", with virtual GPUs" if plan.virtual_gpus else "")


def _say(*lines: str) -> None:
    encoding = sys.stdout.encoding
    print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding), flush=True)
