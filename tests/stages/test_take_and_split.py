import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feeds
from tests.reading import batches, rows

STAGES = {
    "filter": lambda feed: feed.filter(lambda c: c["id"] % 3 > 0),
    "shuffle": lambda feed: feed.shuffle(),
    "twice": lambda feed: feed.flat_map(lambda c: {"id": np.repeat(c["id"], 2)}),
    "coin": lambda feed: feed.random_map(lambda c, rng: c | {"id": c["id"] + rng.integers(0, 2)}),
    "take": lambda feed: feed.take(700),
}


def ids(count):
    return feeds.from_columns({"id": np.arange(count)})


@given(st.lists(st.sampled_from(list(STAGES)), max_size=3), st.integers(1, 1500), st.booleans())
def test_take_gives_the_start_of_what_would_have_come(names, count, in_small_pools):
    feed = ids(1000).shuffle(window=90) if in_small_pools else ids(1000)
    try:
        for name in names:
            feed = STAGES[name](feed)
    except feeds.RecipeError:
        return
    taken = rows(feed.take(count), "id")
    assert feed.take(count).count(local=True) == len(taken)
    if "coin" not in names:  # its numbers may differ, as its calls are cut by chunk
        assert taken == rows(feed, "id")[:count]


def test_take_before_shuffle_keeps_the_same_rows_and_after_it_new_ones():
    def epochs(feed):
        loader = feed.batch(50).loader(local=True)
        return [sorted(batches(loader)[0]["id"]) for _ in range(2)]

    assert epochs(ids(1000).take(50).shuffle()) == [list(range(50))] * 2
    first, second = epochs(ids(1000).shuffle(window=100).take(50))
    assert first != second


@given(st.integers(10, 9000), st.floats(0.1, 0.9), st.booleans(), st.booleans())
def test_a_split_is_disjoint_and_of_exact_size(count, share, is_filtered, is_shuffled):
    feed = STAGES["filter"](ids(count)) if is_filtered else ids(count)
    everything = rows(feed, "id")
    train, test = (feed.shuffle() if is_shuffled else feed).train_test_split(share, seed=count)
    held_out = rows(test, "id")
    assert sorted(rows(train, "id") + held_out) == everything
    assert len(held_out) == test.count(local=True) == int(len(everything) * share + 0.5)


def test_a_split_is_the_same_in_every_epoch_and_follows_its_seed():
    def held_out(seed):
        loader = ids(100).shuffle().train_test_split(10, seed=seed)[1].batch(10).loader(local=True)
        first, second = (sorted(batches(loader)[0]["id"]) for _ in range(2))
        assert first == second
        assert loader.stats()["dropped"] == {"split": 180}
        return first

    assert held_out(0) != held_out(1)


@pytest.mark.parametrize("key", [int, float, "user {}".format])
def test_by_keeps_groups_together(key):
    feed = feeds.from_columns({"user": [key(n % 1000) for n in range(3000)]})
    train, test = (rows(side, "user") for side in feed.train_test_split(0.3, by="user"))
    assert len(train) + len(test) == 3000
    assert not set(train) & set(test)
    assert 250 < len(set(test)) < 350


def test_splits_nest():
    rest, test = ids(100).train_test_split(0.2)
    parts = [rows(part, "id") for part in (*rest.train_test_split(0.25), test)]
    assert list(map(len, parts)) == [60, 20, 20]
    assert sorted(row for part in parts for row in part) == list(range(100))


def test_a_split_that_cannot_hold_is_refused():
    with pytest.raises(feeds.RecipeError, match="share between 0 and 1"):
        ids(10).train_test_split(1.5)
    with pytest.raises(feeds.RecipeError, match=r"before shuffle"):
        STAGES["filter"](ids(10).shuffle()).train_test_split(0.5)
    with pytest.raises(feeds.RecipeError, match="same rows in every epoch"):
        STAGES["filter"](STAGES["coin"](ids(10))).train_test_split(0.5)
    with pytest.raises(feeds.DataError, match="0 for testing"):
        ids(10).train_test_split(0.01)[0].peek()
