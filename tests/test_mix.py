import json
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feeds
from tests.reading import batches, local_ranks, rows, steps


def ids(start, stop):
    return feeds.from_columns({"id": np.arange(start, stop)})


def odd(columns):
    return columns["id"] % 2 == 1


def epochs(feed, count):
    loader = feed.batch(10_000).loader(local=True)
    return [row for _ in range(count) for row in batches(loader)[0]["id"]]


def of(name, batch):
    return [row for row, source in zip(batch["id"], batch["source"], strict=True) if source == name]


@given(st.integers(0, 300), st.integers(2, 300), st.booleans())
def test_without_weights_every_row_comes_once_in_its_own_order(small, large, is_filtered):
    a, b = ids(0, small).shuffle(window=20), ids(1000, 1000 + large).shuffle(seed=1, window=30)
    b = b.filter(odd) if is_filtered else b
    loader = feeds.mix({"a": a, "b": b}).batch(1000).loader(local=True)
    both = [batches(loader)[0] for _ in range(2)]
    assert of("a", both[0]) + of("a", both[1]) == (epochs(a, 2) if small else [])
    assert of("b", both[0]) + of("b", both[1]) == epochs(b, 2)
    assert loader.stats()["dropped"] == (
        {"filter": 2 * (large - large // 2)} if is_filtered else {}
    )


def test_weights_hold_in_any_stretch_while_the_small_feed_goes_round():
    a, b = ids(0, 70).shuffle(window=10), ids(1000, 1600).shuffle(window=50)
    mixed = feeds.mix({"a": a, "b": b}, weights={"a": 0.25, "b": 0.75})
    loader = mixed.batch(1000).loader(local=True)
    assert len(loader) == 1
    first, second = batches(loader) + batches(loader)
    assert of("b", first) == epochs(b, 1)
    assert of("a", first) == epochs(a, 3)[:200]
    assert of("a", second) == epochs(a, 6)[210:410]
    in_forty = np.convolve(np.array(first["source"]) == "a", np.ones(40), "valid")
    assert 8 <= in_forty.min() <= in_forty.max() <= 12


def test_no_rank_is_stuck_with_one_feed():
    mixed = feeds.mix({"a": ids(0, 500), "b": ids(500, 1000)}).batch(500)
    for rank in local_ranks(mixed, 2):
        assert 200 < Counter(batches(rank)[0]["source"])["a"] < 300


def test_a_mix_resumes_at_every_step_on_another_world_size():
    parts = {"a": ids(0, 40).filter(odd), "b": ids(100, 180)}
    feed = feeds.mix(parts, weights={"a": 1, "b": 2}).shuffle(window=8).batch(global_size=12)
    whole = [sorted(own) for (own,) in steps(local_ranks(feed, 1))]
    loader = feed.loader(local=True)
    for done in range(len(whole)):
        resumed = local_ranks(feed, 3)
        for rank in resumed:
            rank.load_state_dict(loader.state_dict())
        assert [sorted(row for own in step for row in own) for step in steps(resumed)] == whole[
            done:
        ]
        list(islice(loader, 1))


def test_stages_follow_a_mix():
    mixed = feeds.mix({"a": ids(0, 10), "b": ids(10, 20)})
    only_b = mixed.filter(lambda columns: columns["source"] == "b").select("id").take(4)
    assert rows(only_b, "id") == [10, 11, 12, 13]
    assert mixed.count(local=True) == 20


def test_packed_feeds_mix():
    text = feeds.from_columns({"x": [[n] * (1 + n % 5) for n in range(200)]})
    packed = text.shuffle(window=30).pack("x", 16)
    assert feeds.mix({"a": packed, "b": packed}).count(local=True) == 2 * packed.count(local=True)


@pytest.mark.parametrize(
    ("parts", "weights", "message"),
    [
        ({}, None, "at least one feed"),
        ({"b": ids(0, 3).cast({"id": "int8"})}, None, "'id' is int64 in 'a' and int8 in 'b'"),
        ({"b": ids(0, 3).batch(2)}, None, "Call those on the mix"),
        ({"b": ids(0, 3)}, {"a": 1}, "one entry for each"),
        ({"b": ids(0, 3)}, {"a": 1, "b": -1}, "weight of 'b' must be 0 or more"),
        ({"b": ids(0, 3)}, {"a": 0, "b": 0}, "some weight must be above 0"),
    ],
)
def test_a_bad_mix_is_refused(parts, weights, message):
    with pytest.raises(feeds.RecipeError, match=message):
        feeds.mix(parts and {"a": ids(0, 3)} | parts, weights=weights)


def pieces_of_scans():
    firsts = {"a": 0, "b": 1000}
    scans = {
        n: feeds.from_columns({"x": np.arange(k, k + 160).reshape(20, 8)})
        for n, k in firsts.items()
    }
    return feeds.mix(scans).slide("x", feeds.SlidingWindow((2,), (2,))).shuffle(seed=3)


def test_a_shuffle_parts_the_pieces_that_a_stage_made_of_the_mix():
    scans = np.array(rows(pieces_of_scans(), "x"))[:, 0] // 8
    assert len(scans) == 160
    assert (scans[1:] == scans[:-1]).mean() < 0.1  # 0.75 without it


def test_a_released_state_keeps_those_pieces_together():
    saved = json.loads((Path(__file__).parent / "samples" / "state-v1-mix-slide.json").read_text())
    with pieces_of_scans().batch(3).loader(local=True) as loader:
        loader.load_state_dict(saved["state"])
        assert [batch["x"][:, 0].tolist() for batch in islice(loader, 4)] == saved["next"]


def test_each_feed_gets_draws_of_its_own():
    def draw(columns, rng):
        return {"draw": rng.integers(0, 2**60, len(columns["id"]))}

    part = feeds.from_columns({"id": np.arange(50)}).random_map(draw)
    assert len(set(rows(feeds.mix({"a": part, "b": part}), "draw"))) == 100


def test_overlapping_windows_in_a_mix_cannot_be_split_by_a_column():
    series = feeds.from_columns({"x": np.arange(50), "id": np.arange(50)}).rolling("x", 5)
    with pytest.raises(feeds.RecipeError, match="these windows overlap"):
        feeds.mix({"a": series, "b": series}).train_test_split(0.5, by="id")
