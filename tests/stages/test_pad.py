import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import feeds
from feeds.stages.pad import Pad
from tests.reading import write_parts
from tests.stages.cutting import by_every_route, cuts, joined, lists, sequences, stored


def padded(rows, length, value, side, truncate, multiple_of):
    if truncate:
        rows = [row[:length] if truncate == "right" else row[-length:] for row in rows]
    width = -(-(length or max(map(len, rows))) // multiple_of) * multiple_of
    values, mask = np.full((len(rows), width), value), np.zeros((len(rows), width), bool)
    for i, row in enumerate(rows):
        own = slice(len(row)) if side == "right" else slice(width - len(row), width)
        values[i, own], mask[i, own] = row, True
    return {"x": values.tolist(), "x_mask": mask.tolist()}


@given(
    rows=sequences,
    cut=cuts,
    fit=st.just((None, None))
    | st.tuples(st.integers(9, 12), st.none())
    | st.tuples(st.integers(1, 8), st.sampled_from(["right", "left"])),
    value=st.integers(0, 9),
    side=st.sampled_from(["right", "left"]),
    multiple_of=st.integers(1, 4),
    dtype=st.sampled_from(["int32", "uint16", "float32"]),
    shuffled=st.booleans(),
)
def test_pad_equals_plain_numpy(rows, cut, fit, value, side, multiple_of, dtype, shuffled):
    options = {"value": value, "side": side, "truncate": fit[1], "multiple_of": multiple_of}
    with stored(pa.table({"id": range(len(rows)), "x": lists(rows, dtype)}), cut) as feed:
        feed = feed.shuffle() if shuffled else feed
        made = by_every_route(feed.pad("x", fit[0], **options).batch(4))
    assert sorted(joined(made)["id"]) == list(range(len(rows)))
    for batch in made:
        assert batch == {"id": batch["id"]} | padded(
            [rows[i] for i in batch["id"]], fit[0], **options
        )


def test_the_mask_follows_the_length_and_not_the_value():
    batch = feeds.from_columns({"x": [[0, 5, 0], [0], None]}).pad("x", 4).peek()
    assert batch["x"].tolist() == [[0, 5, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0]]
    assert batch["x_mask"].sum(1).tolist() == [3, 1, 0]


def test_a_large_pad_value_is_exact():
    feed = feeds.from_columns({"x": [[1], []]}).pad("x", value=2**53 + 1).batch(2)
    assert by_every_route(feed)[0]["x"] == [[1], [2**53 + 1]]


@pytest.mark.parametrize("length", [None, 3])
def test_rows_keep_their_trailing_shape(length):
    boxes = [np.full((n, 2, 2), n, np.float32) for n in (3, 0, 1)]
    feed = feeds.from_columns({"boxes": boxes}).pad("boxes", length, value=-1, side="left")
    (batch,) = by_every_route(feed.batch(3))
    assert np.array(batch["boxes"]).shape == (3, 3, 2, 2)
    assert np.array(batch["boxes"]).mean((2, 3)).tolist() == [[3, 3, 3], [-1, -1, -1], [-1, -1, 1]]
    assert batch["boxes_mask"] == [[True] * 3, [False] * 3, [False, False, True]]


def test_rows_of_a_fixed_size_can_be_padded_too():
    feed = feeds.from_columns({"x": np.array([[1, 2], [3, 4]])}).pad("x", 3)
    assert feed.peek()["x"].tolist() == [[1, 2, 0], [3, 4, 0]]


def test_each_column_has_its_own_width_and_a_mask_can_be_read_alone():
    feed = feeds.from_columns({"a": [[1], [2, 3]], "b": [[1, 2, 3], []]}).pad(["a", "b"])
    assert {name: value.shape[1] for name, value in feed.peek().items()} == {
        "a": 2, "a_mask": 2, "b": 3, "b_mask": 3,
    }  # fmt: skip
    assert feed.select("b_mask").peek()["b_mask"].tolist() == [[True] * 3, [False] * 3]


@pytest.mark.parametrize("length", [None, 2])
def test_cast_and_fill_null_may_follow(length):
    feed = feeds.from_columns({"x": lists([[1, None], [3]], "int64")}).pad("x", length, value=-1)
    changed = feed.fill_null(7).cast({"x": "int8", "x_mask": "float32"}).fill_null(0)
    changed = changed.cast({"x": "float16"}).batch(2)
    assert by_every_route(changed) == [{"x": [[1, 7], [3, -1]], "x_mask": [[1, 1], [1, 0]]}]
    assert [value.dtype for value in changed.peek().values()] == [torch.float16, torch.float32]
    assert feed.cast({"x": "float64"}).peek()["x"].isnan().tolist() == [[0, 1], [0, 0]]
    with pytest.raises(feeds.DataError, match=r"'x'.* 1 nulls.*fill_null"):
        feed.peek()
    with pytest.raises(feeds.DataError, match="-1, which uint8 cannot hold"):
        feed.fill_null(7).cast({"x": "uint8"}).peek()


def test_max_length_cuts_rows_and_leaves_the_width_to_the_batch():
    feed = feeds.from_columns({"x": [[1], [2, 3], [4, 5, 6, 7], [8]]})
    made = by_every_route(feed.pad("x", max_length=3, truncate="left").batch(2))
    assert [batch["x"] for batch in made] == [[[1, 0], [2, 3]], [[5, 6, 7], [8, 0, 0]]]
    with pytest.raises(feeds.DataError, match="length 4, above pad's limit of 3"):
        feed.pad("x", max_length=3).peek()
    with pytest.raises(feeds.RecipeError, match="not both"):
        Pad("x", 3, max_length=3)


def test_a_function_sees_padded_rows_only_if_they_have_a_length():
    feed = feeds.from_columns({"x": [[1], [2, 3]]})
    sums = feed.pad("x", 3, value=1).map(lambda c: {"sum": c["x"].sum(1)})
    assert sums.peek()["sum"].tolist() == [3, 6]
    with pytest.raises(feeds.RecipeError, match="give pad a length"):
        feed.pad("x").map(lambda c: c)


def test_a_row_that_is_too_long_names_its_file(tmp_path):
    write_parts(tmp_path, x=[[[1]], [[1, 2, 3, 4, 5]]])
    with pytest.raises(feeds.DataError, match=r"'x' in .*part-1.* length 5.*truncate"):
        feeds.read_parquet(tmp_path).pad("x", 4).peek()


def test_feeds_of_a_mix_may_pad_differently():
    feed = feeds.from_columns({"x": [[1], [2, 3]]})
    mixed = feeds.mix({"a": feed.pad("x", 2), "b": feed.pad("x", 2, value=9, side="left")})
    assert sorted(mixed.peek()["x"].tolist()) == [[1, 0], [2, 3], [2, 3], [9, 1]]


@pytest.mark.parametrize("value", [-1, -1000])
def test_the_pad_value_need_not_fit_the_stored_type(value):
    feed = feeds.from_columns({"x": lists([[1], []], "int8")}).cast({"x": "int64"})
    feed = feed.pad("x", value=value).batch(2)
    assert by_every_route(feed)[0]["x"] == [[1], [value]]
    assert feed.peek()["x"].dtype == torch.int64


@pytest.mark.parametrize(
    ("column", "options", "message"),
    [
        ("small", {"value": -100}, "uint8, which cannot hold -100"),
        ("small", {"value": 0.5}, "cannot hold 0.5"),
        ("small", {"value": "<pad>"}, "must be a number"),
        ("small", {"length": 0}, "at least 1"),
        ("small", {"length": 10**12}, "at most"),
        ("small", {"side": "top"}, "side must be one of"),
        ("small", {"truncate": "right"}, "needs a length"),
        ("small", {"length": 2, "truncate": True}, "truncate must be one of"),
        ("smal", {}, "Did you mean 'small'"),
        ("text", {}, "tokenize first"),
        ("number", {}, "not a sequence"),
        ("nested", {}, "only its first axis"),
        ("taken", {}, "second column 'taken_mask'"),
    ],
)
def test_a_bad_recipe_fails_at_the_call(column, options, message):
    feed = feeds.from_columns(
        {"small": lists([[1]], "uint8"), "text": ["a"], "number": [1], "nested": [[[1]]]}
        | {"taken": [[1]], "taken_mask": [1]}
    )
    with pytest.raises(feeds.RecipeError, match=message):
        feed.pad(column, **options)


def test_the_stage_pads_anyones_batch():
    table = pa.table({"x": [[1], [2, 3]]})
    assert Pad("x")(table).to_pydict() == {"x": [[1, 0], [2, 3]], "x_mask": [[1, 0], [1, 1]]}
    assert Pad("x", 3)({"x": [np.array([1]), np.array([2, 3])]})["x"].shape == (2, 3)
