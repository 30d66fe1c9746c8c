"""Guarantees 1 to 4, without Ray. tests/engine holds the same on Ray."""

import json
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feeds
from feeds.tasks import blocks
from tests.reading import batches, local_ranks, rows, steps, write_parts


def ids(count):
    return feeds.from_columns({"id": np.arange(count)})


def not_thirds(columns):
    return columns["id"] % 3 > 0


def merged(step):
    return sorted(row for own in step for row in own)


@pytest.fixture
def tiny_rounds(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 24)


@st.composite
def recipes(draw):
    feed = ids(draw(st.integers(30, 150)))
    choices = [lambda f: f.filter(not_thirds), lambda f: f.shuffle(seed=3, window=7)]
    for stage in draw(st.lists(st.sampled_from(choices), unique=True)):
        feed = stage(feed)
    return feed


tails = st.sampled_from(["keep", "drop", "pad"])


@given(recipes(), st.integers(1, 8), st.integers(1, 8), st.integers(8, 19), tails)
def test_row_i_goes_to_rank_i_mod_ranks(tiny_rounds, feed, ranks, per_node, size, tail):
    order = rows(feed, "id")
    bounds = list(range(0, len(order) + 1, size))
    rest = len(order) % size
    if rest and tail == "pad":
        order += (order[-rest:] * size)[: size - rest]
        bounds.append(len(order))
    elif rest and tail == "keep":
        bounds[len(bounds) - (rest < ranks) :] = [len(order)]
    expected = [
        [[order[i] for i in range(start, stop) if i % ranks == rank] for rank in range(ranks)]
        for start, stop in pairwise(bounds)
    ]
    batched = feed.batch(global_size=size, tail=tail)
    assert steps(local_ranks(batched, ranks, ranks_per_node=per_node)) == expected


@given(recipes(), st.integers(1, 4), st.integers(1, 4), tails, st.data())
def test_resuming_at_any_step_and_world_size_gives_the_rest(
    tiny_rounds, feed, before, after, tail, data
):
    feed = feed.batch(global_size=8, tail=tail)
    loaders = local_ranks(feed, before)
    whole = steps(local_ranks(feed, before))
    done = data.draw(st.integers(0, len(whole) - 1))
    for _ in zip(range(done), *loaders, strict=False):
        pass
    states = [json.dumps(loader.state_dict()) for loader in loaders]
    assert len(set(states)) == 1
    resumed = local_ranks(feed, after, ranks_per_node=1)
    for loader in resumed:
        loader.load_state_dict(json.loads(states[0]))
    rest = [row for step in whole[done:] for row in merged(step)]
    if len(rest) < after:
        with pytest.raises(feeds.DataError, match='tail="pad"'):
            steps(resumed)
        return
    got = steps(resumed)
    assert sorted(row for step in got for row in merged(step)) == sorted(rest)
    assert list(map(merged, got[:-2])) == list(map(merged, whole[done:]))[: len(got[:-2])]
    assert before != after or got == whole[done:]
    assert {loader.epoch for loader in resumed} == {1}


def test_the_order_for_a_seed_never_changes():
    loader = ids(16).shuffle(seed=7, window=4).batch(16).loader(local=True)
    assert [batches(loader)[0]["id"] for _ in range(2)] == [
        [13, 11, 4, 2, 0, 7, 9, 14, 1, 5, 8, 12, 15, 10, 6, 3],
        [8, 14, 6, 3, 5, 10, 13, 2, 0, 11, 4, 12, 1, 9, 7, 15],
    ]


def test_size_is_per_rank():
    assert steps(local_ranks(ids(11).batch(2), 2)) == [
        [[0, 2], [1, 3]],
        [[4, 6], [5, 7]],
        [[8, 10], [9]],
    ]


def test_padding_is_marked_and_not_counted():
    loaders = local_ranks(ids(2).batch(2, tail="pad"), 3)
    assert [batches(loader) for loader in loaders] == [
        [{"id": [0, 1], "valid": [True, False]}],
        [{"id": [1, 0], "valid": [True, False]}],
        [{"id": [0, 1], "valid": [False, False]}],
    ]
    assert [loader.global_rows for loader in loaders] == [2, 2, 2]


def test_fewer_rows_than_ranks_points_at_pad():
    with pytest.raises(feeds.DataError, match=r'Only 2 rows.*tail="pad"'):
        list(local_ranks(ids(2).batch(2), 3)[0])


def test_every_row_left_out_is_counted():
    loader = ids(100).take(90).filter(not_thirds).batch(25, tail="drop").loader(local=True)
    assert len(batches(loader)) == 2
    stats = loader.stats()
    assert stats["dropped"] == {"take": 10, "filter": 30, "tail": 10}
    assert (stats["rows"], stats["steps"]) == (50, 2)


@pytest.mark.parametrize("feed", [ids(0), ids(9).filter(lambda c: c["id"] < 0).shuffle()])
def test_no_rows_is_an_error_even_under_repeat(feed):
    assert feed.count(local=True) == 0
    with pytest.raises(feeds.DataError, match="has no rows"):
        next(iter(feed.batch(2).repeat().loader(local=True)))


def test_dropping_the_only_step_is_an_error():
    with pytest.raises(feeds.DataError, match="3 rows, too few for one step"):
        list(ids(3).batch(4, tail="drop").repeat().loader(local=True))


def test_a_larger_batch_may_drop_all_that_is_left():
    loader = ids(10).batch(4, tail="drop").loader(local=True)
    next(iter(loader))
    resumed = ids(10).batch(7, tail="drop").loader(local=True)
    resumed.load_state_dict(loader.state_dict())
    assert batches(resumed) == []
    assert (resumed.epoch, resumed.stats()["dropped"]) == (1, {"tail": 6})
    assert batches(resumed) == [{"id": list(range(7))}]


def test_batches_of_data_sorted_by_label_are_well_mixed(tmp_path):
    labels = np.arange(400_000) // 20_000
    write_parts(tmp_path, row_group_size=1000, label=[labels])
    feed = feeds.read_parquet(tmp_path).shuffle(window=32_000).batch(256)
    shares = [np.bincount(b["label"]) / len(b["label"]) for b in feed.loader(local=True)]
    assert np.mean([-(p[p > 0] * np.log(p[p > 0])).sum() for p in shares]) >= 2.75
