from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feeds
from tests.reading import rows


def ids(values, buckets=1_000_003, seed=0):
    return rows(feeds.from_columns({"x": values}).hash("x", buckets, seed=seed), "x")


def test_ids_never_change():
    assert ids([0, 1, -1, 2**62, None]) == [939046, 994419, 521388, 576808, 598123]
    assert ids([0.5, float("inf")]) == [586828, 811972]
    assert ids(["", "a", "8 bytes.", "more than eight bytes", "日本語"]) == [
        526722,
        399462,
        394593,
        912364,
        667507,
    ]
    assert ids(["a"], 2**62, seed=7) + ids([1], 2**62, seed=7) == [
        1869585752646245132,
        1466005853620404735,
    ]
    assert ids(pa.array([Decimal(10**20), Decimal(10**20 + 1)])) == [951810, 372146]


def test_equal_values_have_one_id_whatever_their_type():
    expected = ids([0, 1])
    for dtype in ("bool", "int8", "uint64", "float16", "float64"):
        assert ids(np.array([0, 1], dtype)) == expected
    assert ids([-0.0, -3.0]) == ids(np.array([0, -3], "int8"))
    assert ids([b"ab"]) == ids(["ab"])
    assert ids([1, None])[1] == ids(["", None])[1] == ids([np.nan])[0] != ids([""])[0]


@settings(max_examples=15)
@given(texts=st.lists(st.binary(max_size=20), min_size=1, max_size=6))
def test_an_id_does_not_depend_on_its_neighbours(texts):
    together = ids(texts, 2**62)
    assert together == ids(texts[::-1], 2**62)[::-1]
    assert len(set(together)) == len(set(texts))


def test_lists_keep_their_shape():
    a, b = ids(["a", "b"])
    assert ids([["a", "b"], [], ["b"]]) == [[a, b], [], [b]]
    assert ids(np.array([[1, 2]])) == [ids([1, 2])]


@pytest.mark.parametrize("spell", [lambda n: n * 128, "user-{:012}".format])
def test_regular_values_spread_evenly(spell):
    counts = np.bincount(ids([spell(n) for n in range(12_800)], 128), minlength=128)
    assert len(counts) == 128
    assert ((counts - 100) ** 2 / 100).sum() < 180  # chi-squared, with 127 degrees of freedom


def test_buckets_can_be_by_column():
    feed = feeds.from_columns({"a": range(200), "b": range(200)})
    hashed = feed.hash(["a", "b"], {"a": 2, "b": 5})
    assert (set(rows(hashed, "a")), set(rows(hashed, "b"))) == ({0, 1}, set(range(5)))
    for buckets in (0, 2**63, 1.5, {"b": 2}):
        with pytest.raises(feeds.RecipeError, match="hash's buckets"):
            feed.hash("a", buckets)
