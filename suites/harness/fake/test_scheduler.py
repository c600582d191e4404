"""The scheduler alone, in this process: it patches nothing."""

import threading

import pytest

from rankwise.fake.scheduler import DRIVER, Layers, Scheduler


class Log:
    def __init__(self):
        self.events = []

    def leave(self, rank):
        self.events.append(("leave", rank))

    def enter(self, rank):
        self.events.append(("enter", rank))


def order_of(scheduler, seed, steps=20):
    order = []

    def body(rank):
        for _ in range(steps):
            order.append((rank, scheduler.running))
            scheduler.offer()

    scheduler.start(body, seed)
    scheduler.run()
    return order


def test_the_seed_alone_decides_the_order():
    reused = Scheduler(4, Log())
    orders = [order_of(reused, seed) for seed in range(-5, 5)]

    assert orders == [order_of(Scheduler(4, Log()), seed) for seed in range(-5, 5)]
    assert len({tuple(order) for order in orders}) == len(orders)
    assert all(rank == running for order in orders for rank, running in order)
    assert reused.running is None


def test_some_seed_lets_one_rank_get_far_ahead():
    scheduler = Scheduler(2, Log())
    leaders = [{rank for rank, _ in order_of(scheduler, seed, 10)[:10]} for seed in range(20)]
    assert {0} in leaders
    assert {1} in leaders


def test_state_is_swapped_only_when_the_rank_changes():
    inner, outer = Log(), Log()
    order_of(Scheduler(1, Layers([inner], [outer])), seed=0)

    assert outer.events == [("enter", 0), ("leave", 0)]
    assert inner.events == [("leave", DRIVER), *outer.events, ("enter", DRIVER)]


def test_run_returns_when_no_rank_can_go_on():
    scheduler, finished, opened = Scheduler(3, Log()), [], []

    def body(rank):
        if rank == 0:
            scheduler.block(lambda: bool(opened))
        elif rank == 1:
            scheduler.pause()
            opened.append(True)
            scheduler.wake(0)
        finished.append(rank)

    scheduler.start(body, 0)
    scheduler.run()
    scheduler.run()
    assert finished == [2]
    with pytest.raises(RuntimeError, match="2 of 3 ranks are blocked or paused"):
        scheduler.start(body, 0)

    scheduler.resume()
    scheduler.run()
    assert finished == [2, 1, 0]


def test_timeouts_expire_in_order_without_real_waiting():
    scheduler, expired = Scheduler(3, Log()), []

    def body(rank):
        expired.append((rank, scheduler.block(lambda: False, timeout=3600.0 * (3 - rank))))

    scheduler.start(body, 0)
    scheduler.run()
    assert expired == [(2, False), (1, False), (0, False)]


def test_the_timeout_of_a_wait_that_is_over_wakes_nobody():
    scheduler, opened, checks = Scheduler(2, Log()), [], []

    def body(rank):
        if rank == 1:
            scheduler.block(lambda: False, timeout=1.0)
            opened.append(True)
            scheduler.wake(0)
        else:
            scheduler.block(lambda: bool(opened), timeout=5.0)
            scheduler.block(lambda: bool(checks.append(None)))

    scheduler.start(body, 0)
    scheduler.run()
    assert len(checks) == 1


def test_a_busy_rank_does_not_starve_a_sleeping_one():
    scheduler, awake, spins = Scheduler(2, Log()), [], []

    def body(rank):
        if rank == 0:
            awake.append(scheduler.block(lambda: False, timeout=0.01))
        while not awake and len(spins) < 100_000:
            spins.append(scheduler.offer())

    scheduler.start(body, 0)
    scheduler.run()
    assert len(spins) < 100_000


def test_a_blocked_rank_runs_its_errands_on_its_own_thread():
    scheduler, names = Scheduler(2, Log()), []

    def body(rank):
        if rank == 0:
            scheduler.block(lambda: bool(names))
        else:
            scheduler.assign(0, lambda: names.append(threading.current_thread().name))

    scheduler.start(body, 0)
    scheduler.run()
    assert names == ["rank 0"]


@pytest.mark.parametrize("where", ["enter", "leave", "body"])
def test_a_fault_of_the_harness_is_raised_from_run(where):
    def fail(rank):
        raise KeyError(where)

    state = Log()
    setattr(state, where, fail)
    scheduler = Scheduler(2, Layers([], [state]))
    scheduler.start(fail if where == "body" else lambda rank: None, 0)
    with pytest.raises(RuntimeError, match="cannot go on") as caught:
        scheduler.run()
    assert caught.value.__cause__.args == (where,)


def test_handovers_grow_in_proportion_to_the_ranks():
    def handovers(size):
        log, arrived = Log(), []
        scheduler = Scheduler(size, log)

        def barrier(rank):
            scheduler.offer()
            arrived.append(rank)
            if len(arrived) == size:
                for other in arrived:
                    scheduler.wake(other)
            scheduler.block(lambda: len(arrived) == size)

        scheduler.start(barrier, 0)
        scheduler.run()
        return len(log.events) // 2

    assert all(size <= handovers(size) <= 3 * size + 1 for size in (10, 100))
