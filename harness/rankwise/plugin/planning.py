"""The plans of a session's ranked items."""

from collections.abc import Callable
from dataclasses import replace

import pytest

from rankwise.launch.plan import Plan, plans_for
from rankwise.launch.settings import RankRequest
from rankwise.plugin import named_ids, options

PARAMETER = "_rankwise_plan"  # an item carries its plan as this parameter, which gives it its id
OWN_PLAN = pytest.StashKey[Plan]()  # that of an adopted item, which keeps its id


def plan_of(item: pytest.Item) -> Plan | None:
    """None for an ordinary test."""
    callspec = getattr(item, "callspec", None)
    plan = callspec.params.get(PARAMETER) if callspec else item.stash.get(OWN_PLAN, None)
    return plan if isinstance(plan, Plan) else None


def plans_in_session(
    request: RankRequest, node: pytest.Collector | pytest.Item, nodeid: str
) -> list[Plan]:
    """The plans of the test that has this id, in the file of this node."""
    chosen = node.config.stash[options.KEY]
    plans = {plan.id: plan for plan in plans_for(request, chosen.selection)}
    for plan in plans.values():
        if plan.selected:
            chosen.check_limit(plan.size, plan.backend)
    for named in named_ids.of_test(node.config, node.path, nodeid):
        backends = (named.backend,)
        selection = replace(
            chosen.selection, sizes=(named.size,), backends=backends, default_backends=backends
        )
        (plan,) = plans_for(request, selection)
        if plan.selected and named.size <= chosen.limit_on(named.backend):
            # Not selected, as of the items with this plan, only the named ones are to run.
            plans.setdefault(plan.id, replace(plan, selected=False))
    return list(plans.values())


def deselect(
    config: pytest.Config, items: list[pytest.Item], unwanted: Callable[[pytest.Item, Plan], bool]
) -> None:
    kept, dropped = [], []
    for item in items:
        plan = plan_of(item)
        if plan and unwanted(item, plan):
            dropped.append(item)
        else:
            kept.append(item)
    if dropped:
        items[:] = kept
        config.hook.pytest_deselected(items=dropped)
