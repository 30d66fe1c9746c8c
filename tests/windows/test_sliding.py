import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from feeds import DataError, RecipeError, SlidingWindow
from tests.windows.plain import EDGES, box, cases, numbered, plain_pieces

ROW = np.arange(10)
LIBRARIES = pytest.mark.parametrize("make", [np.asarray, torch.as_tensor], ids=["numpy", "torch"])


def lists(pieces):
    return [piece.tolist() for piece in pieces]


@pytest.mark.parametrize("rank", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("edge", EDGES)
@settings(max_examples=20)
@given(data=st.data())
def test_slice_equals_plain_loops_over_numpy_pad(rank, edge, data):
    window, shape = data.draw(cases([rank], [edge]))
    x = numbered(shape)
    expected = plain_pieces(x, window)
    assert lists(window.slice(x)) == lists(piece for _, piece in expected)
    assert lists(window.slice(torch.from_numpy(x))) == lists(piece for _, piece in expected)
    assert window.origins(shape).tolist() == [list(origin) for origin, _ in expected]


@pytest.mark.parametrize("rank", [1, 2, 3, 4, 5])
@settings(max_examples=40)
@given(data=st.data(), make=st.sampled_from([np.asarray, torch.as_tensor]))
def test_unslice_gives_x_where_covered_and_value_elsewhere(rank, data, make):
    window, shape = data.draw(cases([rank]))
    x, times = numbered(shape, "float32"), np.zeros(shape)
    sizes = [n if size == -1 else size for n, size in zip(shape, window.size, strict=True)]
    for origin, _ in plain_pieces(x, window):
        times[box(origin, sizes)] += 1
    pieces = window.slice(make(x))
    for blend, covered in {"avg": x, "gaussian": x, "sum": x * times}.items():
        whole = np.asarray(window.unslice(pieces, shape, blend=blend))
        np.testing.assert_allclose(whole, np.where(times, covered, -7), rtol=2e-6)
    assert np.array_equal(x, numbered(shape))


@LIBRARIES
@pytest.mark.parametrize(
    ("edge", "third"),
    {
        "drop": [],
        "partial": [[8, 9]],
        "constant": [[8, 9, -1, -1]],
        "mirror": [[8, 9, 8, 7]],
        "nopad": [[6, 7, 8, 9]],
    }.items(),
)
def test_the_five_edges(edge, third, make):
    pieces = SlidingWindow(4, edge=edge, value=-1).slice(make(ROW))
    assert lists(pieces) == [[0, 1, 2, 3], [4, 5, 6, 7], *third]


@pytest.mark.parametrize("edge", EDGES)
def test_no_piece_follows_the_one_that_reaches_the_end(edge):
    assert SlidingWindow(4, 3, edge=edge).origins([10]).tolist() == [[0], [3], [6]]


@pytest.mark.parametrize("edge", EDGES)
def test_a_stride_past_the_end_gives_one_piece(edge):
    assert lists(SlidingWindow(4, 20, edge=edge).slice(ROW)) == [[0, 1, 2, 3]]


def test_gaps_hold_the_value():
    window = SlidingWindow(2, 4, value=-1)
    assert window.unslice(window.slice(ROW), [10]).tolist() == [0, 1, -1, -1, 4, 5, -1, -1, 8, 9]


def test_a_window_longer_than_the_axis():
    def cut(edge):
        return lists(SlidingWindow(8, edge=edge).slice(np.array([1, 2, 3])))

    assert cut("drop") == []
    assert cut("partial") == [[1, 2, 3]]
    assert cut("constant") == [[1, 2, 3, 0, 0, 0, 0, 0]]
    assert cut("mirror") == [[1, 2, 3, 2, 1, 2, 3, 2]]
    with pytest.raises(RecipeError, match=r"shape \(3,\).*window of \(8,\)"):
        cut("nopad")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SlidingWindow(4, 0), r"size \(4,\) and stride \(0,\)"),
        (lambda: SlidingWindow((4, 0), 2), r"size \(4, 0\) and stride \(2, 2\)"),
        (lambda: SlidingWindow((4, 4), (2,)), r"size \(4, 4\) and stride \(2,\)"),
        (lambda: SlidingWindow((4, 4)).slice(ROW), r"1 axes, \(10,\), but the window has 2"),
        (lambda: SlidingWindow(4.0), "whole numbers"),
        (lambda: SlidingWindow(()), "whole numbers"),
        (lambda: SlidingWindow(10**30), r"below 2\*\*62"),
        (lambda: SlidingWindow(4, edge="reflect"), "'mirror'"),
        (lambda: SlidingWindow(4, value="0"), "must be a number"),
        (lambda: SlidingWindow(4).unslice([], [3], blend="max"), "'gaussian'"),
        (lambda: SlidingWindow(4).unslice([], [-1]), "negative length"),
        (lambda: SlidingWindow(4, edge="constant", value=-1).slice(ROW.astype("u1")), "uint8"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(RecipeError, match=message):
        make()


def test_wrong_pieces_are_refused():
    window = SlidingWindow(4, 2)
    pieces = window.slice(ROW)
    with pytest.raises(DataError, match=r"got 3 pieces.*into 4"):
        window.unslice(pieces[:3], [10])
    with pytest.raises(DataError, match=r"at \(6,\) has shape \(1,\), not \(4,\)"):
        window.unslice([*pieces[:3], ROW[:1]], [10])
    with pytest.raises(DataError, match="is float64, but the first was int64"):
        window.unslice([*pieces[:3], np.zeros(4)], [10])


@LIBRARIES
@pytest.mark.parametrize("edge", ["mirror", "constant"])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "uint16", "int64", "float16"])
def test_filling_keeps_the_dtype(make, edge, dtype):
    x = make(ROW.astype(dtype))
    assert {piece.dtype for piece in SlidingWindow(4, edge=edge).slice(x)} == {x.dtype}


