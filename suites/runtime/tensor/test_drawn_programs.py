"""Drawn shapes, placements, ops and options give the unsharded program's values and gradients."""

import collections
import itertools
import math

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings

import rankwise
from suites.runtime.tensor.oracle import SWEEP_ALL, mesh_of
from suites.runtime.tensor.programs import STEPS, check, programs

PROGRAMS_A_LAUNCH = 40

MESHES = [(1,), (2,), (3,), (4,), (5,), (2, 2)]
BACKENDS = ["threads", "gloo"]
# The default run has each mesh on one backend.
LAUNCHES = (
    list(itertools.product(MESHES, BACKENDS))
    if SWEEP_ALL
    else list(zip(MESHES, itertools.cycle(BACKENDS), strict=False))
)


def draw(count, salt):
    """A launch costs more than a program, so draw many first and run them all in one."""
    drawn = []

    @seed(salt)
    @settings(
        max_examples=count,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(programs)
    def collect(program):
        drawn.append(program)

    collect()
    return drawn


def check_all(drawn, mesh_shape):
    mesh, ran = mesh_of(*mesh_shape), collections.Counter()
    for program in drawn:
        try:
            ran.update(check(program, mesh))
        except Exception as error:
            raise AssertionError(f"check({program}, mesh_of{mesh_shape})") from error
    return ran


@pytest.mark.parametrize(("mesh_shape", "backend"), LAUNCHES, ids=str)
@pytest.mark.slow
def test_drawn_programs_match_the_unsharded_program(mesh_shape, backend):
    drawn = draw(PROGRAMS_A_LAUNCH, f"{mesh_shape} {backend}")
    ran, *_ = rankwise.run(
        check_all, drawn, mesh_shape, ranks=math.prod(mesh_shape), backend=backend
    )
    # Steps that plain torch refuses are left out, which must not empty the test.
    assert len(ran) > len(STEPS) / 2
    assert ran["backward"] > len(drawn) / 4
