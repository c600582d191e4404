"""What a test costs on rankwise, beside torch's harnesses."""

from collections.abc import Iterator
from functools import partial

from benchmarks.stopwatch import time_pytest
from benchmarks.table import Row, beside, interleave, show

ours = partial(time_pytest, "ours")


def peer(subject, **options):
    return time_pytest(subject, "-p", "no:rankwise", **options)


def daily_loop():
    simple, with_ddp, floor, theirs = beside(
        lambda: peer("plain").seconds,
        lambda: ours(program="all_reduce").seconds,
        lambda: ours(program="ddp_step").seconds,
        lambda: peer("plain", program="optimiser").seconds,
        rounds=4,
    )
    name = "a plain test that imports torch"
    yield Row("One all-reduce test on 2 ranks, whole command", name, 1.25, simple, theirs)
    yield Row("One DDP test on 2 ranks, whole command", name, 1.25, with_ddp, theirs)
    yield Row("Its floor: a plain test that makes an optimiser", name, None, floor, theirs)


def two_fresh_ranks():
    times, floor, theirs = beside(
        lambda: peer("multi_process", tests=2).one_more_test,
        lambda: ours(tests=101).one_more_test,
        lambda: peer("forked", tests=21).one_more_test,
        rounds=3,
    )
    name = "MultiProcessTestCase"
    yield Row("One more test, 2 fresh gloo ranks", name, 1 / 75, times, theirs)
    yield Row("Its floor: 2 bare forks that run the test's body", name, None, floor, theirs)


def four_fresh_ranks():
    times = interleave(
        lambda: ours(tests=41, ranks=4).one_more_test,
        lambda: peer("multi_process", tests=2, ranks=4).one_more_test,
        rounds=2,
    )
    return Row("One more test, 4 fresh gloo ranks", "MultiProcessTestCase", 1 / 50, *times)


def reused_gloo_ranks():
    times = interleave(
        lambda: ours("--rank-reuse", tests=200).seconds,
        lambda: peer("continuous", tests=200).seconds,
        rounds=2,
    )
    work = "200 tests, whole command, 2 reused ranks on gloo"
    return Row(work, "MultiProcContinuousTest", 0.8, *times)


def alone(subject="alone", **options):
    """Without pytest's capture of output and logs, which thread ranks do in a cheaper way."""
    return time_pytest(subject, "-p", "no:rankwise", "-p", "no:logging", "-s", ranks=1, **options)


def reused_threads():
    times, floor, theirs = beside(
        lambda: peer("multi_threaded", tests=200).seconds,
        lambda: ours("--rank-reuse", "--rank-backend=threads", tests=200).seconds,
        lambda: alone(tests=400).seconds,
        rounds=4,
    )
    name = "MultiThreadedTestCase"
    yield Row("200 tests, whole command, 2 reused ranks on threads", name, 0.8, times, theirs)
    yield Row("Its floor: 400 plain tests on a group of one", name, None, floor, theirs)


def many_threads():
    options = {"program": "all_reduce", "tests": 2, "ranks": 1024}
    times, floor, theirs = beside(
        lambda: peer("multi_threaded", **options).one_more_test,
        lambda: ours("--rank-backend=threads", **options).one_more_test,
        lambda: 1024 * alone("alone_and_fresh", program="all_reduce", tests=1024).one_more_test,
        rounds=5,
    )
    name = "MultiThreadedTestCase"
    yield Row("One more all-reduce test, 1,024 thread ranks", name, 1.0, times, theirs)
    work = "Its floor: 1,024 plain tests that each make a thread and a group"
    yield Row(work, name, None, floor, theirs)


def injected_kill(ranks):
    """The run that counts the points is charged to them."""
    points = 5 * ranks  # as in subjects/injecting.py
    times = interleave(
        lambda: time_pytest("injecting", tests=3, ranks=ranks).one_more_test / points,
        lambda: ours(tests=21, ranks=ranks).one_more_test,
        rounds=3,
    )
    return Row(f'One point of inject("kill"), {ranks} gloo ranks', "one fresh test", 3.0, *times)


def idle_plugin():
    times = interleave(
        lambda: time_pytest("unranked").seconds, lambda: peer("unranked").seconds, 21
    )
    return Row("A session with no ranked test", "no plugin", 0.03, *times, extra_seconds=True)


def rows() -> Iterator[Row]:
    yield from daily_loop()
    yield from two_fresh_ranks()
    yield four_fresh_ranks()
    yield injected_kill(2)
    yield reused_gloo_ranks()
    yield from reused_threads()
    yield from many_threads()
    yield idle_plugin()


if __name__ == "__main__":
    show(rows())
