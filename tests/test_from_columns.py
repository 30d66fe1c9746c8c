import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import feeds
from tests.reading import batches, rows

DATA = {"n": [1, 2], "x": [0.5, 1.5], "s": ["é", ""], "r": [[1], [2, 3]]}


@pytest.mark.parametrize("kind", [dict, pa.table, pd.DataFrame])
def test_dicts_tables_and_frames_give_the_same_rows(kind):
    assert batches(feeds.from_columns(kind(DATA)).batch(2).loader(local=True)) == [DATA]


def test_arrays_keep_their_dtype_and_shape():
    data = {"t": torch.ones(2, 3, dtype=torch.half), "big": np.array([1, 2], ">i2")}
    batch = feeds.from_columns(data).peek()
    assert (batch["t"].dtype, batch["t"].shape) == (torch.half, (2, 3))
    assert (batch["big"].dtype, batch["big"].tolist()) == (torch.int16, [1, 2])


def test_missing_values_in_frames_and_dates_are_nulls():
    frame = pd.DataFrame({"n": pd.array([2**53 + 1, None], "Int64"), "s": ["a", None]})
    assert rows(feeds.from_columns(frame).fill_null(0), "n") == [2**53 + 1, 0]
    assert rows(feeds.from_columns(frame).select("s"), "s") == ["a", None]
    days = np.array(["1970-01-03", "NaT"], "datetime64[D]")
    assert rows(feeds.from_columns({"day": days}).fill_null(-1), "day") == [2, -1]


def test_a_feed_is_a_snapshot():
    values = np.arange(3)
    feed = feeds.from_columns({"x": values})
    values[:] = 0
    assert rows(feed, "x") == [0, 1, 2]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({}, "no columns"),
        ([1, 2], "not list"),
        ({"a": [1], "b": [1, 2]}, "equally many rows"),
        ({"a": [1, "x"]}, "column 'a'"),
        ({"a": "text"}, "single value"),
    ],
)
def test_bad_data_is_refused(data, message):
    with pytest.raises(feeds.RecipeError, match=message):
        feeds.from_columns(data)


def test_repr_shows_the_stages_and_shapes():
    feed = feeds.from_columns(DATA).stack("v", ["n", "x"], dtype="float32").shuffle().batch(2)
    assert repr(feed).splitlines() == [
        "from_columns(2 rows)  # 2 rows in memory",
        "    n: int64, x: float64, s: string, r: int64[?]",
        "  .stack('v', 2 columns)",
        "    s: string, r: int64[?], v: float32[2]",
        "  .shuffle(seed=0)",
        "  .batch(size=2)",
    ]
