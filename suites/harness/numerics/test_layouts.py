"""The inference of layouts, and the explanation of differences. No rank is started."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise.numerics.diagnosis import diagnose
from rankwise.numerics.distance import distance, magnitude
from rankwise.numerics.layouts import best_fit
from rankwise.numerics.pairing import match
from rankwise.numerics.pieces import Piece

pytestmark = pytest.mark.usefixtures("one_thread")


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def allowed(reference):
    return 1e-5 * magnitude(reference)


def pieces_of(parts, **common):
    return [Piece((rank,), part, **common) for rank, part in enumerate(parts)]


def layout_of(whole, parts, addends=True):
    """None if the parts do not add up to the whole."""
    found = match([whole], pieces_of(parts), allowed, addends=addends)
    return found.fits[0].layout if found and found.agrees else None


def difference_of(whole, parts):
    fit = best_fit(whole, pieces_of(parts), allowed(whole), addends=False)
    assert not fit.agrees(allowed(whole))
    return diagnose(fit, allowed(whole))


def terms_of(whole, count):
    terms = [normal(*whole.shape, seed=1 + index) for index in range(count - 1)]
    return [*terms, whole - sum(terms)]


@st.composite
def tilings(draw):
    """A tensor, and its blocks: uneven, empty, repeated, and in any order."""
    shape = draw(st.lists(st.integers(1, 7), min_size=1, max_size=3))
    whole = normal(*shape, seed=draw(st.integers(0, 99)))
    kind = draw(st.sampled_from(["random", "constant", "sparse", "repeating"]))
    if kind == "constant":
        whole = torch.ones(shape)
    elif kind == "sparse":
        whole = whole * (whole > 1)
    elif kind == "repeating":
        whole = whole[:1].expand(shape).clone()
    parts = [whole]
    for dim in draw(st.sets(st.integers(0, len(shape) - 1), max_size=2)):
        cuts = sorted(draw(st.lists(st.integers(0, shape[dim]), max_size=2)))
        parts = [block for part in parts for block in part.tensor_split(cuts, dim)]
    return whole, draw(st.permutations(parts * draw(st.integers(1, 2))))


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(tilings())
def test_blocks_add_up_and_one_wrong_element_does_not(tiling):
    whole, parts = tiling
    assert layout_of(whole, parts, addends=False)

    spoiled = [part.clone(memory_format=torch.contiguous_format) for part in parts]
    max(spoiled, key=torch.numel).view(-1)[0] += 17
    assert not layout_of(whole, spoiled, addends=False)


WHOLE = normal(12, 6, 8)


@pytest.mark.parametrize(
    ("parts", "cut"),
    [
        ([WHOLE[rank::5] for rank in range(5)], (0,)),
        ([WHOLE[:, [0, 5]], WHOLE[:, [1, 4]], WHOLE[:, [2, 3]]], (1,)),
        ([WHOLE[r::2][..., [c, c + 2, c + 4, c + 6]] for r in (0, 1) for c in (0, 1)], (0, 2)),
        ([rows[:, some] for rows in WHOLE.chunk(2) for some in ([0, 1, 5], [2, 3, 4])], (0, 1)),
    ],
    ids=["every fifth row", "zigzag", "strided rows of fused columns", "zigzag under data"],
)
def test_slices_need_not_be_adjacent(parts, cut):
    layout = layout_of(WHOLE, parts)
    assert (layout.cut, layout.interleaved) == (cut, True)
    assert not layout_of(WHOLE, parts[1:])


@pytest.mark.parametrize("rows", ["strided", "zigzag"])
def test_a_long_dimension_may_have_gaps(rows):
    whole = normal(4097, 8)
    first, second, third, fourth = whole.chunk(4)
    zigzag = [torch.cat([first, fourth]), torch.cat([second, third])]
    parts = zigzag if rows == "zigzag" else [whole[::2], whole[1::2]]
    assert layout_of(whole, parts).interleaved
    parts[0] = parts[0].index_add(0, torch.tensor([2001]), torch.ones(1, 8))
    assert not layout_of(whole, parts)


def test_slices_must_keep_their_order():
    assert not layout_of(WHOLE, [rows.flip(0) for rows in WHOLE.chunk(2)])


@pytest.mark.parametrize("tensor_first", [True, False])
def test_addends_are_grouped_along_a_dimension_of_the_mesh(tensor_first):
    grid = [terms_of(rows, 3) for rows in WHOLE.chunk(2)]
    parts = list(itertools.chain(*(zip(*grid, strict=True) if tensor_first else grid)))
    layout = layout_of(WHOLE, parts)
    assert (layout.addends, layout.cut) == ("sum", (0,))
    assert not layout_of(WHOLE, parts, addends=False)


def test_losses_have_a_mean_that_follows_the_size_of_their_inputs():
    rows = normal(8, 3).square().split([2, 6, 0])
    pieces = [Piece((rank,), each.mean(), load=each.numel()) for rank, each in enumerate(rows)]
    whole = torch.cat(rows).mean()
    assert best_fit(whole, pieces, 1e-6, addends=True).layout.addends == "mean"
    assert not best_fit(whole * 1.01, pieces, 1e-6, addends=True).agrees(1e-6)


def test_equal_halves_are_not_addends():
    assert not layout_of(WHOLE, [WHOLE / 2, WHOLE / 2])


def test_a_parameter_may_be_flattened_first():
    assert layout_of(WHOLE, WHOLE.flatten().tensor_split([0, 100, 101]), addends=False)


def test_a_gradient_must_lie_where_its_parameter_does():
    known = best_fit(WHOLE, pieces_of(WHOLE.chunk(2)), 0, addends=False).places
    swapped = pieces_of(WHOLE.chunk(2)[::-1])
    assert best_fit(WHOLE, swapped, 0, addends=False).agrees(0)
    assert not best_fit(WHOLE, swapped, 0, addends=False, known=known).agrees(0)


@pytest.mark.parametrize("dim", [0, 1], ids=["batch first", "sequence first"])
@pytest.mark.parametrize(("ours", "theirs"), [(3, 1), (2, 2), (1, 3), (3, 2)])
def test_the_two_sides_may_cut_a_batch_differently(ours, theirs, dim):
    whole = WHOLE.transpose(0, dim)
    pieces = [
        Piece((rank,), values, call)
        for rank, rows in enumerate(whole.chunk(2, dim))
        for call, values in enumerate(rows.chunk(ours, dim))
    ]
    assert match(whole.chunk(theirs, dim), pieces, allowed, addends=True).agrees
    assert not match(whole.chunk(theirs, dim), pieces[:-1], allowed, addends=True).agrees


def test_calls_of_other_lengths_are_paired_by_shape():
    calls = [normal(2, 3, 4), normal(2, 5, 4)]
    assert match(calls, pieces_of(calls[::-1]), allowed, addends=True).agrees


def test_a_failure_names_the_call_of_the_reference():
    calls = [normal(4, 4, seed=seed) for seed in range(3)]
    pieces = [Piece((0,), values + (call == 2), call) for call, values in enumerate(calls)]
    assert match(calls, pieces, allowed, addends=True).failed_call == 2


@pytest.mark.parametrize("factor", [3.0, 0.25, -1.0, 0.0])
def test_a_factor_is_found_in_blocks_of_any_order(factor):
    blocks = [block * factor for rows in WHOLE.chunk(2) for block in rows.chunk(2, 2)]
    found = difference_of(WHOLE, blocks[::-1])
    assert (found.factor, found.layout.cut) == (pytest.approx(factor), (0, 2))


def test_terms_that_would_add_up_are_told_from_noise():
    assert difference_of(WHOLE, terms_of(WHOLE, 3)).total == "sum"
    assert difference_of(WHOLE, terms_of(3 * WHOLE, 3)).total == "mean"
    assert difference_of(WHOLE, terms_of(5 * WHOLE, 2)).total_factor == pytest.approx(2.5)
    found = difference_of(WHOLE, [WHOLE, normal(*WHOLE.shape, seed=1)])
    assert (found.factor, found.total, found.reordered, found.wrong) == (None, "", False, (1,))


def test_infinities_agree_only_in_the_same_places():
    masked = WHOLE.masked_fill(WHOLE > 1, -math.inf)
    assert layout_of(masked, masked.chunk(3)[::-1])
    assert layout_of(masked, [masked.clamp(min=torch.finfo().min)])
    assert not layout_of(masked, [masked + 1])
    assert difference_of(masked, [WHOLE]).reference_not_finite

    spoiled = masked.clone()
    spoiled[11, 0, :2] = math.nan
    found = difference_of(masked, spoiled.chunk(3))
    assert (found.not_finite, found.wrong) == ("2 NaN", (2,))


def micro_batches_of(whole, ranks, calls):
    """Each rank takes every n-th row, and cuts those into calls."""
    return [
        Piece((rank,), values, call)
        for rank in range(ranks)
        for call, values in enumerate(whole[rank::ranks].tensor_split(calls))
    ]


def with_fused_columns(pieces, sections, ranks):
    """Each piece's ranks have a share of each section of its columns."""
    return [
        Piece(
            (piece.ranks[0] * ranks + rank,),
            torch.cat(
                [each.chunk(ranks, -1)[rank] for each in piece.values.split(sections, -1)], -1
            ),
            piece.call,
        )
        for piece in pieces
        for rank in range(ranks)
    ]


