"""What a test costs on rankwise, beside torch's harnesses."""

from collections.abc import Iterator
from functools import partial

from benchmarks.stopwatch import time_pytest
from benchmarks.table import Row, interleave, show

ours = partial(time_pytest, "ours")


def peer(subject, **options):
    return time_pytest(subject, "-p", "no:rankwise", **options)


def fresh_ranks(ranks):
    times = interleave(
        lambda: ours(tests=41, ranks=ranks).one_more_test,
        lambda: peer("multi_process", tests=3, ranks=ranks).one_more_test,
        rounds=3,
    )
    return Row(f"One more test, {ranks} fresh gloo ranks", "MultiProcessTestCase", 1 / 50, *times)


def reused_ranks(backend, subject, name, target):
    times = interleave(
        lambda: ours("--rank-reuse", f"--rank-backend={backend}", tests=200).seconds,
        lambda: peer(subject, tests=200).seconds,
        rounds=5,
    )
    return Row(f"200 tests, whole command, 2 reused ranks on {backend}", name, target, *times)


def many_threads():
    options = {"program": "all_reduce", "tests": 2, "ranks": 1024}
    name = "MultiThreadedTestCase"

    def theirs():
        return peer("multi_threaded", **options).one_more_test

    times = interleave(lambda: ours("--rank-backend=threads", **options).one_more_test, theirs, 5)
    yield Row("One more all-reduce test, 1,024 thread ranks", name, 0.5, *times)
    times = interleave(lambda: 1024 * peer("unranked", tests=1024).one_more_test, theirs, 3)
    yield Row("Its floor: 1,024 empty tests in plain pytest", name, None, *times)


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
    yield fresh_ranks(2)
    yield fresh_ranks(4)
    yield injected_kill(2)
    yield reused_ranks("gloo", "continuous", "MultiProcContinuousTest", 0.8)
    yield reused_ranks("threads", "multi_threaded", "MultiThreadedTestCase", 1.0)
    yield from many_threads()
    yield idle_plugin()


if __name__ == "__main__":
    show(rows())