@LIBRARIES
def test_a_large_value_is_exact(make):
    window = SlidingWindow(3, 4, edge="constant", value=2**53 + 1)
    pieces = window.slice(make(ROW))
    assert pieces[-1].tolist() == [8, 9, 2**53 + 1]
    assert window.unslice(pieces, [10], blend="sum").tolist()[3] == 2**53 + 1


@LIBRARIES
@pytest.mark.parametrize(
    ("dtype", "summed", "averaged"),
    [
        ("bool", "int64", "float32"),
        ("uint8", "uint8", "float32"),
        ("uint16", "uint16", "float32"),
        ("int32", "int32", "float64"),
        ("uint64", "uint64", "float64"),
        ("float16", "float16", "float16"),
        ("float64", "float64", "float64"),
        ("complex64", "complex64", "complex64"),
    ],
)
def test_the_dtype_of_the_result(make, dtype, summed, averaged):
    window = SlidingWindow(4, 2)
    pieces = window.slice(make(ROW.astype(dtype)))
    for blend, expected in {"sum": summed, "avg": averaged, "gaussian": averaged}.items():
        assert np.asarray(window.unslice(pieces, [10], blend=blend)).dtype == expected


@LIBRARIES
@pytest.mark.parametrize(("dtype", "value"), [("uint8", 255), ("float16", 60_000)])
def test_many_overlapping_pieces_do_not_overflow(make, dtype, value):
    window, x = SlidingWindow((20, 20), 1), np.full((40, 40), value, dtype)
    assert (np.asarray(window.unslice(window.slice(make(x)), x.shape)) == x).all()


@LIBRARIES
def test_a_sum_that_does_not_fit_is_an_error(make):
    window = SlidingWindow(4, 2)
    with pytest.raises(DataError, match="add up to 400, which uint8 cannot hold"):
        window.unslice(window.slice(make(np.full(10, 200, "uint8"))), [10], blend="sum")


def test_gaussian_trusts_the_middle_of_a_piece():
    whole = SlidingWindow(8, 4).unslice([np.zeros(8), np.ones(8)], [12], blend="gaussian")
    weights = np.exp(-0.5 * (np.arange(8) - 3.5) ** 2)
    np.testing.assert_allclose(whole[4:8], weights[:4] / (weights[:4] + weights[4:]))


@LIBRARIES
@pytest.mark.parametrize(("size", "given"), [(-1, 3), (-1, 1), (-1, -1), (3, 3)])
def test_the_output_may_differ_on_axes_that_are_not_cut(make, size, given):
    x = numbered((3, 7, 9), "float32")
    pieces = SlidingWindow((size, 4, 4), 2, edge="mirror").slice(make(x))
    fresh = SlidingWindow((size, 4, 4), 2, edge="mirror")
    whole = fresh.unslice((piece.sum(0)[None] for piece in pieces), (given, 7, 9))
    assert whole.tolist() == x.sum(0)[None].tolist()


@pytest.mark.parametrize("edge", EDGES)
@pytest.mark.parametrize("blend", ["sum", "avg", "gaussian"])
def test_gradients_flow_through_both(edge, blend):
    window = SlidingWindow((3, 3), (2, 4), edge=edge, value=1)

    def through(x):
        pieces = [piece * piece.sum() for piece in window.slice(x)]
        return window.unslice(pieces, x.shape, blend=blend)

    x = torch.from_numpy(numbered((4, 6), "float64") / 10)
    assert torch.allclose(through(x), through(x.clone().requires_grad_()))
    assert torch.autograd.gradcheck(through, x.requires_grad_(), fast_mode=True)


@pytest.mark.parametrize("edge", EDGES)
def test_tensors_stay_on_their_device(edge):
    window = SlidingWindow((4, 2), 3, edge=edge)
    x = torch.empty((9, 10), device="meta", dtype=torch.bfloat16)
    whole = window.unslice(window.slice(x), x.shape, blend="gaussian")
    assert (whole.device, whole.dtype, whole.shape) == (x.device, x.dtype, x.shape)


def test_a_window_is_a_value():
    window = SlidingWindow([-1, np.int64(4)], 2, edge="mirror")
    assert {window} == {pickle.loads(pickle.dumps(SlidingWindow((-1, 4), (0, 2), edge="mirror")))}
    assert repr(window) == "SlidingWindow((-1, 4), (0, 2), edge='mirror')"


def test_cutting_and_stitching_arrays_loads_no_torch():
    script = (
        "import sys, feeds.windows.sliding, feeds.formats.tiledb.raster, feeds.stages.slide;"
        "window = feeds.SlidingWindow(2, 1);"
        "feeds.Stitcher(window, [3]).add(window.slice([1, 2, 3]), [[0], [1]]);"
        "sys.exit('torch' in sys.modules or 'ray' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("blend", ["sum", "avg", "gaussian"])
def test_large_results_neither_share_memory_nor_inherit_old_values(blend):
    window = SlidingWindow((256, 256))
    inputs = [torch.full((1024, 1024), float(value)) for value in range(1, 5)]
    window.unslice(window.slice(inputs[-1]), (1024, 1024), blend=blend)  # freed at once
    results = [window.unslice(window.slice(x), x.shape, blend=blend) for x in inputs]
    torch.testing.assert_close(results, inputs)
