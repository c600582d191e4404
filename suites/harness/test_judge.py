"""The verdict layer by itself: events in, a ruling out, and no process started."""

import gc
import tracemalloc

import pytest
from expecttest import assert_expected_inline

from rankwise.verdict.cleanup import Cleanup
from rankwise.verdict.events import (
    Entered,
    Exited,
    Fenced,
    Finished,
    PhaseEnded,
    Received,
    SourceLine,
    Status,
    Withdrawn,
)
from rankwise.verdict.grid import grid
from rankwise.verdict.judge import Clear, Judge
from rankwise.verdict.signature import Group, Signature, Spec
from rankwise.verdict.text import spans

SITE = SourceLine("train.py", 41, "step", "dist.all_reduce(loss)")
FOUR = (Spec("float32", (4,)),)


class Ranks:
    def __init__(self, size):
        self.judge, self.size, self.tickets = Judge(size), size, [0] * size
        for rank in range(size):
            self.judge.feed(rank, PhaseEnded("setup", "passed"))

    def call(self, rank, op="all_reduce", group="0", tensors=FOUR, stream=None, **fields):
        members = Group(group, range(self.size), default=group == "0")
        self.judge.feed(rank, Entered(members, Signature(op, tensors, **fields), SITE, "", stream))
        self.tickets[rank] += 1
        return self.tickets[rank] - 1

    def wait(self, rank, *tickets, busy=False, probes=2):
        for _ in range(probes):
            self.judge.feed(rank, Status((tickets,) if tickets else (), busy, ()))

    def finish(self, *ranks):
        for rank in ranks or range(self.size):
            self.judge.feed(rank, PhaseEnded("call", "passed"))
            self.judge.feed(rank, PhaseEnded("teardown", "passed"))
            self.judge.feed(rank, Finished(True))
            self.wait(rank)

    def ruling(self, impatient=False):
        ruling = self.judge.rule(impatient)
        if isinstance(ruling, Clear):
            return "clear"
        return ruling and (ruling.kind, ruling.blamed)


def test_a_test_passes_only_when_every_rank_has_finished():
    ranks = Ranks(2)
    ranks.finish(0)
    assert ranks.ruling(impatient=True) is None
    ranks.finish(1)
    assert ranks.ruling() == "clear"


def test_a_mismatch_waits_for_the_rest_and_outranks_its_crash():
    ranks = Ranks(3)
    ranks.wait(0, ranks.call(0))
    ranks.call(1, "barrier", tensors=())
    ranks.judge.feed(1, Exited("was killed by SIGABRT", ()))
    assert ranks.ruling() is None
    assert ranks.ruling(impatient=True) == ("mismatch", (0, 1))
    ranks.wait(2, ranks.call(2))
    assert ranks.ruling() == ("mismatch", (1,))


def test_a_lost_peer_is_not_the_cause_even_when_it_is_heard_first():
    ranks = Ranks(2)
    ranks.wait(1, ranks.call(1))
    ranks.judge.feed(0, PhaseEnded("call", "failed", "Connection closed", lost_peer=True))
    ranks.wait(0)
    assert ranks.ruling() is None
    ranks.judge.feed(1, Exited("was killed by SIGKILL", ()))
    assert ranks.ruling() == ("crash", (1,))


@pytest.mark.parametrize("lost_peer", [True, False])
def test_a_lost_peer_points_to_the_ranks_that_had_finished(lost_peer):
    ranks = Ranks(3)
    ranks.finish(1)
    ranks.judge.feed(0, PhaseEnded("call", "failed", "Connection closed", lost_peer=lost_peer))
    assert ("rank 1 had finished" in ranks.judge.rule(impatient=True).body) == lost_peer


