"""The template imports dynamo and the compiler, and takes huge pages, only where that pays."""

from types import SimpleNamespace

import pytest

from rankwise.backends import GLOO, THREADS
from rankwise.launch.plan import Plan
from rankwise.plugin import options
from rankwise.plugin.planning import OWN_PLAN
from rankwise.plugin.pytest_process.sources import dynamo_pays, expected_forks
from suites.harness.sessions import run_pytest

# In a file of its own, where the session's guess does not see it.
HELPER = """
import os, sys, torch
from rankwise.rank.torch_internals import COMPILER_MODULES, DYNAMO

def describe(record_property):
    record_property("dynamo", DYNAMO in sys.modules)
    record_property("compiler", [name in sys.modules for name in COMPILER_MODULES])
    template = f"/proc/{os.getppid()}/task"
    with open(f"{template}/{os.getppid()}/children") as children:
        record_property("template", [len(os.listdir(template)), len(children.read().split())])
    record_property("drawn", torch.rand(1).item())

def optimise():
    torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()

def trace():
    x = torch.ones(1, requires_grad=True)
    torch.compile(lambda x: x * x, backend="aot_eager")(x).backward()
    assert x.grad.item() == 2
"""

TESTS = """
import pytest, helper

@pytest.mark.ranks(1, backend="gloo")
@pytest.mark.parametrize("number", range(4))
def test(number, record_property):
    helper.describe(record_property)
    if number:
        helper.WORK[number > 1]()
"""


@pytest.mark.slow
def test_the_template_imports_what_an_earlier_rank_has_had_to(tmp_path):
    (tmp_path / "helper.py").write_text(f"{HELPER}\nWORK = optimise, trace")
    (tmp_path / "test_needs.py").write_text(TESTS)
    session = run_pytest(tmp_path, cold=True)

    assert session.status == 0, session.output
    found = [result.properties for result in session.results.values()]
    assert [each["dynamo"] for each in found] == [False, False, True, True]
    assert [set(each["compiler"]) for each in found] == [{False}, {False}, {False}, {True}]
    assert found[-1]["template"] == [1, 1]  # its own thread, and this rank
    assert len({each["drawn"] for each in found}) == 1


@pytest.mark.parametrize(
    ("source", "items", "timeout", "pays"),
    [
        ("dist.all_reduce(total)", 4, 300, False),
        ("dist.all_reduce(total)", 5, 300, True),
        ("dist.all_reduce(total)", 1, 2, True),
        ("torch.optim.SGD(parameters)", 1, 300, True),
        ("torch.compile(model)", 1, 300, True),
        ("from torch.nn.parallel import DistributedDataParallel as DDP", 1, 300, True),
    ],
)
def test_only_a_few_plain_tests_with_time_to_spare_start_without_dynamo(
    tmp_path, source, items, timeout, pays
):
    class Item:
        path = tmp_path / "test_guess.py"
        stash = pytest.Stash()

    Item.path.write_text(source)
    Item.stash[OWN_PLAN] = Plan(2, GLOO, "cpu", timeout=timeout)
    assert dynamo_pays(SimpleNamespace(items=[Item() for _ in range(items)])) == pays


@pytest.mark.parametrize(
    ("reuse", "workers", "forks"), [(False, 1, 10), (False, 2, 5), (True, 1, 5)]
)
def test_the_forks_that_a_session_expects(reuse, workers, forks):
    plans = [Plan(4, GLOO, "cpu"), Plan(100, THREADS, "cpu"), Plan(3, GLOO, "cpu", start="spawn")]
    items = [SimpleNamespace(stash={OWN_PLAN: plan}) for plan in plans * 2]
    config = SimpleNamespace(
        stash={options.KEY: SimpleNamespace(reuse=reuse)}, workerinput={"workercount": workers}
    )
    assert expected_forks(SimpleNamespace(items=items, config=config)) == forks
