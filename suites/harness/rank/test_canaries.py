"""Fails when a library renames a file or a function that rankwise knows frames by."""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pluggy
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel

import rankwise
from rankwise import plugin
from rankwise.dispatch import calls
from rankwise.dispatch.hooks import Stage
from rankwise.rank import frames, process, torch_internals
from rankwise.rank.frames import Origin
from rankwise.rank.idle_threads import IDLE_LOOPS, may_make_calls


def find_callers():
    """The innermost frame of each call, and the origins of the frames up to this file's."""
    seen = []

    def note(proceed, call):
        stack = [frame.f_code for frame in frames.outwards(call.caller)]
        origins = [frames.origin(code.co_filename) for code in stack]
        inside = set(origins[: origins.index(Origin.USER)])
        seen.append((stack[0].co_filename, stack[0].co_name, inside))
        return proceed(call)

    def take():
        taken = seen.copy()
        seen.clear()
        return taken

    calls.add_hook(Stage.BEFORE, note)
    callers = {}
    dist.all_reduce(torch.ones(1))
    callers["direct"] = take()
    functional.wait_tensor(functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD))
    callers["functional"] = take()
    model = DistributedDataParallel(torch.nn.BatchNorm1d(2))
    for _ in range(2):  # the second step rebuilds the buckets
        model(torch.randn(3, 2)).sum().backward()
    callers["ddp"] = take()
    return callers


@pytest.fixture(scope="module")
def callers():
    return rankwise.run(find_callers, ranks=2, backend="gloo")[0]


def test_a_direct_call_passes_only_the_files_known_as_c10d(callers):
    ((_, _, origins),) = callers["direct"]
    assert origins == {Origin.C10D}


def test_a_functional_collective_starts_from_the_file_that_calls_operators(callers):
    ((file, _, _),) = callers["functional"]
    assert file.endswith(torch_internals.CALLS_OPERATORS)


def test_ddp_makes_its_calls_from_the_functions_that_are_listed(callers):
    names = {name for _, name, _ in callers["ddp"]}
    assert names == {torch_internals.RUNS_BACKWARD, *torch_internals.WAIT_IN_CPP}


def test_monitored_barrier_asks_for_the_backend_itself():
    function = dist.monitored_barrier
    assert function.__code__.co_name == "monitored_barrier"
    assert "get_backend" in function.__code__.co_names


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        (sys.modules["_pytest.runner"], Origin.ENTRY),
        (pluggy, Origin.ENTRY),
        (process, Origin.ENTRY),
        (plugin, Origin.ENTRY),
        (calls, Origin.OURS),
        (torch.nn, Origin.TORCH),
        (threading, Origin.PYTHON),
        (numpy, Origin.LIBRARY),
        (sys.modules[__name__], Origin.USER),
    ],
)
def test_whose_a_file_is(module, expected):
    assert frames.origin(module.__file__) is expected


def stack_once_parked(thread):
    """The stack of a thread, once it waits for a lock or a socket."""
    while True:
        steps = frames.snapshot()[thread.ident]
        if steps[0][0].co_name in ("wait", "_worker", "select"):
            return steps
        thread.join(0.001)


def test_a_timer_may_yet_make_calls():
    timer = threading.Timer(600, print)
    timer.start()
    try:
        assert may_make_calls(stack_once_parked(timer))
    finally:
        timer.cancel()
        timer.join()


def test_a_thread_of_a_pool_may_make_calls_only_while_it_has_a_task():
    gate = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(threading.current_thread).result()
        idle = stack_once_parked(worker)
        pool.submit(gate.wait)
        busy = idle
        while busy[0][0].co_name != "wait":
            busy = stack_once_parked(worker)
        gate.set()
    assert (may_make_calls(idle), may_make_calls(busy)) == (False, True)


def test_a_thread_in_an_event_loop_may_make_calls():
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        assert may_make_calls(stack_once_parked(thread))
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@pytest.mark.parametrize("file", [file for file in IDLE_LOOPS if not file.startswith("tqdm")])
def test_each_idle_loop_is_where_it_is_looked_for(file):
    root = Path(torch.__file__).parents[1] if "torch" in file else Path(threading.__file__).parent
    source = (root / file).read_text()
    assert all(f"def {function}(" in source for function in IDLE_LOOPS[file])


def test_the_monitor_of_tqdm_makes_no_calls():
    tqdm = pytest.importorskip("tqdm")
    monitor = tqdm.TMonitor(tqdm.tqdm, 600)
    try:
        assert not may_make_calls(stack_once_parked(monitor))
    finally:
        monitor.exit()
