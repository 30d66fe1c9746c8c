import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import feeds
from tests.reading import rows
from tests.stages.cutting import by_every_route, cuts, stored


def fitted(values):
    feed = feeds.from_columns({"x": values})
    return feed, feed.fit_scaler("x", local=True)


@settings(max_examples=30)
@given(values=st.lists(st.none() | st.integers(-99, 99), max_size=30), cut=cuts)
def test_statistics_equal_numpy_and_ignore_nulls(values, cut):
    values = [*values, 0, 1]
    floats = np.array(values, float)
    with stored(pa.table({"whole": values, "far": floats + 1e9}), cut) as feed:
        scaler = feed.fit_scaler(["whole", "far"], local=True)
        scaled = rows(feed.map(scaler), "whole")
    mean, std = np.nanmean(floats), np.nanstd(floats)
    assert scaler.mean == pytest.approx({"whole": mean, "far": mean + 1e9}, rel=1e-12)
    assert scaler.std == pytest.approx({"whole": std, "far": std})
    np.testing.assert_allclose(scaled, (floats - mean) / std, atol=1e-5)


def test_pools_add_up():
    values = np.random.default_rng(0).normal(np.arange(5000)[:, None], [1, 2000], (5000, 2))
    feed, scaler = fitted(values)
    np.testing.assert_allclose(scaler.mean["x"], values.mean(0), rtol=1e-12)
    np.testing.assert_allclose(scaler.std["x"], values.std(0), rtol=1e-12)
    assert feed.map(scaler).schema == {"x": feeds.Field("float64", (2,))}


def test_a_constant_is_only_centred():
    feed, scaler = fitted([0.1] * 1000)
    assert scaler.std == {"x": 0}
    assert set(rows(feed.map(scaler), "x")) == {0}


def test_the_same_scaler_serves_rows_windows_and_ragged_rows():
    feed, scaler = fitted(np.array([[0, 10], [2, 30]], np.int16))
    expected = [[-1, -1], [1, 1]]
    assert rows(feed.map(scaler), "x") == expected
    assert by_every_route(feed.rolling("x", 2).map(scaler).batch(1)) == [{"x": [expected]}]
    ragged, same = fitted([np.array([[0, 10], [2, 30]]), np.zeros((0, 2))])
    assert same == scaler
    assert rows(ragged.map(scaler), "x") == [expected, []]
    assert scaler({"x": np.array([[3, 20]])})["x"].tolist() == [[2, 0]]


def test_invert_gives_the_original_units():
    feed, scaler = fitted(np.array([[0, 10], [2, 30]], np.float32))
    scaled = feed.map(scaler).peek()["x"]
    assert torch.equal(scaler.invert("x", scaled[None]), torch.tensor([[[0.0, 10], [2, 30]]]))
    assert scaler.invert("x", [2, 0]).tolist() == [3, 20]
    with pytest.raises(feeds.RecipeError, match=r"last axes of 'x' are \(2,\)"):
        scaler.invert("x", scaled[:, :1])
    with pytest.raises(feeds.RecipeError, match="Did you mean 'x'"):
        scaler.invert("X", scaled)


def test_bad_columns_are_refused():
    with pytest.raises(feeds.RecipeError, match="not real numbers"):
        fitted(["a"])
    with pytest.raises(feeds.DataError, match="holds infinity"):
        fitted([1, np.inf])
    with pytest.raises(feeds.DataError, match=r"no values at \[1\]"):
        fitted(np.array([[1, np.nan]]))
    with pytest.raises(feeds.RecipeError, match=r"fitted with last axes of \(2,\)"):
        feeds.from_columns({"x": [1]}).map(fitted(np.eye(2))[1])
