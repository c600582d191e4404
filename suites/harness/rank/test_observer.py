"""What the observer and its hooks tell the supervisor, with stand-ins for torch's backend."""

import linecache
import pickle
import sys
import threading
import warnings
from datetime import timedelta
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

import rankwise
from rankwise.backends import GLOO
from rankwise.dispatch.calls import Call
from rankwise.dispatch.groups import GroupRequest
from rankwise.rank import context, frames, reporting, waiting
from rankwise.rank.messages import Job, Layout
from rankwise.rank.observer import Observer
from rankwise.verdict.events import Entered, GaveUp, Received, Unobservable, Withdrawn
from rankwise.verdict.operation import Operation

ALL_REDUCE = Operation("all_reduce", [torch.ones(2, 3)], reduce_op="SUM")


class Work(dist.Work):
    def _source_rank(self):
        return 0


class StandIn(Call):
    name = "c10d::shuffle_"

    def __init__(self, group, operation, launch, caller):
        self.group, self.operation, self._launch, self.caller = group, operation, launch, caller

    def argument(self, name, default):
        return default

    def launch(self):
        return self._launch()


class RankOne:
    """Rank 1 of 4, with the hooks of a process rank."""

    def __init__(self):
        self.sent = []
        self.observer = Observer(1, 4, lambda data: self.sent.append(pickle.loads(data[8:])))
        self.tracker = waiting.WaitTracker()

    def send(self, message):
        self.sent.append(message)

    def make_group(self, members=(), rank=1, size=4, backend="gloo"):
        request = GroupRequest(size, rank, members, backend, None, f"of {members}", {})
        made = dist.ProcessGroup(rank, size), None
        return reporting.report_group(lambda request: made, request)[0]

    def call(self, group, operation, launch=Work, caller=None):
        call = StandIn(group, operation, launch, caller or sys._getframe(1))
        return reporting.report_call(
            lambda call: self.tracker.follow_call(StandIn.launch, call), call
        )

    def waits(self):
        thread = threading.get_ident()
        return self.observer.waits_of({thread: frames.snapshot()[thread]}).get(thread)

    def wait(self, work, *args):
        """Return the tickets that it counts as waiting for meanwhile."""
        return self.tracker.wait(lambda *_: self.waits(), work, *args)


@pytest.fixture
def one(monkeypatch):
    one = RankOne()
    layout = Layout(4, GLOO, "cpu")
    monkeypatch.setattr(context, "running", context.Rank(1, layout, None, one.observer, None, one))
    return one


@pytest.fixture
def world(one):
    """The default group, whose making took ticket 0."""
    group = one.make_group()
    one.sent.clear()
    return group


def test_a_call_is_reported_with_its_line_before_it_is_launched(one, world):
    one.call(world, ALL_REDUCE, lambda: one.sent.append(bool(one.observer.launching)))
    entered, launching = one.sent
    assert str(entered.signature) == "all_reduce SUM float32[2,3]"
    assert entered.site.source.startswith("one.call(world, ALL_REDUCE")
    assert entered.group.default
    assert launching
    assert not one.observer.launching


def test_ranks_are_reported_by_their_global_numbers(one, world):
    pair = one.make_group([3, 1], size=2)
    work = one.call(pair, Operation("recv", [torch.ones(1)]))
    one.wait(work)
    one.call(pair, Operation("broadcast", [torch.ones(1)], root=0))
    made, _, received, broadcast = one.sent
    assert (made.signature.op, made.group.members) == ("new_group", (3, 1))
    assert received == Received(2, 3)
    assert broadcast.signature.root == 3


@pytest.mark.parametrize(
    ("op", "after"), [("barrier", [Withdrawn(1)]), ("monitored_barrier", [GaveUp(1)])]
)
def test_a_call_that_raises_is_withdrawn_unless_it_waited(one, world, op, after):
    with pytest.raises(ZeroDivisionError):
        one.call(world, Operation(op), lambda: 1 / 0)
    assert one.sent[1:] == after
    assert not one.observer.launching
    assert one.waits() is None


