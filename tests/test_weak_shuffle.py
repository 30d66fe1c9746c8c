"""A window that cannot mix sorted data is told, with a remedy that works."""

import re
import warnings
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import feeds
from feeds.formats.custom import CustomSource
from tests.reading import batches, write_parts


def warnings_of(feed, loops=0):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with feed.batch(100).loader(local=True) as loader:
            for _ in range(loops):
                batches(loader)
    return [str(one.message) for one in caught if one.category is feeds.FeedWarning]


@pytest.mark.parametrize("is_sorted", [True, False])
def test_only_sorted_data_in_a_small_window_is_warned_of_and_once(tmp_path, is_sorted):
    labels = np.arange(800) // 20 if is_sorted else np.random.default_rng(0).integers(0, 9, 800)
    stored = feeds.read_parquet(write_parts(tmp_path, 20, label=[labels]))
    said = warnings_of(stored.shuffle(window=80), loops=2)
    assert len(said) == is_sorted
    assert all(re.search("order of 'label'.* only 4 of its 40 chunks", one) for one in said)
    for quiet in (stored, stored.shuffle(), stored.shuffle(window="all")):
        assert warnings_of(quiet) == []


class Sized(feeds.Source):
    """Large data, of which nothing is read."""

    fingerprint = ""

    def __init__(self, sizes):
        self.sizes, self.schema = sizes, {"label": "int64"}

    def chunks(self):
        return [feeds.Chunk(key, mib << 8, mib << 20) for key, mib in enumerate(self.sizes)]

    def read(self, key, columns):
        raise AssertionError


@settings(max_examples=25)
@given(st.integers(2, 3000), st.sampled_from([16, 64, 200, 300, 2000]), st.integers(1, 3))
@example(520, 16, 1)
@example(2, 300, 3)
def test_the_remedy_silences_the_warning(chunks, mib, first_factor):
    with patch.object(CustomSource, "sorted_columns", lambda self: ["label"]):
        stored = feeds.from_source(Sized([mib * first_factor] + [mib] * (chunks - 1)))
        for warning in warnings_of(stored.shuffle()):
            if remedy := re.search(r'shuffle\(window="(\w+)"\)', warning):
                assert warnings_of(stored.shuffle(window=remedy[1])) == []
            else:
                assert min(chunks, 511) * mib > 250 << 10
                assert warning.endswith("Store the rows in smaller chunks.")
