"""`with_row_ids`. In these sources, the column `id` is the position."""

from itertools import islice

import numpy as np
import pytest

import feeds
from feeds.stages import functions
from tests.reading import batches, local_ranks, rows, steps, write_parts


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    ids = np.arange(600).reshape(3, 200)
    x = [[[n] * 4 for n in part] for part in ids.tolist()]
    return write_parts(tmp_path_factory.mktemp("ids"), 50, id=ids.tolist(), x=x)


def not_thirds(columns):
    assert set(columns) <= {"id", "x", "noise", "row_id", "source"}
    return columns["id"] % 3 > 0


def jitter(columns, rng):
    return columns | {"noise": rng.integers(1000, size=len(columns["id"]))}


STAGES = [
    lambda feed: feed.select(["id"]),
    lambda feed: feed.filter(not_thirds),
    lambda feed: feed.train_test_split(0.2)[0],
    lambda feed: feed.shuffle(window=200),
    lambda feed: feed.random_map(jitter),
    lambda feed: feed.filter(lambda columns: columns["noise"] > 100),
    lambda feed: feed.batch(global_size=10),
]


def built(feed, stages):
    for stage in stages:
        feed = stage(feed)
    return feed


@pytest.mark.parametrize("place", range(1, len(STAGES) + 1))
def test_ids_change_nothing_wherever_they_are_added(folder, place, monkeypatch):
    monkeypatch.setattr(functions, "CALL_BYTES", 512)  # so that 8 bytes a row would show
    plain = built(feeds.read_parquet(folder), STAGES).loader(local=True)
    batches(islice(plain, 17))
    state = plain.state_dict()
    stages = [*STAGES[:place], feeds.Feed.with_row_ids, *STAGES[place:]]
    loader = built(feeds.read_parquet(folder), stages).loader(local=True)
    loader.load_state_dict(state)
    assert loader.state_dict() == state
    assert batches(loader) == [batch | {"row_id": batch["id"]} for batch in batches(plain)]


def test_the_layout_and_the_ranks_rows_are_the_same():
    feed = feeds.from_columns({"id": np.arange(100, dtype=np.int8), "x": np.ones((100, 2**12 - 1))})
    plain, numbered = (f.shuffle().batch(7) for f in (feed, feed.with_row_ids("n")))
    assert plain.loader(local=True).state_dict() == numbered.loader(local=True).state_dict()
    assert steps(local_ranks(numbered, 3), "n") == steps(local_ranks(plain, 3))


def test_under_a_pushed_down_filter_they_count_the_rows_that_it_keeps(folder):
    feed = feeds.read_parquet(folder, filter=[("id", ">=", 130)])
    plain = feed.shuffle(window=100).batch(10).loader(local=True)
    batches(islice(plain, 5))
    loader = feed.shuffle(window=100).with_row_ids().batch(10).loader(local=True)
    loader.load_state_dict(plain.state_dict())
    found = [[n + 130 for n in batch["row_id"]] for batch in batches(loader)]
    assert found == [batch["id"] for batch in batches(plain)]


def test_a_window_has_the_id_of_its_first_row(folder):
    feed = feeds.read_parquet(folder).select("id").rolling("id", 3).shuffle().with_row_ids()
    assert rows(feed, "row_id") == [window[0] for window in rows(feed, "id")]


def test_the_pieces_of_a_row_share_its_id():
    feed = feeds.from_columns({"x": np.ones((3, 4))}).slide("x", feeds.SlidingWindow(2))
    pieces = feed.count(local=True) // 3
    assert pieces > 1
    assert rows(feed.with_row_ids(), "row_id") == np.repeat([0, 1, 2], pieces).tolist()


def test_in_a_mix_they_count_within_each_feed(folder):
    parts = {"a": feeds.read_parquet(folder), "b": feeds.read_parquet(folder).take(90)}
    feed = feeds.mix(parts, weights={"a": 3, "b": 1}).shuffle().filter(not_thirds).batch(10)
    plain, loader = feed.loader(local=True), feed.with_row_ids().loader(local=True)
    batches(islice(plain, 7))
    loader.load_state_dict(plain.state_dict())
    assert batches(loader) == [batch | {"row_id": batch["id"]} for batch in batches(plain)]


def test_rows_that_are_not_the_sources_are_refused(folder):
    feed = feeds.read_parquet(folder)
    for other, message in [
        (feed.pack("x", 8), "not those of the source"),
        (feed.flat_map(dict), "not those of the source"),
        (feed.with_row_ids("n"), "already has"),
        (feed.rename({"id": "row_id"}), "row_id"),
        (feeds.mix({"a": feed}).map(dict), "right after mix"),
    ]:
        with pytest.raises(feeds.RecipeError, match=message):
            other.with_row_ids()
