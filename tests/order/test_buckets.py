import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feeds
from feeds.order.buckets import bucketed
from tests.reading import batches


def sentences(lengths):
    return feeds.from_columns({"id": range(len(lengths)), "x": [[1] * n for n in lengths]})


@given(
    lengths=st.lists(st.integers(0, 20), min_size=1, max_size=60).map(np.array),
    limits=st.tuples(st.none() | st.integers(1, 9), st.none() | st.integers(20, 70)).filter(any),
)
def test_batches_hold_every_row_once_within_both_limits(lengths, limits):
    size, max_tokens = limits
    order, sizes = bucketed(lengths, size, max_tokens, 0, 0)
    assert sorted(order) == list(range(len(lengths)))
    made = np.split(lengths[order], np.cumsum(sizes)[:-1])
    for batch in made:
        assert 0 < len(batch) <= (size or len(lengths))
        assert len(batch) * batch.max() <= (max_tokens or np.inf)
    by_length = np.concatenate(sorted(made, key=lambda batch: (-batch.max(), -batch.min())))
    assert by_length.tolist() == sorted(lengths, reverse=True)


def test_buckets_leave_little_padding_and_change_order_each_epoch():
    lengths = np.clip(np.random.default_rng(0).lognormal(3, 0.8, 4000), 1, 128).astype(int)
    loader = sentences(lengths).shuffle().pad("x").batch(16, bucket="x").loader(local=True)
    first, second = ([batch["x_mask"] for batch in loader] for _ in range(2))
    assert lengths.sum() > 0.95 * sum(mask.numel() for mask in first)
    widths = [mask.shape[1] for mask in first]
    assert abs(np.corrcoef(widths, range(len(widths)))[0, 1]) < 0.2
    assert widths != [mask.shape[1] for mask in second]


def test_the_budget_counts_the_rounded_width():
    feed = sentences([5] * 6).pad("x", multiple_of=8).batch(max_tokens=30, bucket="x")
    assert [batch["x"].shape for batch in feed.loader(local=True)] == [(3, 8), (3, 8)]


def test_unpadded_rows_can_be_bucketed():
    made = batches(sentences([1, 9, 2, 8]).batch(2, bucket="x").loader(local=True))
    assert sorted(sorted(batch["id"]) for batch in made) == [[0, 2], [1, 3]]


def test_a_row_above_the_budget_is_an_error():
    with pytest.raises(feeds.DataError, match="length 12, above max_tokens=10"):
        sentences([3, 12]).pad("x").batch(max_tokens=10, bucket="x").peek()
