"""The order in which hooks run, and what they can do to a call."""

import pytest

from rankwise.dispatch.hooks import Chain, Stage


def wrapping(name):
    return lambda proceed, text: f"{name}({proceed(text)})"


def test_hooks_run_by_stage_and_then_oldest_first():
    chain = Chain(str.upper)
    chain.add(Stage.LOWER, wrapping("lower"))
    chain.add(Stage.REPORT, wrapping("first"))
    chain.add(Stage.BEFORE, wrapping("before"))
    chain.add(Stage.REPORT, wrapping("second"))
    assert chain.run("x") == "before(first(second(lower(X))))"


def test_a_hook_may_pass_other_arguments_or_answer_itself():
    chain = Chain(str.upper)
    chain.add(Stage.FOLLOW, lambda proceed, text: proceed(text * 2))
    chain.add(Stage.SIMULATE, lambda proceed, text: "simulated" if text == "ss" else proceed(text))
    assert (chain.run("x"), chain.run("s")) == ("XX", "simulated")


def test_later_hooks_never_see_a_call_that_an_earlier_one_ended():
    def refuse(proceed, text):
        raise RuntimeError("refused")

    seen = []
    chain = Chain(seen.append)
    chain.add(Stage.REPORT, lambda proceed, text: seen.append(text))
    chain.add(Stage.BEFORE, refuse)
    with pytest.raises(RuntimeError, match="refused"):
        chain.run("x")
    assert seen == []
