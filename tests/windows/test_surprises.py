"""Stitching that fills or rounds cells says so."""

import re
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given

from feeds import DataError, FeedWarning, Sliced, SlidingWindow, Stitcher
from feeds.stitching import piece_array
from tests.windows.plain import cases

pytestmark = pytest.mark.filterwarnings("error::feeds.FeedWarning")


@given(case=cases())
def test_the_warning_gives_the_share_that_no_piece_covers(case):
    window, shape = case
    window = SlidingWindow(window.size, window.stride, edge=window.edge)
    pieces = [np.ones_like(piece) for piece in window.slice(np.ones(shape))]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        share = (window.unslice(pieces, shape) == 0).mean()
    told = [float(re.search(r"cover (\S+)%", str(one.message))[1]) for one in caught]
    assert told == ([pytest.approx(100 * share, rel=0.01)] if share else [])


@pytest.mark.parametrize("out", [None, "out"])
def test_a_stitcher_warns_before_any_work(tmp_path, out):
    out = out and tmp_path / out
    with pytest.warns(FeedWarning, match=r'cover 5% of shape \(20, 4\).* edge="nopad"'):
        Stitcher(SlidingWindow((19, 4)), (20, 4), out=out)
    with pytest.warns(FeedWarning, match="a stride of at most the size"):
        Stitcher(SlidingWindow(2, 3, edge="mirror"), [8], out=out)
    Stitcher(SlidingWindow((19, 4), edge="nopad"), (20, 4), out=out)


def test_sliced_warns_once_and_only_if_it_stitches():
    window = SlidingWindow((-1, 4))
    Sliced(dict, window, slice="x", unslice=None)({"x": torch.ones(1, 5)})
    model = Sliced(dict, window, slice="x")
    model({"x": torch.ones(1, 8)})
    with pytest.warns(FeedWarning, match="Sliced: .* cover 20%"):
        assert model({"x": torch.ones(1, 5)})["x"].tolist() == [[1, 1, 1, 1, 0]]
    model({"x": torch.ones(1, 6)})


@pytest.mark.parametrize(
    ("dtype", "half"), [("int64", 2**62), ("int64", -(2**62) - 1), ("uint64", 2**63)]
)
@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_a_sum_of_64_bits_never_wraps(dtype, half, kind):
    window, less = SlidingWindow(2, 1), half - 1 if half > 0 else half + 1
    pieces = kind(np.full((2, 2), less, dtype))
    assert window.unslice(pieces, [3], blend="sum").tolist() == [less, 2 * less, less]
    with pytest.raises(DataError, match=f"more than {dtype} can hold"):
        window.unslice(kind(np.full((2, 2), half, dtype)), [3], blend="sum")


def test_ids_that_an_average_rounds():
    window, ids = SlidingWindow(2), np.array([[2**53 + 1, 1]])
    assert window.unslice(ids, [2], blend="sum").tolist() == ids[0].tolist()
    with pytest.warns(FeedWarning, match='rounds values .* blend="sum"'):
        window.unslice(ids, [2])


def test_pieces_that_were_left_long_ago(tmp_path, monkeypatch):
    window, out = SlidingWindow(2), tmp_path / "out"
    Stitcher(window, [4], out=out).add(np.ones((1, 2)), [[0]])
    Stitcher(window, [4], out=out)
    tomorrow = piece_array.now() + 24 * 3_600_000
    monkeypatch.setattr(piece_array, "now", lambda: tomorrow)
    with pytest.warns(FeedWarning, match="24 hours ago.* delete that folder"):
        assert Stitcher(window, [4], out=out).missing().tolist() == [[2]]
