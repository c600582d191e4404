"""Drawn right programs raise no false alarm, and leave nothing out that could be checked."""

import os
import warnings

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import rankwise
from suites.harness.numerics.programs import Plan, Program
from suites.harness.numerics.transformer import Shape

PROGRAMS_A_LAUNCH = 100 if os.environ.get("RANKWISE_SOAK") else 1
# It is true of a right program too: in bfloat16, bugs and a ReLU's rounding overlap in size.
UNSURE_OF_EARLIER_STEPS = r"rankwise.compare left out\s+the steps before the block: .*ReLU.*$"
# Four ranks are the fewest that make a 2-D mesh.
SIZES = [pytest.param(n, marks=() if n == 4 else pytest.mark.slow) for n in range(1, 7)]


def divisors(number):
    return st.sampled_from([n for n in range(1, number + 1) if number % n == 0])


@st.composite
def plans(draw, ranks):
    tensor_ranks = draw(divisors(ranks))
    replicas = draw(divisors(ranks // tensor_ranks))
    tensor = draw(st.sampled_from(["by hand", "dtensor"]))
    has_dtensors = tensor == "dtensor" and tensor_ranks > 1
    sharding = ["fsdp2"] if has_dtensors else ["fsdp2", "shardwise", "shardwise mesh"]
    data = draw(st.sampled_from(sharding if has_dtensors else ["by hand", "ddp", *sharding]))
    precisions = ["float32", "bfloat16", "autocast", "float64"]
    shape = Shape(
        layers=draw(st.integers(1, 3)),
        heads=tensor_ranks * draw(st.integers(1, 2)),
        head_width=draw(st.sampled_from([8, 12])),
        vocabulary=draw(st.integers(3, 40)),
        length=draw(st.integers(2, 7)),
        relu=draw(st.booleans()),
        fused=not has_dtensors and draw(st.booleans()),
        tied=draw(st.booleans()),
        nested=draw(st.booleans()),
    )
    frozen = draw(st.sampled_from([(), ("norm",), ("blocks.0.", "bias")]))
    earlier_steps = draw(st.sampled_from([0, 0, 1, 3]))
    return Plan(
        shape=shape,
        mesh=(replicas, ranks // tensor_ranks // replicas, tensor_ranks),
        data=data,
        tensor=tensor,
        precision=draw(st.sampled_from(precisions + ["mixed"] * (data in sharding))),
        optimizer=draw(st.sampled_from(["sgd", "adamw"])),
        rows=draw(st.integers(1, 3)),
        micro_batches=(draw(st.integers(1, 3)), draw(st.integers(1, 2))),
        strided=draw(st.booleans()),
        reentrant=draw(st.sampled_from([None, False, True])),
        frozen=frozen,
        steps=draw(st.integers(0, 2) if earlier_steps else st.integers(1, 3)),
        earlier_steps=earlier_steps,
        seed=draw(st.integers(0, 10_000)),
    )


def draw_plans(ranks, count):
    drawn = []

    @seed(ranks)
    @settings(
        max_examples=10 * count,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(plans(ranks))
    def collect(plan):
        drawn.append(plan)

    collect()
    return drawn[9::10]  # Hypothesis begins with the simplest, and varies each a few times


def complaints_about(drawn):
    complaints = []
    for plan in drawn:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "rankwise.compare")
            if plan.shape.relu and plan.precision not in ("float32", "float64"):
                warnings.filterwarnings("default", UNSURE_OF_EARLIER_STEPS)
            try:
                Program(plan).run()
            except (AssertionError, UserWarning) as complaint:
                complaints.append(f"{plan}\n{complaint}")
    return complaints


@pytest.mark.parametrize("ranks", SIZES)
def test_right_programs_pass(ranks):
    drawn = draw_plans(ranks, PROGRAMS_A_LAUNCH)
    complaints, *_ = rankwise.run(
        complaints_about, drawn, ranks=ranks, backend="threads", timeout=6000
    )
    assert len(drawn) == PROGRAMS_A_LAUNCH
    assert not complaints, "\n\n".join(complaints)