@pytest.mark.parametrize(
    ("status", "ruling"),
    [({}, ("deadlock", (0, 1))), ({"busy": True}, None), ({"probes": 1}, None)],
)
def test_a_cycle_is_proved_only_by_idle_ranks_seen_twice(status, ruling):
    ranks = Ranks(2)
    ranks.wait(0, ranks.call(0, "recv", peer=1))
    ranks.wait(1, ranks.call(1, "recv", peer=0), **status)
    assert ranks.ruling(impatient=True) == ruling


def test_a_receive_from_any_source_is_stuck_only_if_every_source_is():
    ranks = Ranks(3)
    ranks.wait(0, ranks.call(0, "recv"))
    ranks.finish(1)
    assert ranks.ruling(impatient=True) is None
    ranks.finish(2)
    assert ranks.ruling() == ("deadlock", (1, 2))


@pytest.mark.parametrize(("second", "ruling"), [(1, "clear"), (None, ("deadlock", (0,)))])
def test_a_receive_from_any_source_takes_the_send_that_it_heard(second, ruling):
    ranks = Ranks(3)
    ranks.call(1, "send", peer=0)
    ranks.call(2, "send", peer=0)
    ranks.judge.feed(0, Received(ranks.call(0, "recv"), 2))
    if second:
        ranks.call(0, "recv", peer=second)
    ranks.finish()
    assert ranks.ruling() == ruling


@pytest.mark.parametrize("refused", ["all_reduce", "all_gather"])
def test_a_withdrawn_call_never_took_place(refused):
    ranks = Ranks(2)
    ranks.call(0)
    ranks.judge.feed(1, Withdrawn(ranks.call(1, refused)))
    ranks.call(1)
    ranks.finish()
    assert ranks.ruling() == "clear"


def test_a_mismatch_is_in_doubt_until_the_backend_has_taken_both_calls():
    ranks = Ranks(2)
    ranks.wait(0, ranks.call(0))
    ticket = ranks.call(1, "all_gather")
    ranks.judge.feed(1, Status((), True, (), launching=True))
    assert ranks.judge.doubtful
    ranks.wait(1, ticket)
    assert not ranks.judge.doubtful


@pytest.mark.parametrize(("second", "ruling"), [("ba", ("deadlock", (0, 1))), ("ab", None)])
def test_nccl_groups_need_one_order_whatever_their_streams(second, ruling):
    ranks = Ranks(2)
    for rank, order in enumerate(("ab", second)):
        for stream, group in enumerate(order):
            ranks.call(rank, group=group, stream=stream)
    assert ranks.ruling(impatient=True) == ruling


def test_both_ends_of_a_message_may_be_withdrawn():
    ranks = Ranks(2)
    tickets = ranks.call(0, "send", peer=1), ranks.call(1, "recv", peer=0)
    for rank, ticket in enumerate(tickets):
        ranks.judge.feed(rank, Withdrawn(ticket))
    ranks.finish()
    assert ranks.ruling() == "clear"


@pytest.mark.parametrize(
    ("received", "ruling"),
    [((1, 2, 3), "clear"), ((2, 3, 4), "clear"), ((2, 3, 1), ("mismatch", (0, 1)))],
)
def test_tags_on_nccl_are_at_fault_only_if_they_would_pair_in_another_order(received, ruling):
    ranks = Ranks(2)
    for sent, wanted in zip((1, 2, 3), received, strict=True):
        ranks.call(0, "send", peer=1, tag=sent, stream=0)
        ranks.call(1, "recv", peer=0, tag=wanted, stream=0)
    ranks.finish()
    assert ranks.ruling(impatient=True) == ruling


def test_a_skip_outranks_a_rank_whose_stream_waits_for_it():
    ranks = Ranks(2)
    ranks.judge.feed(0, Fenced(ranks.call(0, stream=0), 0))
    ranks.judge.feed(1, PhaseEnded("call", "skipped"))
    ranks.wait(1)
    assert ranks.ruling() == "clear"


