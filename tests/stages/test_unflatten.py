import json

import numpy as np
import pyarrow as pa
import pytest
import tiledb

import feeds
from feeds.columns.base import Dense
from feeds.columns.rows import Rows
from feeds.stages.unflatten import Unflatten
from tests.tiledb_arrays import columns, dense

PAGE = {
    "input_ids": (1, 512),
    "attention_mask": (1, 512),
    "raw_box": (10, 10),
    "box": (10, 10),
    "image": (3, 3, 224),
}
NUMBERED = {f"shape_{n}": shape for n, shape in enumerate(PAGE.values(), 1)}
METADATA = {
    "tuples": NUMBERED,
    "json": {key: json.dumps(shape) for key, shape in NUMBERED.items()},
    "python text": {key: str(shape) for key, shape in NUMBERED.items()},
    "arrays": {key: np.array(shape) for key, shape in NUMBERED.items()},
    "one object": {"note": "[", "shapes": json.dumps(NUMBERED)},
}


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("form", METADATA)
def test_a_flat_page_gives_five_tensors(tmp_path, first, form):
    flat = np.arange(6 * 3240, dtype=np.float32).reshape(6, 3240)
    uri = dense(tmp_path / "a", first, features=flat)
    with tiledb.open(uri, "w") as array:
        array.meta.update(METADATA[form])
    batch = feeds.read_tiledb(uri).unflatten("features", list(PAGE)).batch(6).peek()
    assert batch.pop("id").tolist() == list(range(first, first + 6))
    assert {name: tensor.shape[1:] for name, tensor in batch.items()} == PAGE
    assert all(tensor.is_contiguous() for tensor in batch.values())
    assert np.array_equal(np.hstack([tensor.flatten(1) for tensor in batch.values()]), flat)


def test_the_parts_are_views():
    flat = np.arange(20).reshape(2, 10)
    parts = Unflatten("x", {"a": (), "b": 3, "c": (2, 3)}).apply(Rows({"x": Dense(flat)}, 2))
    assert all(np.shares_memory(part.array(), flat) for part in parts.columns.values())
    assert parts["a"].array().tolist() == [0, 10]
    assert parts["c"].array()[1].tolist() == [[14, 15, 16], [17, 18, 19]]


def test_a_part_may_take_the_rows_name_or_go_unused():
    feed = feeds.from_columns({"x": np.arange(6).reshape(2, 3), "y": [7, 8]})
    feed = feed.unflatten("x", {"x": (2,), "z": ()})
    assert columns(feed.select("z")) == {"z": [2, 5]}
    assert columns(feed.select("x")) == {"x": [[0, 1], [3, 4]]}
    assert columns(feed.select("y")) == {"y": [7, 8]}


def test_lists_and_nulls():
    shapes = {"a": (), "b": (2,)}
    feed = feeds.from_columns(pa.table({"x": [[1, 2, 3], [4, None, 6]]})).unflatten("x", shapes)
    assert columns(feed.fill_null({"b": 0})) == {"a": [1, 4], "b": [[2, 3], [0, 6]]}
    with pytest.raises(feeds.DataError, match=r"has 2 cells, but .* add up to 3"):
        columns(feeds.from_columns({"x": [[1, 2, 3], [4, 5]]}).unflatten("x", shapes))


def test_it_works_in_map_batches():
    parts = Unflatten("x", {"a": (2, 1), "b": (1,)})({"x": np.arange(3)[None]})
    assert {name: part.tolist() for name, part in parts.items()} == {"a": [[[0], [1]]], "b": [[2]]}


@pytest.mark.parametrize(
    ("column", "shapes", "message"),
    [
        ("x", {"a": (2, 2)}, "has 6 cells, but .* add up to 4"),
        ("x", {"a": (-1, 2)}, "whole numbers"),
        ("x", {"a": (1.5, 4)}, "whole numbers"),
        ("x", {"a": "2 by 3"}, "whole numbers"),
        ("x", {"s": (6,)}, "second column 's'"),
        ("x", ["a", "b"], "2 names, but the metadata has 0 shapes"),
        ("x", {}, "a list of names"),
        ("s", {"a": (1,)}, "rows of numbers"),
        ("X", {"a": (6,)}, "Did you mean 'x'"),
    ],
)
def test_bad_recipes(column, shapes, message):
    with pytest.raises(feeds.RecipeError, match=message):
        feeds.from_columns({"x": np.zeros((1, 6)), "s": ["a"]}).unflatten(column, shapes)
