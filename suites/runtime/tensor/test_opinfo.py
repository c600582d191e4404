"""Each op of torch's OpInfo database gives the plain tensor's values and gradients, or is refused.

The ops are dealt into parts by a hash of their names, and the default run takes the first.
"""

import importlib
import warnings
import zlib

import pytest

import rankwise
from suites.runtime.tensor.oracle import SWEEP_ALL, mesh_of

PARTS = 20
RANKS = 3  # OpInfo's lengths then give uneven and empty pieces

# What the manual says that a sharded tensor refuses, and a phrase of the error.
REFUSED = {"resize_": "changes a tensor's memory", "resize_as_": "changes a tensor's memory"}


def check_part(part):
    """For each op of the part, its number of calls and their errors."""
    warnings.simplefilter("ignore")
    opinfo = importlib.import_module("suites.runtime.tensor.opinfo")
    mesh = mesh_of(RANKS)
    names = sorted(name for name in opinfo.OPS if zlib.crc32(name.encode()) % PARTS == part)
    return {name: opinfo.check(name, mesh) for name in names}


@pytest.mark.parametrize("part", range(PARTS if SWEEP_ALL else 1))
def test_ops_equal_plain_torch(part):
    # Thread ranks build the database once between them.
    reports = rankwise.run(check_part, part, ranks=RANKS, backend="threads", timeout=600)
    faults = []
    for rank, report in enumerate(reports):
        for name, (calls, errors) in report.items():
            if name in REFUSED:
                assert len(errors) == calls
                errors = [error for error in errors if REFUSED[name] not in error]
            faults += [f"rank {rank}: {name}: {error}" for error in errors]
    assert not faults, "\n".join(faults)
    # Samples with no tensor to shard are left out, which must not empty the test.
    assert sum(calls > 0 for calls, _ in reports[0].values()) >= 15
