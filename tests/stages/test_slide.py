import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import feeds
from feeds import DataError, Field, RecipeError, SlidingWindow
from feeds.columns.base import Permutation
from feeds.columns.objects import rows_from_user
from feeds.columns.rows import concat_rows, permute_rows
from feeds.loader.devices import Accelerator
from feeds.stages.slide import Slide
from tests.reading import batches, rows, write_parts
from tests.tiledb_arrays import rest_on_other_ranks
from tests.windows.plain import cases, numbered, plain_pieces, shapes

pytestmark = pytest.mark.filterwarnings("ignore:.*too small for one piece")


def found(feed, **options):
    with feed.batch(50).loader(local=True, **options) as loader:
        return [
            row
            for batch in batches(loader)
            for row in zip(batch["id"], batch["window_origin"], batch["x"], strict=True)
        ]


def expected(arrays, window):
    return [
        (number, origin, piece.tolist())
        for number, x in enumerate(arrays)
        for origin, piece in zip(window.origins(x.shape).tolist(), window.slice(x), strict=True)
    ]


@pytest.mark.parametrize("equal", [True, False], ids=["equal", "differing"])
@given(case=cases(ranks=(1, 2, 3, 4)), late=st.booleans(), data=st.data())
def test_the_stage_gives_the_pieces_of_slice(equal, case, late, data):
    window, shape = case
    sizes = [shape, *(shape if equal else data.draw(shapes(window)) for _ in range(2))]
    arrays = [numbered(size) + 1000 * n for n, size in enumerate(sizes)]
    source = feeds.from_columns({"id": [0, 1, 2], "x": np.stack(arrays) if equal else arrays})
    feed, wanted = source.slide("x", window), expected(arrays, window)
    assert feed.count(local=True) == len(wanted)
    if wanted:
        assert found(feed, expand_late=late) == wanted
        assert sorted(found(feed.shuffle(), expand_late=not late)) == wanted


@settings(max_examples=150)
@given(case=cases(), equal=st.booleans(), data=st.data())
def test_pieces_survive_taking_joining_and_shipping(case, equal, data):
    window, shape = case
    sizes = [shape, shape if equal else data.draw(shapes(window)), shape]
    arrays = [numbered(size, "uint16") + 1000 * n for n, size in enumerate(sizes)]
    window = SlidingWindow(window.size, window.stride, edge=window.edge, squeeze=window.squeeze)
    stage, source = Slide("x", window), rows_from_user({"x": np.stack(arrays) if equal else arrays})
    parts = [stage.apply(source.take(span)) for span in (slice(0, 2), slice(2, 3))]
    assert parts[0].schema == stage.output_schema(source.schema)
    wanted = [piece for _, _, piece in expected(arrays, window)]
    picks = np.random.default_rng(0).permutation(len(wanted))[: data.draw(st.integers(0, 9))]
    column = pickle.loads(pickle.dumps(concat_rows(parts).take(picks).compact()))["x"]
    assert as_lists(column.expand()) == [wanted[pick] for pick in picks]
    if not column.field.is_ragged:
        tensor = Accelerator(torch.device("cpu")).tensor(column)
        assert (tensor.dtype, tensor.tolist()) == (torch.uint16, [wanted[pick] for pick in picks])


def as_lists(column):
    if not column.field.is_ragged:
        return column.array().tolist()
    return [as_lists(column.take(slice(row, row + 1)).flat()) for row in range(len(column))]


@pytest.mark.parametrize("equal", [True, False], ids=["equal", "differing"])
@pytest.mark.parametrize("edge", ["mirror", "partial"])
def test_shuffled_pieces_are_not_materialised(equal, edge):
    images = [np.ones((100, 100 if equal else 100 + n), "float32") for n in range(4)]
    source = rows_from_user({"x": np.stack(images) if equal else images, "y": np.ones((4, 5000))})
    parts = [Slide("x", SlidingWindow((32, 32), 3, edge=edge)).apply(p) for p in source.slices(2)]
    order = Permutation(np.random.default_rng(0).permutation(sum(map(len, parts))))
    shuffled = permute_rows(parts, order).compact()
    assert len(pickle.dumps(shuffled)) < 2 * source.nbytes < shuffled.expanded_bytes / 100


def test_columns_are_cut_together_and_the_others_repeated():
    image, wide = numbered((2, 3, 4)), numbered((2, 100))
    source = feeds.from_columns({"x": image, "y": -image[:, :1], "name": ["a", "b"], "wide": wide})
    feed = source.slide(["x", "y"], SlidingWindow((-1, 2)))
    assert feed.schema["x"] == Field("int32", (3, 2))
    assert rows(feed, "y") == [[[-1, -2]], [[-3, -4]], [[-13, -14]], [[-15, -16]]]
    assert rows(feed.select("name"), "name") == ["a", "a", "b", "b"]
    assert rows(feed, "wide") == wide.repeat(2, axis=0).tolist()
    assert len(feed.batch(3).loader(local=True)) == 2


def test_rows_without_a_piece_are_counted(tmp_path):
    write_parts(tmp_path, x=[[[1, 2, 3, 4], [5]], [[], None, [6, 7, 8]]])
    feed = feeds.read_parquet(tmp_path).slide("x", SlidingWindow(3, 1))
    with feed.batch(8).loader(local=True) as loader:
        assert batches(loader)[0]["x"] == [[1, 2, 3], [2, 3, 4], [6, 7, 8]]
        assert loader.stats()["dropped"] == {"slide": 3}


