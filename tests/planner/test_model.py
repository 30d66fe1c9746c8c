"""The engine against a model of the order in plain Python."""

import json
import math
from fractions import Fraction
from itertools import accumulate, islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feeds
from feeds.order import layout
from feeds.order.seeds import Purpose, permutation
from feeds.planner import plan
from feeds.tasks import blocks
from tests.reading import local_ranks, steps


class Ids(feeds.Source):
    schema = {"id": feeds.Field("int64")}  # noqa: RUF012
    fingerprint = "ids"

    def __init__(self, sizes):
        self.sizes = sizes

    def chunks(self):
        ends = accumulate(self.sizes)
        return [
            feeds.Chunk((end - n, end), n, 8 * n) for end, n in zip(ends, self.sizes, strict=True)
        ]

    def read(self, key, columns):
        return {"id": np.arange(*key)}


def splitmix(value):
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
    return value ^ value >> 31


def model_windows(sizes, window_rows, seed, epoch):
    """Each window has one random chunk of every stratum of consecutive chunks."""
    per_window = max(math.ceil(Fraction(window_rows * len(sizes), sum(sizes))), 1)
    count = max(len(sizes) // per_window, 1)
    draws = permutation(math.ceil(len(sizes) / count) * count, seed, Purpose.POOLS, epoch).tolist()
    strata = [
        sorted(range(s, s + count), key=draws.__getitem__) for s in range(0, len(draws), count)
    ]
    return [[stratum[w] for stratum in strata if stratum[w] < len(sizes)] for w in range(count)]


def model_merge(pools):
    ticks, placed = 4096, []
    for number, pool in enumerate(pools):
        for place, row in enumerate(pool):
            tick = math.floor((place + Fraction(1, 2)) / len(pool) * ticks)
            turn = (number + ((splitmix(tick) >> 32) * len(pools) >> 32)) % len(pools)
            placed.append((tick, turn, row))
    return [row for _, _, row in sorted(placed)]


def model_epoch(sizes, shape, seed, epoch, before, after, take):
    chunks = [list(range(end - n, end)) for end, n in zip(accumulate(sizes), sizes, strict=True)]
    order = []
    for number, window in enumerate(model_windows(sizes, shape[0], seed, epoch)):
        assert shape[1] < 2 * len(window)  # or chunks would be cut into parts
        count, pools = min(shape[1], len(window)), []
        for pool in range(count):
            kept = [
                row
                for chunk in window[pool::count]
                for row in chunks[chunk]
                if not before or row % before
            ]
            place = (epoch, 0, number, 0, *[pool] * (count > 1))
            places = permutation(len(kept), seed, Purpose.ROWS, *place).tolist()
            pools.append([row for _, row in sorted(zip(places, kept, strict=True))])
        order += [row for row in model_merge(pools) if not after or row % after]
    return order[:take]


def model_steps(order, size, ranks):
    cut = [order[start : start + size] for start in range(0, len(order), size)]
    if len(cut) > 1 and len(cut[-1]) < ranks:
        cut[-2:] = [cut[-2] + cut[-1]]
    return [sorted(step) for step in cut]


def unless_multiple_of(number):
    def keep(columns):
        return columns["id"] % number > 0

    return keep


def merged(found):
    return [sorted(row for own in step for row in own) for step in found]


@pytest.fixture
def small_parts(monkeypatch):
    """So that a few hundred rows make several pools, rounds and slices."""
    monkeypatch.setattr(layout, "POOL_ROWS", 25)
    monkeypatch.setattr(layout, "MIN_SLICE_ROWS", 16)
    monkeypatch.setattr(plan, "ROUND_BYTES", 400)
    monkeypatch.setattr(plan, "SLICED_ROUND_BYTES", 500)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 200)


NO_FILTER = 0
moduli = st.sampled_from([NO_FILTER, NO_FILTER, 2, 7])
worlds = st.tuples(st.integers(1, 5), st.integers(1, 3))


@settings(max_examples=30)
@given(
    sizes=st.lists(st.integers(1, 40), min_size=8, max_size=16),
    window=st.none() | st.just("all") | st.integers(1, 400),
    seed=st.integers(0, 2**32),
    filters=st.tuples(moduli, moduli),
    take=st.none() | st.integers(20, 300),
    size=st.integers(7, 40),
    worlds=st.tuples(worlds, worlds),
    expand_late=st.booleans(),
    share=st.floats(0, 1),
)
def test_the_engine_gives_the_models_steps(
    small_parts, sizes, window, seed, filters, take, size, worlds, expand_late, share
):
    sizes = [rows + 2 for rows in sizes]  # enough for the largest world
    (before, after), feed = filters, feeds.from_source(Ids(sizes))
    feed = feed if before == NO_FILTER else feed.filter(unless_multiple_of(before))
    feed = feed.shuffle(seed=seed, window=window)
    feed = feed if after == NO_FILTER else feed.filter(unless_multiple_of(after))
    feed = feed if take is None else feed.take(take)
    (ranks, per_node), (later_ranks, later_per_node) = worlds
    first = local_ranks(feed.batch(global_size=size), ranks, ranks_per_node=per_node, prefetch=2)
    shape = first[0].state_dict()["layout"]
    orders = [model_epoch(sizes, shape, seed, epoch, before, after, take) for epoch in (0, 1)]

    with feed.batch(size).loader(local=True, expand_late=expand_late) as alone:
        assert [row for batch in alone for row in batch["id"].tolist()] == orders[0]
    assert feed.count(local=True) == len(orders[0])
    assert merged(steps(first)) == model_steps(orders[0], size, ranks)
    done = int(share * max(len(orders[1]) // size - 1, 0))
    assert (
        merged(steps([islice(one, done) for one in first]))
        == model_steps(orders[1], size, 1)[:done]
    )
    state = json.loads(json.dumps(first[0].state_dict()))
    assert all(loader.state_dict() == state for loader in first)

    options = {"ranks_per_node": later_per_node, "expand_late": expand_late, "prefetch": 2}
    later = local_ranks(feed.batch(global_size=size), later_ranks, **options)
    for loader in later:
        loader.load_state_dict(state)
    assert merged(steps(later)) == model_steps(orders[1][done * size :], size, later_ranks)
    for loader in first + later:
        loader.close()