@pytest.mark.parametrize("sections", [[12, 12, 12], [24, 6, 6]], ids=["equal", "grouped queries"])
@pytest.mark.parametrize(("rows", "calls"), [(12, 2), (21, 3)], ids=["even", "uneven"])
def test_fused_columns_of_strided_rows_in_micro_batches(sections, rows, calls):
    whole = normal(rows, 4, 36)
    pieces = with_fused_columns(micro_batches_of(whole, 3, calls), sections, 2)
    assert match([whole], pieces, allowed, addends=True).agrees
    assert not match([whole], pieces[1:], allowed, addends=True).agrees


def test_rows_that_repeat_leave_no_gap_in_fused_columns():
    whole = normal(3, 4, 36)[[0, 0, 1, 1, 2, 2, 0, 1]]
    whole[-1] = whole[-2]
    pieces = with_fused_columns(micro_batches_of(whole, 2, 2), [24, 6, 6], 2)
    assert match([whole], pieces, allowed, addends=True).agrees


def test_a_slice_that_rounding_brings_near_a_later_one_keeps_its_place():
    whole = normal(2, 96)
    whole[:, 40] = whole[:, 2] + 5e-5
    parts = [torch.cat([whole[:, :7], whole[:, 60:]], 1), whole[:, 7:60]]
    parts[0][:, 2] = whole[:, 40] + 1e-5
    assert match([whole], pieces_of(parts), allowed, addends=True).agrees


