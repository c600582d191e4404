"""Which crew `--rank-reuse` gives a test, and when it ends one, with no rank started."""

import pytest

from rankwise.backends import GLOO
from rankwise.launch.output import Captured
from rankwise.plugin import options
from rankwise.plugin.pytest_process.reuse import CrewPool
from rankwise.plugin.tasks import LeaveScopes, address_of
from rankwise.rank.messages import Layout
from rankwise.verdict.events import Finished, PhaseEnded
from suites.harness.scripted import PASSES, ScriptedCrew

TWO = Layout(2, GLOO, "cpu")
FAILS_TO_TEAR_DOWN = [*PASSES[:-2], PhaseEnded("teardown", "failed", "OSError"), Finished(True)]


class Source:
    why_not_forked = ""
    script = PASSES

    def start_crew(self, layout, item):
        crew = ScriptedCrew(*[[self.script] * layout.size] * 2)
        crew.layout = layout
        return crew


@pytest.fixture
def source():
    return Source()


@pytest.fixture
def pool(source, pytestconfig):
    return CrewPool(source, pytestconfig.stash[options.KEY])


@pytest.fixture
def items(request):
    """Two items of one class, one beside that class, and one of another file."""

    def item_in(parent, name):
        return pytest.Function.from_parent(parent, name=name, callobj=lambda: None)

    module = request.node.parent
    in_class = pytest.Class.from_parent(module, name="Source")
    other = pytest.Module.from_parent(module.parent, path=module.path.with_name("test_attempt.py"))
    parents = [in_class, in_class, module, other]
    return [item_in(parent, f"test_{number}") for number, parent in enumerate(parents)]


def kept(pool, items, layout=TWO, wide=None):
    pooled = pool.take(layout, items[0], wide or {})
    pool.keep(pooled, items[0], items[1])
    return pooled


def test_a_kept_crew_serves_the_next_test_of_its_layout_only(pool, items):
    pooled = kept(pool, items)
    assert pool.move_on(items[1], Captured()) == []
    assert pool.take(TWO._replace(size=3), items[1], {}) is not pooled
    assert pool.take(TWO, items[1], {}) is pooled
    assert (pooled.tests, pooled.crew.tasks, pooled.crew.ended) == (1, [], False)


def test_a_crew_that_lost_a_rank_while_idle_is_replaced(pool, items):
    pooled = kept(pool, items)
    pooled.crew.intact = False
    assert pool.take(TWO, items[1], {}) is not pooled
    assert (pooled.crew.tasks, pooled.crew.ended) == ([], True)


def test_a_crew_built_on_an_outdated_once_value_tears_down_and_is_replaced(pool, items):
    pooled = kept(pool, items, wide={("", "server"): b"port 1"})
    assert pool.take(TWO, items[1], {("", "server"): b"port 2"}) is not pooled
    assert (pooled.crew.tasks, pooled.crew.ended) == ([LeaveScopes(None)], True)


def test_an_idle_crew_leaves_each_scope_as_the_session_does(pool, items):
    pooled = kept(pool, items)
    assert pool.move_on(items[2], Captured()) == []
    assert (pooled.crew.tasks, pooled.crew.ended) == ([LeaveScopes(address_of(items[2]))], False)
    assert pool.move_on(None, Captured()) == []
    assert (pooled.crew.tasks[1:], pooled.crew.ended) == ([LeaveScopes(None)], True)


def test_a_fault_in_leaving_a_scope_is_reported_and_ends_the_crew(pool, source, items):
    source.script = FAILS_TO_TEAR_DOWN
    pooled = kept(pool, items)
    ((layout, verdict),) = pool.move_on(items[2], Captured())
    assert (layout, verdict.kind, pooled.crew.ended) == (TWO, "error", True)
    assert pool.take(TWO, items[2], {}) is not pooled


@pytest.mark.parametrize(("next_one", "ended"), [(2, False), (3, True)])
def test_clean_interpreters_end_with_the_file_that_they_collected(
    pool, source, items, next_one, ended
):
    source.why_not_forked = "this test says so"
    pooled = kept(pool, items)
    pool.move_on(items[next_one], Captured())
    assert pooled.crew.ended == ended


@pytest.mark.parametrize("layout", [TWO._replace(device="cuda"), TWO._replace(size=65)])
def test_a_crew_does_not_idle_on_gpus_or_past_the_limit_of_processes(pool, items, layout):
    pooled = kept(pool, items, layout)
    pool.move_on(items[1], Captured())
    assert pooled.crew.ended


def test_a_fault_of_a_crew_that_made_way_is_reported_as_that_test_ends(pool, source, items):
    source.script = FAILS_TO_TEAR_DOWN
    kept(pool, items, wide={("", "server"): b"port 1"})
    pool.take(TWO, items[1], {("", "server"): b"port 2"})
    assert [fault.verdict.kind for fault in pool.move_on(items[2], Captured())] == ["error"]
    assert pool.move_on(items[3], Captured()) == []