def test_one_row_with_very_many_pieces_comes_in_parts():
    feed = feeds.from_columns({"x": np.arange(600_000)[None]}).slide("x", SlidingWindow(2, 1))
    with feed.batch(10**6).loader(local=True) as loader:
        assert next(iter(loader))["x"][:, 1].equal(torch.arange(1, 600_000))


def test_partial_pieces_can_be_padded():
    feed = feeds.from_columns({"x": [[1, 2, 3, 4], [5]]}).slide(
        "x", SlidingWindow(3, edge="partial")
    )
    assert rows(feed.pad("x"), "x") == [[1, 2, 3], [4, 0, 0], [5, 0, 0]]


def test_nulls_matter_only_inside_pieces():
    source = feeds.from_columns({"x": [[1, 2, None, 4, 5]]})
    assert rows(source.slide("x", SlidingWindow(2, 3)), "x") == [[1, 2], [4, 5]]
    mirrored = source.slide("x", SlidingWindow(4, 3, edge="mirror"))
    assert rows(mirrored.fill_null(0), "x") == [[1, 2, 0, 4], [4, 5, 4, 0]]
    with pytest.raises(DataError, match="fill_null"):
        rows(mirrored, "x")


def test_a_cast_sees_only_the_cells_of_pieces():
    source = feeds.from_columns({"x": np.array([[1, 2, 3, 0.5, 4, 5, 6]] * 200)})
    feed = source.slide("x", SlidingWindow(3, 4))
    cut = Slide("x", SlidingWindow((2, 3), (1, 4))).apply(
        rows_from_user({"x": source.peek()["x"][None]})
    )
    assert feeds.stages.Cast({"x": "int8"}).apply(cut)["x"].array()[1].tolist() == [[4, 5, 6]] * 2
    assert rows(feed.cast({"x": "int8"}), "x")[:2] == [[1, 2, 3], [4, 5, 6]]


def test_a_split_that_would_leak_is_refused():
    source = feeds.from_columns({"x": numbered((5, 8))})
    with pytest.raises(RecipeError, match="overlap"):
        source.slide("x", SlidingWindow(4, 2)).train_test_split(0.2)
    train, test = source.slide("x", SlidingWindow(4)).train_test_split(0.2)
    assert (len(rows(train, "x")), len(rows(test, "x"))) == (8, 2)


def test_it_works_in_anyones_map_batches():
    stage = Slide("x", SlidingWindow(2))
    assert stage({"x": numbered((1, 4))})["x"].tolist() == [[1, 2], [3, 4]]
    assert stage(pa.table({"x": [[1, 2, 3], [4]]}))["x"].to_pylist() == [[1, 2]]
    assert stage({"x": numbered((3, 1))})["x"].shape == (0, 2)


@pytest.mark.parametrize(
    ("columns", "window", "message"),
    [
        ("x", SlidingWindow((2, 2)), r"1 axes, \(4,\), but the window has 2"),
        ("x", SlidingWindow(5, edge="nopad"), "cannot be moved"),
        ("x", SlidingWindow(3, edge="constant", value=0.5), "int32, which cannot hold 0.5"),
        (["x", "y"], SlidingWindow(2), r"'x': \(4,\), 'y': \(6,\)"),
        ("text", SlidingWindow(2), "Tokenize"),
        ("z", SlidingWindow(2), "no column 'z'"),
        ("x", (2,), "takes a window"),
    ],
)
def test_a_bad_recipe_fails_at_the_call(columns, window, message):
    source = feeds.from_columns({"x": numbered((1, 4)), "y": numbered((1, 6)), "text": ["a"]})
    with pytest.raises(RecipeError, match=message):
        source.slide(columns, window)


@pytest.mark.parametrize(
    ("data", "window", "message"),
    [
        ({"x": [[[1, 2], [3]]]}, SlidingWindow((1, 1)), "not rectangular"),
        ({"x": [[1, 2]], "y": [[1, 2, 3]]}, SlidingWindow(2), r"'x': \(2,\), 'y': \(3,\)"),
        ({"x": [[1, 2, 3], [1]]}, SlidingWindow(2, edge="nopad"), r"shape \(1,\)"),
    ],
)
def test_rows_that_do_not_fit_are_an_error(data, window, message):
    with pytest.raises(DataError, match=message):
        rows(feeds.from_columns(data).slide(list(data), window), "x")


@pytest.mark.parametrize("size", [(4, 5, -1), (4, 5), (-1, 4, 5)])
@pytest.mark.parametrize("edge", ["drop", "partial", "mirror"])
@pytest.mark.parametrize("sides", [[(9, 11), (9, 11)], [(9, 11), (6, 7)]])
def test_an_image_and_its_mask_are_cut_together(size, edge, sides):
    axis = 0 if size[0] == -1 else -1
    masks = [numbered(shape) for shape in sides]
    images = [np.stack([mask, -mask, 2 * mask], axis) for mask in masks]
    data = {"mask": masks, "image": images}
    data = {name: np.stack(rows) for name, rows in data.items()} if len({*sides}) == 1 else data
    feed = feeds.from_columns(data).slide(["mask", "image"], SlidingWindow(size, 3, edge=edge))
    flat = SlidingWindow((4, 5), 3, edge=edge)
    pieces = [piece for mask in masks for _, piece in plain_pieces(mask, flat)]
    assert rows(feed, "mask") == [piece.tolist() for piece in pieces]
    assert rows(feed, "image") == [np.stack([p, -p, 2 * p], axis).tolist() for p in pieces]
    assert feed.count(local=True) == len(pieces)
    expected, resumed = rest_on_other_ranks(feed.shuffle(), "image", 2)
    assert resumed == expected
