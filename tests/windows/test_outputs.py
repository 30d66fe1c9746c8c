"""Outputs with classes, at another scale or cropped."""

import tarfile
import warnings
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import tiledb
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import feeds
from feeds import DataError, FeedWarning, RecipeError, Sliced, SlidingWindow, StateError, Stitcher
from tests.tiledb_arrays import create, dim, write_box
from tests.windows.plain import box, numbered, plain_pieces, read_raster, write_raster

SAMPLE = Path(__file__).parents[1] / "samples" / "stitch-2.tar.gz"


@pytest.mark.parametrize("scale", [1, 0.5])
def test_classes_are_stitched_as_monai_does(tmp_path, scale):
    inferers = pytest.importorskip("monai.inferers")
    torch.manual_seed(0)
    net = torch.nn.Conv2d(3, 5, 3, stride=int(1 / scale), padding=1).requires_grad_(False)
    x = torch.rand(2, 3, 38, 50)
    expected = inferers.sliding_window_inference(x, (16, 16), 4, net, overlap=0.5)
    assert expected.shape == (2, 5, 38 * scale, 50 * scale)

    window = SlidingWindow((-1, -1, 16, 16), 8, edge="nopad")
    torch.testing.assert_close(Sliced(net, window, scale=scale, pieces_per_call=3)(x), expected)

    window = SlidingWindow((16, 16, -1), 8, edge="nopad")
    uri = write_raster(tmp_path / "a", (8, 8, 3), x=x[0].permute(1, 2, 0).contiguous().numpy())
    in_memory = Stitcher(window, (38, 50, 3), channels=5, scale=scale)
    stored = Stitcher(window, channels=5, scale=scale, like=uri, out=tmp_path / "out")
    for batch in feeds.read_tiledb_windows(uri, window).shuffle().batch(8).loader(local=True):
        for stitcher in (in_memory, stored):
            stitcher.add(net(batch["x"].permute(0, 3, 1, 2)), batch["window_origin"])
    torch.testing.assert_close(in_memory.result(), expected[0])
    np.testing.assert_allclose(read_raster(stored.result()), expected[0], atol=1e-6)


@pytest.mark.parametrize("stored", [False, True])
@settings(max_examples=25)
@given(
    edge=st.sampled_from(["drop", "constant", "mirror", "nopad"]),
    scale=st.sampled_from([Fraction(1), Fraction(1, 2), Fraction(3, 2)]),
    margin=st.integers(0, 1),
    blend=st.sampled_from(["avg", "sum", "gaussian"]),
    data=st.data(),
)
def test_pieces_land_where_plain_loops_put_them(
    tmp_path_factory, edge, scale, margin, stored, blend, data
):
    size, stride = ([2 * data.draw(st.integers(low, 5)) for _ in "yx"] for low in (3, 1))
    shape = [n + data.draw(st.integers(0, 9)) * (2 if edge == "nopad" else 1) for n in size]
    window = SlidingWindow(size, stride, edge=edge, value=-7)
    origins = np.array([origin for origin, _ in plain_pieces(np.zeros(shape), window)])
    inner = [int(n * scale) - 2 * margin for n in size]
    pieces = np.random.default_rng(0).random((len(origins), 2, *inner))
    bells = [np.exp(-32 * ((np.arange(n) - (n - 1) / 2) / n) ** 2) for n in inner]
    weight = np.outer(*bells) if blend == "gaussian" else np.ones(inner)
    total, weights = np.zeros((2, 70, 70)), np.zeros((70, 70))
    for piece, origin in zip(pieces, origins.tolist(), strict=True):
        where = box([int(at * scale) + margin for at in origin], inner)
        total[:, *where] += piece * weight
        weights[where] += weight
    total /= 1 if blend == "sum" else np.where(weights, weights, 1)
    where = box((0, 0), [n * scale // 1 if edge == "drop" else -(-n * scale // 1) for n in shape])
    expected = np.where(weights, total, -7)[:, *where]

    out = tmp_path_factory.mktemp("stitch") / "out" if stored else None
    options = {"channels": 2, "scale": scale, "margin": margin, "blend": blend, "out": out}
    with warnings.catch_warnings(record=True, action="always", category=FeedWarning) as caught:
        stitcher = Stitcher(window, shape, **options)
    assert bool(caught) == (not weights[where].all())
    stitcher.add(pieces[1:], origins[1:])
    assert stitcher.missing().tolist() == [[0, 0]]
    stitcher.add(pieces[:1], origins[:1])
    found = read_raster(stitcher.result()) if stored else stitcher.result()
    np.testing.assert_allclose(found, expected, rtol=1e-9, strict=True)


@pytest.mark.parametrize(
    ("shape", "size", "module"),
    [
        ((2, 9, 10), (-1, 4, 4), lambda x: torch.stack([x, 2 * x, 3 * x], 1)),
        ((2, 9, 10), (1, 4, 4), lambda x: torch.stack([x, 2 * x, 3 * x], -1)),
        ((2, 3, 9, 10), (-1, -1, 4, 4), lambda x: x.sum(1)),
        ((2, 9, 10, 3), (-1, 4, 4, -1), lambda x: x.movedim(-1, 1)),
    ],
)
def test_sliced_finds_the_class_axis(shape, size, module):
    x = torch.rand(shape, requires_grad=True)
    window = SlidingWindow(size, [min(n, 2) for n in size], edge="mirror")
    found = Sliced(module, window, blend="gaussian", pieces_per_call=2)(x)
    torch.testing.assert_close(found, module(x))
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (found, module(x))))


