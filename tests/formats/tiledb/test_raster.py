import itertools
import math
import pickle
import warnings

import numpy as np
import pytest
import tiledb
from hypothesis import given, settings
from hypothesis import strategies as st

import feeds
from feeds import DataError, FeedWarning, Field, RecipeError, SlidingWindow, StateError
from feeds.formats.tiledb.raster_chunks import MAX_BYTES, Chunking, TiledAxis, chunk_spans
from feeds.order.windows import Axis, Grid, Rule
from feeds.windows.sliding import grid_of
from tests.reading import batches, rows
from tests.windows.plain import (
    box,
    cases,
    create_raster,
    numbered,
    plain_pieces,
    write_box,
    write_raster,
)


def by_origin(feed, column="x", **options):
    with feed.batch(50).loader(local=True, **options) as loader:
        pairs = (zip(b["window_origin"], b[column], strict=True) for b in batches(loader))
        return sorted(itertools.chain.from_iterable(pairs))


def sliced(x, window):
    pairs = zip(window.origins(x.shape).tolist(), window.slice(x), strict=True)
    return [(origin, piece.tolist()) for origin, piece in pairs]


@given(case=cases(ranks=(1, 2, 3)), late=st.booleans(), data=st.data())
def test_the_source_gives_the_pieces_of_slice(tmp_path_factory, case, late, data):
    window, shape = case
    x = numbered([n + data.draw(st.integers(0, 60 // len(shape) ** 2)) for n in shape])
    tile, corner = ([data.draw(st.integers(low, 4)) for _ in shape] for low in (1, 2))
    uri = write_raster(tmp_path_factory.mktemp("raster") / "a", tile, corner, room=2, x=x)
    feed, expected = feeds.read_tiledb_windows(uri, window), sliced(x, window)
    assert feed.count(local=True) == len(expected)
    if expected:
        assert by_origin(feed.shuffle() if late else feed, expand_late=late) == expected


@settings(max_examples=25)
@given(case=cases(ranks=(1, 2)), data=st.data())
def test_windows_on_unwritten_cells_are_left_out(tmp_path_factory, case, data):
    window, shape = case
    window = SlidingWindow(window.size, window.stride, edge=window.edge, value=1)
    shape = tuple(n + 8 for n in shape)
    x, written = numbered(shape), np.zeros(shape, "int32")
    uri = create_raster(tmp_path_factory.mktemp("holes") / "a", shape, [2] * len(shape), x="int32")
    corners = [[0] * len(shape), [n - 1 for n in shape]]
    for corner in [*corners, *([data.draw(st.integers(0, n - 1)) for n in shape] for _ in "ab")]:
        where = box(corner, [data.draw(st.integers(4, 16)) for _ in shape])
        written[where] = x[where]
        write_box(uri, corner, x=x[where])
    pieces = plain_pieces(written, window)
    expected = [(list(origin), piece.tolist()) for origin, piece in pieces if piece.all()]
    with warnings.catch_warnings(record=True, action="always", category=FeedWarning) as caught:
        feed = feeds.read_tiledb_windows(uri, window)
    assert bool(caught) == (len(expected) < len(pieces))
    assert feed.count(local=True) == len(expected)
    if expected:
        assert by_origin(feed) == expected
        with feed.batch(1000).loader(local=True) as loader:
            list(loader)
            assert sum(loader.stats()["dropped"].values()) == len(pieces) - len(expected)


def chunking(shape, tile, size, stride, cell_bytes=4):
    rules = (Rule(*pair, "drop") for pair in zip(size, stride, strict=True))
    grid = Grid(tuple(Axis(rule, n) for rule, n in zip(rules, shape, strict=True)))
    axes = [TiledAxis(axis, extent, 0) for axis, extent in zip(grid.axes, tile, strict=True)]
    spans = chunk_spans(axes, cell_bytes)
    bounds = tuple(axis.bounds(span) for axis, span in zip(axes, spans, strict=True))
    return spans, Chunking(grid, bounds)


@pytest.mark.parametrize(
    ("shape", "tile", "size", "stride", "spans"),
    [
        ((32768, 32768), (256, 256), (256, 256), (128, 128), [1536, 1792]),
        ((32768, 32768), (512, 512), (256, 256), (128, 128), [3072, 3584]),
        ((32768, 32768), (256, 256), (256, 256), (256, 256), [1536, 1536]),
        ((32768, 32768), (1, 32768), (64, 64), (32, 32), [194, 32768]),
        ((32768, 32768), (32768, 32768), (256, 256), (128, 128), [2048, 4096]),
        ((3, 9000, 9000), (1, 100, 100), (-1, 224, 224), (0, 112, 112), [1, 1400, 1400]),
        ((1000, 1000, 1000), (32, 32, 32), (64, 64, 64), (32, 32, 32), [224, 224, 224]),
        ((10**9,), (1000,), (512,), (1,), [257000]),
        ((100, 100), (10, 10), (8, 8), (4, 4), [60, 70]),
    ],
)
def test_the_cut_into_chunks_never_changes(shape, tile, size, stride, spans):
    found, chunks = chunking(shape, tile, size, stride)
    assert found == spans
    assert 4 * chunks.cell_counts().max() <= MAX_BYTES


def test_the_order_never_changes(tmp_path):
    uri = write_raster(tmp_path / "a", (4, 4), x=numbered((4, 8)))
    assert rows(feeds.read_tiledb_windows(uri, SlidingWindow((2, 2))), "window_origin") == [
        *([0, 0], [0, 2], [2, 0], [2, 2]),
        *([0, 4], [0, 6], [2, 4], [2, 6]),
    ]


@pytest.mark.parametrize("tile", [(64, 64), (100, 100), (256, 256), (512, 512), (1, 32768)])
@pytest.mark.parametrize("size", [64, 256])
def test_half_overlapping_windows_fetch_a_tile_under_one_and_a_half_times(tile, size):
    _, chunks = chunking((32768, 32768), tile, (size, size), (size // 2, size // 2))
    ranges = zip(chunks.cell_ranges(), tile, strict=True)
    fetched = math.prod(int((-(-high // t) - low // t).sum()) * t for (low, high), t in ranges)
    assert fetched < 1.5 * 32768**2


@given(case=cases(ranks=(1, 2, 3)), data=st.data())
def test_overlap_bounds_the_distance_of_windows_that_share_a_cell(case, data):
    window, shape = case
    grid = grid_of(window, shape, "test")
    if not grid.count:
        return
    inner = [data.draw(st.sets(st.integers(0, count))) for count in grid.counts]
    bounds = [np.array(sorted({0, n, *cuts})) for n, cuts in zip(grid.counts, inner, strict=True)]
    chunks, pieces = Chunking(grid, tuple(bounds)), window.slice(numbered(shape))
    boxes = map(chunks.windows_of, range(math.prod(chunks.counts)))
    order = [at for one in boxes for at in itertools.product(*(range(*span) for span in one))]
    first, furthest = {}, 0
    for place, at in enumerate(order):
        for cell in set(pieces[np.ravel_multi_index(at, grid.counts)].flat) - {window.value}:
            furthest = max(furthest, place - first.setdefault(cell, place))
    assert chunks.overlap() >= furthest
    assert chunks.overlap() == furthest or window.edge in ("mirror", "nopad")


def test_a_split_shares_no_cell(tmp_path):
    uri = write_raster(tmp_path / "a", (2, 2), x=numbered((120, 40)))
    feed = feeds.read_tiledb_windows(uri, SlidingWindow((4, 4), 2))
    train, test = (np.array(rows(side, "x")) for side in feed.train_test_split(0.2, shuffle=False))
    assert len(train) > 2 * len(test) > 0
    assert not np.intersect1d(train, test).size


def test_kinds_of_attribute(tmp_path):
    rgb, nullable = np.dtype([("", "u1")] * 3), {"dtype": "int16", "nullable": True}
    uri = create_raster(tmp_path / "a", (2, 3), (2, 2), rgb=rgb, height=nullable, name=str)
    x = numbered((2, 3, 3), "uint8")
    height = np.ma.masked_equal(numbered((2, 3), "int16"), 3)
    write_box(
        uri, (0, 0), rgb=x.view(rgb)[..., 0], height=height, name=np.full((2, 3), "a", object)
    )
    feed = feeds.read_tiledb_windows(uri, SlidingWindow((1, 2), edge="mirror", squeeze=True))
    assert feed.schema["rgb"] == Field("uint8", (2, 3))
    assert by_origin(feed.select(["rgb", "window_origin"]), "rgb")[1][1] == [[7, 8, 9], [4, 5, 6]]
    heights = feed.select("height")
    assert sorted(rows(heights.fill_null(0), "height")) == [[0, 2], [1, 2], [4, 5], [6, 5]]
    with pytest.raises(DataError, match="fill_null"):
        rows(heights, "height")
    with pytest.raises(DataError, match=r"'name'.*windows hold numbers"):
        rows(feed, "name")


def test_a_domain_below_zero(tmp_path):
    uri, x = create_raster(tmp_path / "a", (6,), (4,), (-4,), x="int32"), numbered((6,))
    with tiledb.open(uri, "w") as array:
        array[:] = x
    assert by_origin(feeds.read_tiledb_windows(uri, SlidingWindow(3))) == sliced(
        x, SlidingWindow(3)
    )


def test_only_the_columns_in_use_are_read(tmp_path):
    uri = write_raster(tmp_path / "a", (4, 4), x=numbered((8, 8)), y=numbered((8, 8), "int8"))
    window = SlidingWindow((4, 4), 2)
    assert list(feeds.read_tiledb_windows(uri, window, columns="y").schema) == [
        "y",
        "window_origin",
    ]
    for column, read in {"y": 64, "window_origin": 0}.items():
        feed = feeds.read_tiledb_windows(uri, window).select(column)
        with feed.batch(4).loader(local=True) as loader:
            list(loader)
            assert loader.stats()["bytes_read"] == read


def test_the_snapshot_is_fixed_and_a_state_resumes(tmp_path):
    x, window = numbered((40, 40)), SlidingWindow((4, 4), 2)
    uri = write_raster(tmp_path / "a", (2, 2), x=x)
    feed = pickle.loads(pickle.dumps(feeds.read_tiledb_windows(uri, window)))
    with feed.shuffle().batch(50).loader(local=True) as loader:
        next(iter(loader))
        state, rest = loader.state_dict(), batches(loader)
    timestamp = tiledb.array_fragments(uri).timestamp_range[0][1]
    write_box(uri, (0, 0), x=-x)
    assert by_origin(feed) == sliced(x, window)

    def resumed(window, **options):
        again = feeds.read_tiledb_windows(uri, window, **options).shuffle().batch(50)
        with again.loader(local=True) as loader:
            loader.load_state_dict(state)
            return batches(loader)

    assert resumed(window, timestamp=timestamp) == rest
    with pytest.raises(StateError, match=f"timestamp={timestamp}"):
        resumed(window)
    with pytest.raises(StateError, match="edge='mirror'"):
        resumed(SlidingWindow((4, 4), 2, edge="mirror"), timestamp=timestamp)


def test_what_cannot_be_cut_is_refused(tmp_path):
    uri = write_raster(tmp_path / "a", (2, 2), x=numbered((4, 4)))
    window = SlidingWindow((2, 2))
    with pytest.raises(RecipeError, match=r"2 axes, \(4, 4\), but the window has 1"):
        feeds.read_tiledb_windows(uri, SlidingWindow(2))
    with pytest.raises(RecipeError, match="no column 'X'"):
        feeds.read_tiledb_windows(uri, window, columns="X")
    with pytest.raises(RecipeError, match="2 GiB"):
        feeds.read_tiledb_windows(uri, SlidingWindow((10**6, 10**6), edge="constant"))
    with pytest.raises(DataError, match="is empty"):
        feeds.read_tiledb_windows(create_raster(tmp_path / "b", (4, 4), (2, 2), x="f4"), window)
    far = create_raster(tmp_path / "c", (10**9, 10**9), (2, 2), x="int32")
    for at in (0, 10**9 - 2):
        write_box(far, (at, at), x=numbered((2, 2)))
    with pytest.raises(RecipeError, match="distant parts"):
        feeds.read_tiledb_windows(far, window)
    domain = tiledb.Domain(tiledb.Dim("d", (0, 9), 5, dtype="int64"))
    sparse = tiledb.ArraySchema(domain, [tiledb.Attr("x")], sparse=True)
    tiledb.Array.create(str(tmp_path / "d"), sparse)
    with pytest.raises(RecipeError, match="is sparse"):
        feeds.read_tiledb_windows(tmp_path / "d", SlidingWindow(2))
