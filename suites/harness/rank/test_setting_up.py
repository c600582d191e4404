"""What a rank process loads, and what is reported when it cannot be set up."""

import pytest

from suites.harness.sessions import run_pytest

TESTS = """
import sys

import pytest
import torch.distributed as dist

@pytest.mark.ranks(2, backend="gloo")
def test_gloo():
    dist.barrier()
    assert not {"rankwise.fake", "rankwise.devices.sim"} & set(sys.modules)

@pytest.mark.ranks(2, backend="threads")
def test_threads():
    dist.barrier()

@pytest.mark.ranks(2, backend="gloo", device="sim")
def test_sim():
    dist.barrier()
"""

NO_THREAD = """
import _thread, threading

def refuse(*args):
    raise RuntimeError("can't start new thread")

def start(thread, start=threading.Thread.start):
    (refuse if thread.name == "rank 1" else start)(thread)
"""

# What a conftest breaks, and how the report of each test that it costs begins.
BREAKAGES = {
    "names that one feature needs": (
        "import torch._dynamo\ndel torch._C._current_autograd_node, torch._C._acc",
        {
            "threads": "cannot provide thread ranks with torch",
            "sim": "cannot provide the sim device with torch",
        },
    ),
    "a name that all ranks need": (
        "import torch._dynamo\ndel torch._C._dispatch_keyset_full_after",
        dict.fromkeys(("gloo", "threads", "sim"), "cannot provide ranks with torch"),
    ),
    "the thread that listens": (
        f"{NO_THREAD}\n_thread.start_new_thread = refuse",
        dict.fromkeys(("gloo", "threads", "sim"), "can't start new thread"),
    ),
    "the thread of a rank": (
        f"{NO_THREAD}\nthreading.Thread.start = start",
        {"threads": "can't start new thread"},
    ),
}


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_what_cannot_be_set_up_costs_the_tests_that_need_it_one_plain_error(tmp_path, breakage):
    conftest, errors = BREAKAGES[breakage]
    (tmp_path / "conftest.py").write_text(conftest)
    (tmp_path / "test_features.py").write_text(TESTS)
    session = run_pytest(tmp_path)

    assert len(session.results) == 3, session.output
    for name, result in session.results.items():
        feature = name.removeprefix("test_").partition("[")[0]
        if feature in errors:
            assert (result.outcome, result.verdict[0]) == ("setup error", "error"), result.text
            assert errors[feature] in result.text.strip().splitlines()[0], result.text
        else:
            assert result.outcome == "passed", result.text
