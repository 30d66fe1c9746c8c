from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import feeds
from tests.reading import rows

SAMPLE = Path(__file__).parents[2] / "samples" / "scaler-v2.json"


def whole(feed):
    return feed.batch(1000).peek()


def test_each_series_is_scaled_as_pandas_does_and_comes_back(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"site": rng.choice(["b", "a"], 900), "n": rng.integers(3, size=900)})
    frame["x"] = 1e9 + frame.n * 100 + rng.normal(0, 1 + frame.n)
    frame.loc[::17, "x"] = np.nan
    frame.astype({"n": "int8"}).to_parquet(tmp_path / "x.parquet", row_group_size=70)
    feed, groups = feeds.read_parquet(tmp_path), frame.groupby(["site", "n"]).x
    fitted = feed.fit_scaler("x", by=["site", "n"], local=True)
    assert fitted.keys == {"site": list("aaabbb"), "n": [0, 1, 2] * 2}
    np.testing.assert_allclose(fitted.std["x"], groups.std(ddof=0), rtol=1e-6)
    fitted.save(tmp_path / "scaler.json")
    scaler = feeds.Scaler.load(tmp_path / "scaler.json")
    assert scaler == fitted
    expected = (frame.x - groups.transform("mean")) / groups.transform("std", ddof=0)
    np.testing.assert_allclose(rows(feed.map(scaler).select("x"), "x"), expected, atol=1e-5)
    batch = whole(feed.map(scaler))
    np.testing.assert_allclose(scaler.invert("x", batch["x"], by=batch), frame.x, rtol=1e-14)


@pytest.mark.parametrize("axis", [0, 1, -1, ()], ids=str)
@pytest.mark.parametrize("by", [None, "scene"])
def test_each_band_is_scaled_as_numpy_does_and_comes_back(axis, by):
    images = np.random.default_rng(0).integers(0, 255, (6, 2, 3, 4), dtype=np.uint8)
    feed = feeds.from_columns({"x": images, "scene": [5, 5, 5, 2, 2, 2]})
    scaler = feed.fit_scaler("x", by=by, axis=axis, local=True)
    pooled = tuple(n for n in range(4) if axis == () or n != 1 + axis % 3)
    expected = [
        (part - part.mean(pooled, keepdims=True)) / part.std(pooled, keepdims=True)
        for part in np.split(images, 2 if by else 1)
    ]
    batch = whole(feed.map(scaler))
    np.testing.assert_allclose(batch["x"], np.concatenate(expected), atol=1e-6)
    np.testing.assert_allclose(scaler.invert("x", batch["x"], by=batch["scene"]), images, atol=1e-4)


def test_a_scaler_of_steps_inverts_their_windows():
    feed = feeds.from_columns({"x": [1, 2, 3, 10, 30, 50], "id": list("aaabbb")})
    scaler = feed.fit_scaler("x", by="id", local=True)
    batch = whole(feed.map(scaler).rolling("x", 1, horizon=2, by="id"))
    future = scaler.invert("x", batch["x_future"], by=batch)
    torch.testing.assert_close(future, torch.tensor([[2.0, 3], [30, 50]]))


def test_lists_are_scaled_by_their_series():
    feed = feeds.from_columns({"x": [[0, 2], [], [10], [30]], "id": [1, 3, 2, 2]})
    with pytest.warns(feeds.FeedWarning, match="series 3 lacks values in 'x'"):
        scaler = feed.fit_scaler("x", by="id", local=True)
    assert rows(feed.map(scaler), "x") == [[-1, 1], [], [-1], [1]]


def test_an_unseen_series_is_scaled_as_all_together_with_a_warning():
    values = np.array([0.0, 2, 10, 30])
    scaler = feeds.from_columns({"x": values, "id": [1, 1, 2, 2]}).fit_scaler(
        "x", by="id", local=True
    )
    with pytest.warns(feeds.FeedWarning, match="not fitted on series 9"):
        found = rows(feeds.from_columns({"x": [5.0, 2], "id": [9, 1]}).map(scaler), "x")
    np.testing.assert_allclose(found, [(5 - values.mean()) / values.std(), 1])


def test_version_2_is_read_and_is_written_only_where_it_is_needed(tmp_path):
    scaler = feeds.Scaler.load(SAMPLE)
    found = scaler.invert(
        "bands", np.ones((2, 2, 1)), by={"site": [None, "Oslo"], "sensor": [7, 7]}
    )
    assert found.tolist() == [[[4], [34]], [[2], [12]]]
    scaler.save(saved := tmp_path / "saved.json")
    assert saved.read_bytes() == SAMPLE.read_bytes()
    feeds.from_columns({"x": np.ones((2, 3, 4))}).fit_scaler("x", axis=-1, local=True).save(saved)
    assert '"version": 1' in saved.read_text()


def test_bad_arguments_are_refused():
    feed = feeds.from_columns({"x": np.ones((2, 3)), "lists": [[1], [2, 3]], "id": [1, 2]})
    scaler = feed.fit_scaler("x", by="id", local=True)
    for told, call in {
        "axis=1 is not": lambda: feed.fit_scaler("x", axis=1, local=True),
        "axis=0 is not": lambda: feed.fit_scaler("lists", axis=0, local=True),
        "both scaled": lambda: feed.fit_scaler("id", by="id", local=True),
        "no column 'id'": lambda: feed.select("x").map(scaler),
        "Pass by=batch": lambda: scaler.invert("x", np.ones((2, 3))),
        "a key for each row": lambda: scaler.invert("x", np.ones((2, 3)), by=[1]),
        "each series once": lambda: feeds.Scaler({"x": [0, 0]}, {"x": [1, 1]}, keys={"id": [1, 1]}),
    }.items():
        with pytest.raises(feeds.RecipeError, match=told):
            call()
    with pytest.raises(feeds.DataError, match="was fitted on int64"):
        scaler.invert("x", np.ones((1, 3)), by=["a"])