@pytest.mark.parametrize("stream", [None, 0])
def test_matched_calls_are_forgotten(stream):
    ranks = Ranks(2)

    def bytes_after(steps):
        for _ in range(steps):
            for rank in (0, 1):
                ticket = ranks.call(rank, stream=stream)
                ranks.judge.feed(rank, Fenced(ticket, 0))
                ranks.call(rank, ["send", "recv"][rank], peer=1 - rank)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early = bytes_after(2500)
        assert bytes_after(5000) - early < 200_000
    finally:
        tracemalloc.stop()


def test_a_thousand_ranks_that_all_differ_fit_a_screen():
    ranks = Ranks(1024)
    for rank in range(1024):
        ranks.call(rank, tensors=(Spec("float32", (max(rank - 511, 1),)),))
    assert_expected_inline(
        str(ranks.judge.rule(impatient=True)),
        """\
mismatch: ranks disagree on collective #1 of the default group

  ranks 0-512      all_reduce float32[1]   train.py:41   dist.all_reduce(loss)
  rank 513         all_reduce float32[2]   train.py:41   dist.all_reduce(loss)
  rank 514         all_reduce float32[3]   train.py:41   dist.all_reduce(loss)
  rank 515         all_reduce float32[4]   train.py:41   dist.all_reduce(loss)
  rank 516         all_reduce float32[5]   train.py:41   dist.all_reduce(loss)
  rank 517         all_reduce float32[6]   train.py:41   dist.all_reduce(loss)
  rank 518         all_reduce float32[7]   train.py:41   dist.all_reduce(loss)
  rank 519         all_reduce float32[8]   train.py:41   dist.all_reduce(loss)
  ranks 520-1023   (504 more, not shown)""",
    )


def test_spans_fold_runs():
    assert spans([3, 0, 1]) == "0-1,3"
    assert spans(range(0, 100, 2)) == "0,2,4,6,8,10,12,14,...,96,98"


def test_the_grid():
    rows = {"test_mean[gloo]": dict(enumerate("..F.F", 1)), "test_max[gloo]": {2: ".", 4: "F"}}
    assert_expected_inline(
        "\n".join(grid(rows)),
        """\
ranks                     1  2  3  4  5
test_mean[gloo]           .  .  F  .  F    smallest failing: 3
test_max[gloo]               .     F       smallest failing: 4""",
    )


def test_a_lone_skip_excuses_a_wait_in_the_others_teardown():
    ranks = Ranks(2)
    ranks.judge.feed(0, PhaseEnded("call", "skipped", "before it added a clean-up"))
    ranks.judge.feed(1, PhaseEnded("call", "passed"))
    ticket = ranks.call(1, "barrier")
    ranks.wait(0)
    ranks.wait(1, ticket)
    assert ranks.ruling() == "clear"
    cleanup = Cleanup(ranks.judge)
    ranks.judge.feed(0, PhaseEnded("teardown", "passed"))
    ranks.judge.feed(0, Finished(True))
    ranks.wait(0)
    ranks.wait(1, ticket)
    assert cleanup.over
    assert cleanup.verdict() is None


def test_the_last_agreed_call_does_not_depend_on_whose_news_comes_first():
    ranks = Ranks(3)
    for rank, op in enumerate(["all_reduce", "all_gather", "all_reduce"]):
        ranks.call(rank, "barrier", tensors=())
        ranks.call(rank, op)
    assert ranks.judge.rule(impatient=True).body.endswith("last agreed: #1 barrier")


def floats(count, dtype="float32"):
    return (Spec(dtype, (count,)),)


@pytest.mark.parametrize("sender_heard_first", [True, False])
@pytest.mark.parametrize("wrong", [None, 1, 2])
def test_messages_are_compared_while_several_receives_from_any_are_pending(
    wrong, sender_heard_first
):
    ranks = Ranks(3)

    def send():
        for rank in (1, 2):
            ranks.call(rank, "send", tensors=floats(4, "int32") if rank == wrong else FOUR, peer=0)

    def receive():
        for source, ticket in enumerate([ranks.call(0, "recv"), ranks.call(0, "recv")], 1):
            ranks.judge.feed(0, Received(ticket, source))

    for step in (send, receive) if sender_heard_first else (receive, send):
        step()
    ranks.finish()
    assert ranks.ruling() == (("mismatch", (0, wrong)) if wrong else "clear")


