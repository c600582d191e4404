"""A call is a mismatch exactly where real gloo gives it wrong values."""

import itertools

import pytest
import torch
import torch.distributed as dist

import rankwise
from rankwise.dispatch import calls
from rankwise.dispatch.hooks import Stage
from rankwise.dispatch.outlines import outline_of, traits_of
from rankwise.verdict.events import Entered, SourceLine
from rankwise.verdict.ledger import Ledger
from rankwise.verdict.signature import Group, signature_of
from suites.harness.fake.test_conformance import try_layouts


def record_layouts():
    """Each case of the conformance suite: whether gloo got it right, and this rank's signature."""
    signatures = []

    def record(proceed, call):
        sides = call.operation.inputs, call.operation.outputs
        outlines = ([outline_of(traits_of(each)) for each in side] for side in sides)
        signatures.append(signature_of(call.operation, *outlines, range(2)))
        return proceed(call)

    calls.add_hook(Stage.BEFORE, record)
    outcomes = try_layouts("cpu")
    recorded = iter(signatures)
    cases = {}
    for _, of_one_op in itertools.groupby(outcomes, key=lambda case: case[0]):
        next(recorded)  # the plain call that gave the expected values
        cases.update({case: (outcomes[case], next(recorded)) for case in of_one_op})
    return cases


def test_the_ledger_disputes_the_layouts_that_gloo_gets_wrong():
    by_rank = rankwise.run(record_layouts, check=False)
    disputed, wrong = set(), set()
    for case in by_rank[0]:
        ledger = Ledger(2)
        for rank, cases in enumerate(by_rank):
            right, signature = cases[case]
            site = SourceLine("", 0, "", "")
            ledger.enter(rank, "call", Entered(Group("0", range(2)), signature, site))
            if not right:
                wrong.add(case)
        if ledger.disputed:
            disputed.add(case)
    assert disputed == wrong
    assert len(wrong) > 10


def with_gaps():
    dist.all_reduce(torch.ones(4, 4)[:, :2] if dist.get_rank() else torch.ones(4, 2))


def expanded():
    dist.broadcast(torch.ones(1).expand(4), 0)


def channels_last_on_one_rank():
    formats = [torch.contiguous_format, torch.contiguous_format, torch.channels_last]
    dist.all_reduce(torch.ones(2, 3, 4, 5).to(memory_format=formats[dist.get_rank()]))


def scattered_into_a_transpose():
    rank = dist.get_rank()
    output = torch.ones(3, 2).t() if rank == 2 else torch.ones(2, 3)
    dist.scatter(output, None if rank else [torch.ones(2, 3)] * 3, 0)


def exchanged_from_channels_last():
    source = torch.ones(3, 3, 2, 2).to(memory_format=torch.channels_last)
    dist.all_to_all_single(torch.ones(3, 3, 2, 2), source)


def reduced_on_the_cpu_by_one_rank():
    dist.all_reduce(torch.ones(4, device="sim" if dist.get_rank() else "cpu"))


def sent_from_a_device_to_the_cpu():
    if dist.get_rank() == 0:
        dist.send(torch.ones(4, device="sim"), 1)
    elif dist.get_rank() == 1:
        dist.recv(torch.ones(4), 0)


@pytest.mark.parametrize("backend", ["gloo", "threads"])
@pytest.mark.parametrize(
    ("program", "blamed", "words"),
    [
        (with_gaps, (1, 2), "float32[4,2] strides 4,1"),
        (expanded, (0, 1, 2), "gloo would give wrong values in collective #1"),
        (channels_last_on_one_rank, (2,), "strides 60,1,15,3"),
        (scattered_into_a_transpose, (0, 2), "another order than rank 2's output"),
        (reduced_on_the_cpu_by_one_rank, (0,), "float32[4] on cpu"),
        (sent_from_a_device_to_the_cpu, (0, 1), "to 1 on sim"),
    ],
)
def test_the_verdict_names_the_layout(backend, program, blamed, words):
    device = "sim" if "cpu" in program.__name__ else "cpu"
    with pytest.raises(rankwise.RankFailure) as caught:
        rankwise.run(program, ranks=3, backend=backend, device=device)
    assert (caught.value.kind, caught.value.blamed) == ("mismatch", blamed)
    assert words in str(caught.value)


@pytest.mark.ranks(2, backend=["gloo", "threads"], only=True)
def test_strides_that_place_no_element_elsewhere_agree(rank):
    column = torch.ones(1, 4).t() if rank else torch.ones(4, 1)
    nothing = torch.ones(3, 0).t() if rank else torch.ones(0, 3)
    alike = torch.arange(6.0).view(3, 2).t()
    with rankwise.calls() as recorded:
        for tensor in (column, nothing, alike):
            dist.all_reduce(tensor)
    assert alike.tolist() == [[0, 4, 8], [2, 6, 10]]
    assert str(recorded).endswith("all_reduce SUM float32[2,3]")


def test_an_all_to_all_from_channels_last_into_plain_rows_is_a_mismatch():
    with pytest.raises(rankwise.RankFailure, match="mismatch: gloo would give wrong values"):
        rankwise.run(exchanged_from_channels_last, ranks=3)


@pytest.mark.ranks(2, backend="gloo", only=True)
def test_an_all_to_all_within_channels_last_is_right(rank):
    whole = torch.arange(48.0).view(2, 2, 3, 2, 2)
    source = whole[rank].to(memory_format=torch.channels_last)
    dist.all_to_all_single(target := torch.empty_like(source), source)
    assert torch.equal(target, whole[:, rank])
