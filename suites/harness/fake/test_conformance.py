"""The same programs, and the same mistakes, on thread ranks and on real gloo."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import ones, zeros
from torch.distributed import ReduceOp

import rankwise
from suites.harness.fake import programs


@pytest.mark.parametrize(
    ("ranks", "device"),
    [
        (1, "cpu"),
        (2, "cpu"),
        (3, "cpu"),
        pytest.param(4, "cpu", marks=pytest.mark.slow),
        (2, "sim"),
    ],
)
def test_generated_programs_give_the_results_of_gloo(ranks, device):
    seeds = range(100 * ranks, 100 * ranks + 20)
    options = {"ranks": ranks, "device": device}
    expected = rankwise.run(programs.run_programs, seeds, device, backend="gloo", **options)
    actual = rankwise.run(
        programs.run_programs, seeds, device, backend="threads", seed=ranks, **options
    )

    assert set(programs.steps_taken(expected[0])) == set(programs.STEPS)
    for rank in range(ranks):
        for seed in seeds:
            assert actual[rank][seed] == expected[rank][seed], f"rank {rank}, program {seed}"


def test_sums_of_fractions_are_close_to_gloo_and_exactly_in_rank_order():
    def total():
        own = torch.randn(1000)
        dist.all_reduce(result := own.clone())
        return own, result

    (_, on_gloo), *_ = rankwise.run(total, ranks=4, backend="gloo")
    (a, on_threads), (b, _), (c, _), (d, _) = rankwise.run(total, ranks=4, backend="threads")

    torch.testing.assert_close(on_threads, on_gloo)
    assert torch.equal(on_threads, a + b + c + d)


# Each with a phrase of gloo's message, or "" where that is only a failed internal check.
MISTAKES = [
    ("can't be cast", lambda: dist.all_reduce(ones(2).int(), ReduceOp.AVG)),
    ("non-integral dtype", lambda: dist.all_reduce(ones(2), ReduceOp.BAND)),
    ("Invalid scalar type", lambda: dist.all_reduce(ones(2).short())),
    ("Invalid scalar type", lambda: dist.broadcast(ones(2).short(), 0)),
    ("ReduceOp.SUM", lambda: dist.all_reduce(ones(2).to_sparse(), ReduceOp.MAX)),
    ("invalid root rank: 5", lambda: dist.broadcast(ones(2), 5)),
    ("invalid root rank: 2", lambda: dist.reduce(ones(2), 2)),
    ("invalid tensor size", lambda: dist.group.WORLD.allreduce([ones(2), ones(3)])),
    ("same type", lambda: dist.group.WORLD.allreduce_coalesced([ones(2), ones(2).double()])),
    ("invalid tensor size", lambda: dist.all_gather([zeros(2), zeros(3)], ones(2))),
    ("expected length 2, got 1", lambda: dist.all_gather([zeros(2)], ones(2))),
    ("invalid tensor size", lambda: dist.all_gather_into_tensor(zeros(5), ones(2))),
    ("invalid tensor size", lambda: dist.all_gather_into_tensor(zeros(2, 2), ones(2))),
    ("invalid tensor size", lambda: dist.all_gather_into_tensor(zeros(2), ones(()))),
    ("invalid tensor type", lambda: dist.all_gather_into_tensor(zeros(4).double(), ones(2))),
    ("list size", lambda: dist.gather(ones(2), [zeros(2)], dist.get_rank())),
    ("invalid tensor size", lambda: dist.scatter(ones(2), [ones(2), ones(3)], dist.get_rank())),
    ("list size", lambda: dist.reduce_scatter(zeros(2), [ones(2)])),
    ("", lambda: dist.reduce_scatter_tensor(zeros(2), ones(5))),
    ("", lambda: dist.reduce_scatter_tensor(zeros(2).double(), ones(4))),
    ("total dim 0 size", lambda: dist.all_to_all_single(zeros(4), ones(4), [1, 1], [2, 2])),
    ("not equal to group size", lambda: dist.all_to_all_single(zeros(4), ones(4), [4], [4])),
    ("must be contiguous", lambda: dist.all_to_all_single(zeros(2, 2), ones(2, 2).t())),
    ("has to be contiguous", lambda: dist.isend(ones(2, 2).t(), 1 - dist.get_rank())),
    ("has to be contiguous", lambda: dist.irecv(ones(2, 2).t(), 1 - dist.get_rank())),
    ("Tag must be nonnegative", lambda: dist.isend(ones(2), 1 - dist.get_rank(), tag=-1)),
]
if programs.GLOO_HAS_ALL_TO_ALL:
    MISTAKES += [
        ("list size", lambda: dist.all_to_all([zeros(2)], [ones(2)])),
        ("invalid tensor size", lambda: dist.all_to_all([zeros(1), zeros(2)], [ones(1), ones(2)])),
    ]


def make_mistakes():
    warnings.simplefilter("ignore", FutureWarning)
    errors = []
    for phrase, mistake in MISTAKES:
        with pytest.raises((RuntimeError, ValueError), match=phrase or None) as caught:
            mistake()
        errors.append(isinstance(caught.value, RuntimeError))
    return errors


def test_bad_arguments_are_refused_as_on_gloo():
    expected = rankwise.run(make_mistakes, backend="gloo", check=False)
    assert rankwise.run(make_mistakes, backend="threads", check=False) == expected


@pytest.mark.ranks(2, backend="threads", only=True, check=False)
def test_arguments_that_gloo_would_corrupt_or_crash_on_are_refused(rank):
    for phrase, mistake in [
        (r"Pass tensor\.contiguous", lambda: dist.all_reduce(ones(2, 3)[:, 0])),
        ("do not divide equally", lambda: dist.all_to_all_single(zeros(3), ones(3))),
        ("no connection to rank 7", lambda: dist.isend(ones(2), 7)),
        (f"no connection to rank {rank}", lambda: dist.isend(ones(2), rank)),
    ]:
        with pytest.raises(RuntimeError, match=phrase):
            mistake()


def try_layouts(device):
    """Give each collective tensors of equal values, which lie differently in memory."""
    warnings.simplefilter("ignore", FutureWarning)
    rank = dist.get_rank()

    def tensor(layout, rows=2):
        strides = {"plain": (3, 1), "transposed": (1, rows), "gaps": (6, 2)}[layout]
        values = torch.arange(rows * 3.0).view(rows, 3) * (10 * rank + 1)
        return torch.zeros(rows * 6, device=device).as_strided((rows, 3), strides).copy_(values)

    def attempt(name, given, taken):
        source = tensor(given, 4 if name == "reduce_scatter_tensor" else 2)
        if name in ("all_reduce", "broadcast", "reduce"):
            getattr(dist, name)(source, *[0] * (name != "all_reduce"))
            return None if name == "reduce" and rank else source.tolist()
        target = tensor(taken, 4 if name == "all_gather_into_tensor" else 2)
        targets = [target, tensor(taken)]
        arguments = {
            "all_gather": (targets, source),
            "gather": (source, None if rank else targets, 0),
            "scatter": (target, None if rank else [source] * 2, 0),
            "reduce_scatter": (target, [source] * 2),
            "all_to_all": (targets, [source] * 2),
        }.get(name, (target, source))
        getattr(dist, name)(*arguments)
        return [each.tolist() for each in targets]

    # The layout on each rank, of the inputs and of the outputs.
    plain, transposed, gaps = [(layout,) * 2 for layout in ("plain", "transposed", "gaps")]
    mixed = "plain", "transposed"
    cases = [(transposed, transposed), (gaps, gaps)]
    cases += [pair for odd in (transposed, mixed, gaps) for pair in ((odd, plain), (plain, odd))]
    outcomes = {}
    for name in (
        *("all_reduce", "broadcast", "reduce", "all_gather", "all_gather_into_tensor", "gather"),
        *("scatter", "reduce_scatter", "reduce_scatter_tensor", "all_to_all", "all_to_all_single"),
    ):
        if name == "all_to_all" and not programs.GLOO_HAS_ALL_TO_ALL:
            continue
        expected = attempt(name, "plain", "plain")
        for given, taken in cases:
            # Gloo refuses these too, or one rank alone is refused and the other left waiting.
            if name == "all_to_all_single" and (given != plain or taken == mixed):
                continue
            if name == "scatter" and (given, taken) == (gaps, plain):
                continue
            try:
                right = attempt(name, given[rank], taken[rank]) == expected
            except RuntimeError as error:
                assert "contiguous" in str(error)
                right = None
            outcomes[name, given, taken] = right
    return outcomes


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_layouts_are_refused_exactly_where_gloo_gives_wrong_values(device):
    options = {"ranks": 2, "device": device, "check": False}
    on_gloo = rankwise.run(try_layouts, device, backend="gloo", **options)
    on_threads = rankwise.run(try_layouts, device, backend="threads", **options)

    for case in on_gloo[0]:
        expected = all(outcomes[case] for outcomes in on_gloo) or None
        assert [outcomes[case] for outcomes in on_threads] == [expected] * 2, case


@pytest.mark.ranks(2, backend="threads", only=True)
def test_sparse_tensors_that_are_not_coalesced_are_summed(rank):
    tensor = torch.sparse_coo_tensor([[rank, 0]], [1.0, 2.0], (3,), check_invariants=True)
    dist.all_reduce(tensor)
    assert tensor.is_coalesced()
    assert tensor.to_dense().tolist() == [5, 1, 0]


@pytest.mark.ranks(2, backend="threads", only=True, check=False)
def test_calls_that_disagree_raise_on_every_rank_and_compute_nothing(rank):
    tensor = torch.full((2,), rank + 1.0)
    for disagreement in [
        lambda: dist.broadcast(tensor, 0) if rank else dist.all_reduce(tensor),
        lambda: dist.all_reduce(tensor.view(torch.int32) if rank else tensor),
        lambda: dist.all_reduce(tensor[rank:]),
        lambda: dist.all_reduce(tensor, ReduceOp.MAX if rank else ReduceOp.SUM),
        lambda: dist.broadcast(tensor, rank),
        lambda: dist.all_to_all_single(tensor, ones(2), [1, 1], [2, 0]),
        lambda: dist.recv(tensor, 0) if rank else dist.send(ones(1), 1),
        lambda: dist.all_reduce(tensor[rank:], async_op=True).get_future().wait(),
    ]:
        with pytest.raises(RuntimeError, match="Ranks disagree"):
            disagreement()
    assert tensor.tolist() == [rank + 1.0] * 2


@pytest.mark.ranks(3, backend="threads")
def test_what_only_nccl_offers(rank, world_size):
    scaled = ones(2)
    dist.all_reduce(scaled, dist._make_nccl_premul_sum(rank + 1.0))
    assert scaled.tolist() == [world_size * (world_size + 1) / 2] * 2

    summed, shared = ones(1), torch.tensor([rank])
    manager = dist.distributed_c10d._coalescing_manager(device=torch.device("cpu"), async_ops=True)
    with manager as batch:
        dist.all_reduce(summed)
        dist.broadcast(shared, 0, async_op=True)
    batch.wait()
    assert (summed.item(), shared.item()) == (world_size, 0)


needs_gather_single = pytest.mark.skipif(
    not hasattr(dist, "gather_single"), reason="this torch has no gather_single"
)


@needs_gather_single
@pytest.mark.ranks(3, backend="threads", only=True)
def test_a_gather_into_one_tensor_holds_what_a_gather_into_a_list_does(rank):
    own = torch.arange(2.0) + 10 * rank
    parts = [zeros(2) for _ in range(3)]
    dist.gather(own, parts if rank == 1 else None, dst=1)
    for whole in (zeros(6), zeros(3, 2)):
        with rankwise.calls() as made:
            dist.gather_single(own, whole if rank == 1 else None, dst=1)
        assert str(made) == "gather_into_tensor float32[2] to 1"
        assert torch.equal(whole.flatten(), torch.cat(parts))
    for phrase, whole in (("expected 6 elements", zeros(5)), ("contiguous", zeros(2, 3).t())):
        with pytest.raises(RuntimeError, match=phrase):
            dist.gather_single(own, whole, dst=rank)


@needs_gather_single
@pytest.mark.ranks(2, backend="gloo", only=True)
def test_a_gather_into_one_tensor_is_observed_and_then_refused_by_gloo_itself(rank):
    with rankwise.calls() as made, pytest.raises(RuntimeError, match="gloo does not support"):
        dist.gather_single(ones(2), zeros(4), dst=0)
    assert str(made) == "gather_into_tensor float32[2] to 0"
    dist.barrier()