# Each word is a step of both ranks or of one: a barrier, a receive of so many elements from any
# source or from the named one, the news that the former was heard, or a send. gloo serves a named
# receive before an older one from any source, if both are pending when the send comes.
@pytest.mark.parametrize(
    ("program", "ruling"),
    [
        ("any:2 send:2 barrier named:3 send:3 heard", "clear"),
        ("any:2 send:3 barrier named:3 send:2 heard", ("mismatch", (0, 1))),
        ("any:2 named:3 barrier send:3 send:2 heard", "clear"),
        ("any:2 named:3 barrier send:2 send:3 heard", ("mismatch", (0, 1))),
        ("any:2 named:3 send:2 send:3 heard", "clear"),
        ("any:2 named:3 heard send:3 send:2", "clear"),
        ("any:2 named:3 send:2 send:2 heard", ("mismatch", (0, 1))),
        ("any:2 heard named:3 send:3 send:2", ("mismatch", (0, 1))),
        ("named:3 any:2 send:2 send:3 heard", ("mismatch", (0, 1))),
        ("any:2 named:2 send:2", ("deadlock", (1,))),
    ],
)
def test_a_named_receive_beside_one_from_any_source(program, ruling):
    ranks = Ranks(2)
    for word in program.split():
        step, _, count = word.partition(":")
        if step == "barrier":
            ranks.call(0, "barrier", tensors=())
            ranks.call(1, "barrier", tensors=())
        elif step == "any":
            from_any = ranks.call(0, "recv", tensors=floats(int(count)))
        elif step == "named":
            ranks.call(0, "recv", tensors=floats(int(count)), peer=1)
        elif step == "send":
            ranks.call(1, "send", tensors=floats(int(count)), peer=0)
        else:
            ranks.judge.feed(0, Received(from_any, 1))
    ranks.finish()
    assert ranks.ruling() == ruling


@pytest.mark.parametrize("refused_first", [True, False])
def test_a_withdrawn_send_leaves_its_receive_for_the_next(refused_first):
    ranks = Ranks(2)
    if not refused_first:
        ranks.call(0, "recv", peer=1)
    refused = ranks.call(1, "send", tensors=floats(9), peer=0)
    if refused_first:
        ranks.call(0, "recv", peer=1)
    ranks.judge.feed(1, Withdrawn(refused))
    ranks.call(1, "send", peer=0)
    ranks.finish()
    assert ranks.ruling() == "clear"


@pytest.mark.parametrize(
    ("summaries", "leader"),
    [(["OSError: reset", "KeyError: a"], 1), (["assert 1 == 2", "AssertionError: assert 0"], 0)],
)
def test_the_error_that_was_heard_first_leads_unless_the_ranks_raised_alike(summaries, leader):
    ranks = Ranks(2)
    for rank, summary in zip((1, 0), summaries, strict=True):
        ranks.judge.feed(rank, PhaseEnded("call", "failed", summary))
    assert f"(below, rank {leader})" in ranks.judge.rule().cause


@pytest.mark.parametrize(("third_waits", "ruling"), [(False, None), (True, ("deadlock", (0, 1)))])
def test_a_callback_that_may_yet_run_keeps_its_rank_alive(third_waits, ruling):
    ranks = Ranks(3)
    started = ranks.call(0, "recv", peer=2)
    waits = Status(((ranks.call(0, "recv", peer=1),),), False, (), callbacks=(started,))
    ranks.wait(1, ranks.call(1, "recv", peer=0))
    if third_waits:
        ranks.wait(2, ranks.call(2, "recv", peer=1))
    for _ in range(2):
        ranks.judge.feed(0, waits)
    assert ranks.ruling(impatient=True) == ruling
