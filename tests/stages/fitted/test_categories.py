import numpy as np
import pyarrow as pa
import pytest
import torch

import feeds
from tests.reading import rows


def column(values):
    return feeds.from_columns({"x": values})


@pytest.mark.parametrize(
    ("common", "rare", "unseen"),
    [
        ("é", "", "z"),
        (b"\xff", b"a", b"z"),
        (2**53 + 1, -3, 2**53),
        (0.0, np.inf, 0.5),
        (True, False, None),
    ],
)
def test_nulls_and_unseen_values_are_zero(common, rare, unseen, tmp_path):
    found = column([rare, None, common, None, common, None]).fit_categories("x", local=True)
    assert (found.values, found.sizes) == ({"x": [None, common, rare]}, {"x": 3})
    found.save(tmp_path / "categories.json")
    loaded = feeds.Categories.load(tmp_path / "categories.json")
    assert rows(column([common, rare, None, unseen]).map(loaded), "x") == [1, 2, 0, 0]
    assert loaded.decode("x", torch.tensor([[2, 0]])) == [[rare, None]]


def test_ids_go_by_count_and_then_by_value_over_all_pools():
    feed = column(np.repeat([7, 3, 5, 9], [400, 400, 900, 2]))
    assert feed.fit_categories("x", local=True).values == {"x": [None, 5, 3, 7, 9]}
    assert feed.fit_categories("x", min_count=3, local=True).values == {"x": [None, 5, 3, 7]}
    assert feed.shuffle().fit_categories("x", max_size=3, local=True).sizes == {"x": 3}


def test_a_value_is_the_same_in_any_number_type():
    categories = feeds.Categories({"x": [300, 44, -1]})
    assert rows(column(np.array([44, 255], np.uint8)).map(categories), "x") == [2, 0]
    assert rows(column(np.array([300, np.nan, 44.5], np.float32)).map(categories), "x") == [1, 0, 0]
    huge = column(np.array([2**64 - 1], np.uint64)).fit_categories("x", local=True)
    assert rows(column([-1]).map(huge), "x") == [0]
    assert column([-0.0, 0.0, np.nan]).fit_categories("x", local=True).sizes == {"x": 2}


def test_lists_of_tags_become_lists_of_ids():
    feed = column([["b", "a"], [], ["b", None]])
    padded = feed.map(feed.fit_categories("x", local=True)).pad("x")
    assert padded.peek()["x"].tolist() == [[1, 2], [0, 0], [1, 0]]


def test_other_columns_pass_with_their_nulls():
    feed = feeds.from_columns({"x": ["a", "b"], "n": [None, 2]}).map(feeds.Categories({"x": ["b"]}))
    assert rows(feed.fill_null(9), "n") == [9, 2]
    assert feeds.Categories({"x": ["b"]})(pa.table({"x": ["b"]})).to_pydict() == {"x": [1]}


def test_the_penguins_with_their_gaps(shared_data):
    feed = feeds.read_parquet(shared_data / "tabular" / "penguins.parquet")
    categories = feed.fit_categories(["Species", "Sex"], min_count=2, local=True)
    scaler = feed.fit_scaler(["Body Mass (g)"], local=True)
    feed = feed.map(categories).map(scaler).select(["Sex", "Body Mass (g)"])
    assert categories.values["Sex"] == [None, "MALE", "FEMALE"]
    assert rows(feed, "Sex").count(0) == 11
    assert np.isnan(mass := rows(feed, "Body Mass (g)")).sum() == 2
    assert (np.nanmean(mass), np.nanstd(mass)) == pytest.approx((0, 1), abs=1e-6)


def test_bad_calls_are_refused():
    with pytest.raises(feeds.RecipeError, match="fitted on str values"):
        column([1]).map(feeds.Categories({"x": ["a"]}))
    with pytest.raises(feeds.DataError, match="no value occurs 2"):
        column([1, 2]).fit_categories("x", min_count=2, local=True)
    for values in (["a", "a"], ["a", 1], [], "ab", [1, None], [2**70]):
        with pytest.raises(feeds.RecipeError, match="different numbers or texts"):
            feeds.Categories({"x": values})