ALIKE = normal(1, 6, 8) + normal(12, 6, 8, seed=1) / 100  # as rows are where a bias outweighs them


def test_rows_within_the_tolerance_of_one_another_are_not_taken_for_addends():
    pieces = pieces_of([ALIKE[rank::3] for rank in range(3) for _ in range(2)])
    for share in torch.linspace(0.005, 0.015, 11).tolist():
        fit = best_fit(ALIKE, pieces, share * magnitude(ALIKE), addends=True)
        assert fit.agrees(share * magnitude(ALIKE))
        assert not fit.addends


def test_nor_for_replicas_that_differ():
    pieces = pieces_of([ALIKE[rank::3] for rank in range(3) for _ in range(2)])
    for share in torch.linspace(0.01, 0.02, 11).tolist():
        most = share * magnitude(ALIKE)
        assert best_fit(ALIKE, pieces, most, addends=True).spread[0] <= most / 2


def test_calls_that_pair_only_as_a_mean_are_paired_another_way():
    whole, most = ALIKE[[0, 0, 1, 1]], 0.7 * distance(ALIKE[0], ALIKE[1])
    pieces = [Piece((row // 2,), whole[row : row + 1], row % 2) for row in range(4)]
    found = match(whole.chunk(2), pieces, lambda reference: most, addends=True)
    assert found.agrees
    assert not any(fit.addends for fit in found.fits)


def test_so_are_calls_that_pair_only_as_replicas_that_differ():
    pieces = [
        Piece((2 * rank + copy,), values, call)
        for rank, rows in enumerate(ALIKE.chunk(3))
        for copy in range(2)
        for call, values in enumerate(rows.chunk(2))
    ]
    found = match(ALIKE.chunk(2), pieces, lambda each: 0.013 * magnitude(each), addends=True)
    assert found.agrees
    assert not any(fit.spread[0] for fit in found.fits)


@pytest.mark.parametrize("seed", range(10))
def test_a_wrong_replica_is_not_explained_away_as_other_rows(seed):
    whole = normal(1, 2, 8, seed=seed) + normal(6, 2, 8, seed=100 + seed) / 50
    first, second = whole.chunk(2)
    wrong = first + normal(3, 2, 8, seed=200 + seed) * 0.03
    most = 0.03 * magnitude(whole)
    fit = best_fit(whole, pieces_of([first, wrong, second, second]), most, addends=False)
    assert distance(first, wrong) > most / 2
    assert not fit.agrees(most) or fit.spread[0] > most / 2


def test_replicas_that_differ_are_not_taken_for_addends_or_other_rows():
    noise = normal(6, 6, 8, seed=1) * 1e-5
    parts = [rows + sign * noise for rows in WHOLE.chunk(2) for sign in (0.6, -0.6)]
    fit = best_fit(WHOLE, pieces_of(parts), allowed(WHOLE), addends=True)
    assert fit.agrees(allowed(WHOLE))
    assert fit.spread[0] > allowed(WHOLE) / 2
