"""select, rename, cast, fill_null and stack."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import feeds
from tests.reading import rows

INTEGERS = ["bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
table = feeds.from_columns(
    {"a": [1, 2], "b": [0.5, None], "n": [None, 2**53 + 1], "s": ["x", None]}
)


def test_select_and_rename():
    feed = table.rename({"a": "b", "b": "a"}).select(["b", "s"])
    assert {name: str(field) for name, field in feed.schema.items()} == {
        "b": "int64",
        "s": "string",
    }
    assert rows(feed, "b") == [1, 2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: table.select("A"), "no column 'A'. Did you mean 'a'"),
        (lambda: table.select(["a", "a"]), "twice"),
        (lambda: table.select([]), "takes a column name"),
        (lambda: table.rename({"a": "b"}), "second column 'b'"),
        (lambda: table.cast({"s": "int64"}), "'s' holds string"),
        (lambda: table.cast({"a": "decimal"}), "not a number type"),
        (lambda: table.fill_null({"n": 0.5}), "int64, which cannot hold 0.5"),
        (lambda: table.fill_null({"s": 0}), "string, which cannot hold 0"),
        (lambda: table.stack("b", ["a", "n"]), "second column 'b'"),
        (lambda: table.stack("x", ["a", "s"]), "'s' holds string"),
        (lambda: table.batch(2).filter(len), "Call it before batch"),
        (lambda: table.batch(0), "at least 1, not 0"),
        (lambda: table.batch(2, global_size=2), "either size"),
        (lambda: table.batch(2, tail="last"), "one of 'keep', 'drop', 'pad'"),
        (lambda: table.batch(max_tokens=9), "needs bucket="),
        (lambda: table.batch(2, bucket="a"), "has no length"),
        (lambda: table.shuffle(seed=-1), "at least 0"),
        (lambda: table.repeat().take(3), "before repeat"),
    ],
)
def test_a_bad_recipe_fails_at_the_call(call, message):
    with pytest.raises(feeds.RecipeError, match=message):
        call()


def test_an_integer_null_points_at_fill_null_after_which_it_is_exact():
    with pytest.raises(feeds.DataError, match=r"column 'n' has 1 nulls.*fill_null"):
        table.peek()
    filled = table.fill_null(-1).fill_null("?")
    assert [rows(filled, name) for name in "bns"] == [[0.5, -1], [-1, 2**53 + 1], ["x", "?"]]


def test_nulls_pass_through_cast_stack_and_shuffle():
    assert np.isnan(rows(table.cast({"n": "float32"}), "n")[0])
    feed = table.stack("x", ["a", "n"]).shuffle().fill_null({"x": 0})
    assert sorted(rows(feed, "x")) == [[1, 0], [2, 2**53 + 1]]
    with pytest.raises(feeds.DataError, match="stacked from 'n'"):
        table.stack("x", ["a", "n"]).peek()


def test_nulls_inside_lists_are_filled():
    feed = feeds.from_columns({"x": [[1, None], None, [3]]})
    assert rows(feed.fill_null(0).cast({"x": "int8"}), "x") == [[1, 0], [], [3]]


edges = [
    sign * 2**bits + step
    for bits in (0, 7, 8, 31, 53, 63, 64)
    for sign in (1, -1)
    for step in (-1, 0)
]


@given(
    st.sampled_from(edges),
    st.sampled_from(["int64", "uint64", "float64"]),
    st.sampled_from(INTEGERS),
)
def test_a_cast_to_an_integer_is_exact_or_an_error(value, stored, dtype):
    if stored != "float64":
        value = min(max(value, np.iinfo(stored).min), np.iinfo(stored).max)
    values = np.array([value], stored)
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    feed = feeds.from_columns({"x": values}).cast({"x": dtype})
    if low <= int(values[0]) <= high:
        assert feed.peek()["x"].dtype == getattr(torch, dtype)
        assert rows(feed, "x") == [int(values[0])]
    else:
        with pytest.raises(feeds.DataError, match=f"column 'x' holds .* which {dtype} cannot hold"):
            feed.peek()


def test_a_fraction_or_nan_is_no_integer_and_a_float_rounds():
    with pytest.raises(feeds.DataError, match=r"holds 0\.5"):
        table.select("b").cast({"b": "int64"}).peek()
    with pytest.raises(feeds.DataError, match=r"holds nan.*fill_null"):
        feeds.from_columns({"x": [np.nan]}).cast({"x": int}).peek()
    assert rows(feeds.from_columns({"x": [2**24 + 1]}).cast({"x": torch.float32}), "x") == [2**24]


@pytest.mark.parametrize("dtype", [None, "float32", "int16", "int64"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_stack_matches_numpy_across_many_blocks(dtype, shuffle):
    count = 70_000
    data = {"p": np.arange(count, dtype=np.int32) % 999, "q": np.arange(count).astype(np.int8)}
    feed = feeds.from_columns(data | {"id": np.arange(count)}).stack("x", ["q", "p"], dtype=dtype)
    batch = (feed.shuffle() if shuffle else feed).batch(count).peek()
    expected = np.stack([data["q"], data["p"]], axis=1).astype(dtype or "int32")
    np.testing.assert_array_equal(batch["x"].numpy(), expected[batch["id"]], strict=True)


def test_stages_work_on_plain_batches():
    stack = feeds.stages.Stack("x", ["a", "b"], dtype="float32")
    assert stack({"a": np.array([1]), "b": np.array([2])})["x"].tolist() == [[1, 2]]
    assert stack(pa.table({"a": [1], "b": [2]})).to_pydict() == {"x": [[1, 2]]}
    with pytest.raises(feeds.RecipeError, match="no column 'b'"):
        stack({"a": np.array([1])})


def test_a_large_stack_shuffles_like_its_columns():
    """Large enough for pooled memory, and for several blocks in a piece."""
    ids = np.arange(300_000)
    feed = feeds.from_columns({"id": ids, **{f"c{n}": ids * n for n in range(40)}})
    feed = feed.stack("x", [f"c{n}" for n in range(40)]).shuffle(window=len(ids))
    batch = feed.batch(len(ids)).peek()
    assert (batch["id"].numpy() != ids).any()
    assert np.array_equal(np.sort(batch["id"].numpy()), ids)
    assert np.array_equal(batch["x"].numpy(), batch["id"].numpy()[:, None] * np.arange(40))
