"""The plans of a session's ranked items."""

from collections.abc import Callable

import pytest

from rankwise.launch.plan import Plan, plans_for
from rankwise.launch.settings import RankRequest
from rankwise.plugin import options

PARAMETER = "_rankwise_plan"  # an item carries its plan as this parameter, which gives it its id


def plan_of(item: pytest.Item) -> Plan | None:
    """None for an ordinary test."""
    callspec = getattr(item, "callspec", None)
    plan = callspec.params.get(PARAMETER) if callspec else getattr(item, "rank_plan", None)
    return plan if isinstance(plan, Plan) else None


def plans_in_session(request: RankRequest, config: pytest.Config) -> list[Plan]:
    chosen = config.stash[options.KEY]
    plans = plans_for(request, chosen.selection)
    for plan in plans:
        if plan.selected:
            chosen.check_limit(plan.size, plan.backend)
    return plans


def deselect(
    config: pytest.Config, items: list[pytest.Item], unwanted: Callable[[Plan], bool]
) -> None:
    kept, dropped = [], []
    for item in items:
        plan = plan_of(item)
        if plan and unwanted(plan):
            dropped.append(item)
        else:
            kept.append(item)
    if dropped:
        items[:] = kept
        config.hook.pytest_deselected(items=dropped)