def test_like_lends_coordinates_and_metadata_and_the_result_is_compressed(tmp_path):
    x = numbered((200, 300), "float32") % 7
    dims = [dim("north", -500, 500, 50, np.int32), dim("east", 0, 9000, 50, np.int32)]
    uri = create(tmp_path / "a", dims, {"x": x.dtype})
    write_box(uri, [(-100, 99), (4000, 4299)], {"x": x})
    with tiledb.open(uri, "w") as array:
        array.meta.update({"crs": "EPSG:32633", "transform": (10.0, 0.0, 5e5), "feeds.rows": 1})
    window = SlidingWindow((100, 100))
    stitcher = Stitcher(window, like=uri, out=tmp_path / "out")
    stitcher.add(window.slice(x), window.origins(x.shape))
    with tiledb.open(stitcher.result()) as array:
        assert [one.name for one in array.domain] == ["north", "east"]
        assert array.nonempty_domain() == ((-100, 99), (4000, 4299))
        assert np.array_equal(array.multi_index[:, :]["data"], x)
        assert (array.meta["crs"], array.meta["transform"]) == ("EPSG:32633", (10.0, 0.0, 5e5))
        assert "feeds.rows" not in array.meta
    assert sum(file.stat().st_size for file in (tmp_path / "out").rglob("*.tdb")) < x.nbytes / 10

    with pytest.warns(FeedWarning, match="copies the metadata"):
        half = Stitcher(window, like=uri, out=tmp_path / "half", scale=0.5, channels=1)
    half.add([piece[None, ::2, ::2] for piece in window.slice(x)], window.origins(x.shape))
    with tiledb.open(half.result()) as array:
        assert array.nonempty_domain() == ((0, 0), (-50, 49), (2000, 2149))
    with pytest.raises(RecipeError, match=r"like=.* has \(200, 300\)"):
        Stitcher(window, (200, 200), like=uri, out=tmp_path / "other")


def test_like_lends_times(tmp_path):
    days = np.array(["2020-01-01", "2020-01-08"], "datetime64[D]")
    uri = create(tmp_path / "a", [tiledb.Dim("day", tuple(days), 4, dtype=days.dtype)], {"x": "f4"})
    with tiledb.open(uri, "w") as array:
        array[:] = np.arange(8, dtype="f4")
    stitcher = Stitcher(SlidingWindow(4), like=uri, out=tmp_path / "out")
    stitcher.add(np.ones((2, 4)), [[0], [4]])
    with tiledb.open(stitcher.result()) as array:
        assert array.nonempty_domain() == (tuple(days),)


@pytest.mark.filterwarnings("ignore:.*does not cover")
def test_format_2_is_read(tmp_path):
    """The sample has the first of the two pieces in waiting.pieces."""
    with tarfile.open(SAMPLE) as sample:
        sample.extractall(tmp_path, filter="data")
    with pytest.raises(StateError, match=r"margin \[1\], not None"):
        Stitcher(SlidingWindow(4, 2), [6], out=tmp_path / "waiting")
    stitcher = Stitcher(SlidingWindow(4, 2), [6], margin=1, out=tmp_path / "waiting")
    stitcher.add([[3.0, 4.0]], [[2]])
    assert read_raster(stitcher.result()).tolist() == [0, 1, 2, 3, 4, 0]


def test_mistakes():
    window = SlidingWindow((4, 4), 2, edge="nopad")
    for options, said in [
        ({"scale": 0}, "above 0"),
        ({"scale": (1, 1, 1)}, "one for each"),
        ({"scale": 0.25}, "multiples of 4"),
        ({"scale": 0.5}, "between cells"),
        ({"margin": 2}, "must leave some"),
        ({"margin": -1}, "must leave some"),
        ({"channels": 0}, "at least 1"),
        ({"like": "a"}, "need out="),
    ]:
        with pytest.raises(RecipeError, match=said):
            Stitcher(window, (8, 9), **options)
    with pytest.raises(RecipeError, match="needs the shape"):
        Stitcher(window)
    with pytest.raises(DataError, match="classes first"):
        Stitcher(window, (8, 9), channels=3).add(np.ones((1, 4, 4, 3)), [[0, 0]])
    with pytest.raises(DataError, match="channels=, scale="):
        Stitcher(window, (8, 9)).add(np.ones((1, 2, 2)), [[0, 0]])
    with pytest.raises(RecipeError, match="name the keys to cut"):
        Sliced(torch.sin, window)({"x": torch.ones(8, 9)})