def test_only_a_wait_with_no_limit_counts_and_only_while_it_lasts(one, world):
    work = one.call(world, ALL_REDUCE)
    assert one.wait(work) == (1,)
    assert one.wait(work, timedelta(seconds=1)) is None
    assert one.wait(Work()) is None
    assert one.waits() is None
    assert [type(event) for event in one.sent] == [Entered]


def test_a_future_stands_for_its_call(one, world):
    work = one.call(world, ALL_REDUCE)
    future = one.tracker.get_future(lambda work: torch.futures.Future(), work)
    assert one.wait(future) == (1,)


def test_a_caller_waits_for_as_long_as_it_stays_on_the_instruction_that_made_the_call(one, world):
    def call_and_wait_in_cpp():
        one.call(world, ALL_REDUCE, caller=sys._getframe(1))
        return one.waits()

    assert call_and_wait_in_cpp() == (1,)
    assert one.waits() is None


def test_a_call_names_the_exception_that_is_being_handled(one, world):
    try:
        raise KeyError("the cause")
    except KeyError:
        one.call(world, ALL_REDUCE)
    one.call(world, ALL_REDUCE)
    during, after = one.sent
    assert during.handling.endswith("KeyError: 'the cause'")
    assert after.handling == ""


def test_groups_of_others_and_fake_ones_are_not_followed(one, world):
    for group in (one.make_group([0, 2], size=2), one.make_group([0, 1], size=2, backend="fake")):
        one.call(group, ALL_REDUCE)
    assert one.sent == []


def test_a_world_with_other_rank_numbers_ends_the_checking(one, world):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("error")
        one.call(one.make_group(rank=0), ALL_REDUCE)
        assert [type(event) for event in one.sent] == [Unobservable]
        one.make_group(rank=2)
    assert one.observer.left_work
    (warning,) = caught
    assert "cannot find a mismatch or a deadlock from here on" in str(warning.message)
    assert "reporting.report_group(" in linecache.getline(warning.filename, warning.lineno)


def test_other_rank_numbers_get_no_warning_where_nothing_was_to_be_checked(one, world):
    with warnings.catch_warnings(record=True) as caught:
        with rankwise.unchecked():
            one.make_group(rank=0)
        context.running.account = Mock()
        context.running.begin(Job(None, 0, checked=False))
        one.make_group(rank=0)
    assert caught == []


def test_a_failure_that_the_test_expects_ends_the_checking_once(one, world):
    one.observer.expects_failure = lambda: True
    one.call(world, ALL_REDUCE)
    one.call(world, ALL_REDUCE)
    assert [type(event) for event in one.sent] == [Unobservable, Entered, Entered]


def test_an_unknown_operator_is_launched_with_a_warning(one, world):
    with pytest.warns(RuntimeWarning, match="does not know c10d::shuffle_ of torch") as caught:
        work = one.call(world, Operation("unknown"))
    assert isinstance(work, Work)
    assert caught[0].filename == __file__
    assert one.sent == []


def test_a_line_that_never_waited_for_its_calls_is_warned_of_once(one, world):
    torchs = {"one": one, "world": world, "operation": ALL_REDUCE}
    source = "def all_reduce(): return one.call(world, operation)"
    exec(compile(source, dist.distributed_c10d.__file__, "exec"), torchs)
    one.wait(torchs["all_reduce"]())
    assert not one.observer.left_work
    for _ in range(2):
        torchs["all_reduce"]()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        one.observer.warn_of_unwaited()
    (warning,) = caught
    assert "all_reduce SUM float32[2,3] was started here" in str(warning.message)
    assert one.observer.left_work


def test_a_process_that_is_no_rank_reports_nothing(one, world):
    context.running = None
    assert one.wait(one.call(world, ALL_REDUCE)) is None
    assert one.sent == []


def test_a_wait_that_raised_leaves_the_ranks_unfit_for_another_test(one, world):
    with pytest.raises(ZeroDivisionError):
        one.tracker.wait(lambda work: 1 / 0, one.call(world, ALL_REDUCE))
    assert one.observer.left_work


def test_an_unchecked_block_of_a_wider_fixture_outlasts_a_test(one):
    with rankwise.unchecked():
        one.observer.begin(trace=False)
        assert not one.observer.checking
    assert one.observer.checking
