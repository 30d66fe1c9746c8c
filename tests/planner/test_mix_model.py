"""The mix against a model in plain Python, with resumes and changed weights.

The model takes each feed's rows from a loader of that feed alone. It knows nothing of windows.
"""

import json
from fractions import Fraction
from functools import cache
from itertools import count, islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feeds
from feeds.order import mixing
from tests.planner.test_model import splitmix
from tests.reading import batches, local_ranks

NAMES = "abcd"


@pytest.fixture(autouse=True, scope="module")
def small_windows():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mixing, "FIRST_WINDOW_BYTES", 5 * mixing.MIN_ROW_BYTES)
        patch.setattr(mixing, "WINDOW_BYTES", 20 * mixing.MIN_ROW_BYTES)
        patch.setattr(mixing, "COSTLY_WINDOW_BYTES", 20 * mixing.MIN_ROW_BYTES)
        yield


def not_thirds(columns):
    return columns["id"] % 3 != 1


def same(columns):
    return {"id": columns["id"]}


class Documents(feeds.Source):
    """A document's tokens tell it and their place in it."""

    schema = {"id": feeds.Field("int64"), "tokens": feeds.Field("int64", (None,))}  # noqa: RUF012

    def __init__(self, name, rows):
        self.ids, self.fingerprint = NAMES.index(name) * 1000 + np.arange(rows), f"{name}{rows}"

    def chunks(self):
        return [feeds.Chunk(n, len(self.ids[n : n + 7]), 99) for n in range(0, len(self.ids), 7)]

    def read(self, key, columns):
        ids = self.ids[key : key + 7]
        made = {"id": ids, "tokens": [np.array(tokens_of(n)) for n in ids.tolist()]}
        return {name: made[name] for name in columns}


def tokens_of(row):
    return [100 * row + place for place in range(1 + row * 7 % (3 + 4 * (row // 1000)))]


KINDS = {
    "plain": lambda feed: feed,
    "shuffled": lambda feed: feed.shuffle(window=28),
    "filter first": lambda feed: feed.filter(not_thirds).shuffle(window=28),
    "filter last": lambda feed: feed.shuffle(window=28).filter(not_thirds, batch_size=4),
    "mapped": lambda feed: feed.shuffle(window=28).map(same, columns="id"),
    "taken": lambda feed: feed.shuffle(window=28).take(30),
}


@cache
def feed_of(name, rows, kind):
    return KINDS[kind](feeds.from_source(Documents(name, rows)))


@cache
def epoch_of(name, rows, kind, epoch):
    with feed_of(name, rows, kind).batch(1000).loader(local=True) as loader:
        loader.set_epoch(epoch)
        return batches(loader)[0]["id"]


def modelled(parts, weights, by, used):
    """The rest of the first epoch, after `used` rows of each feed."""

    def line(name):
        """Each row, with where it begins and ends, and whether it is of the first lap."""
        rows = ((row, lap == 0) for lap in count() for row in epoch_of(name, *parts[name], lap))
        edge = 0
        for row, is_first in islice(rows, used.get(name, 0), None):
            yield row, edge, (edge := edge + (len(tokens_of(row)) if by else 1)), is_first

    def end_of_lap(name):
        return next(start for _, start, _, is_first in line(name) if not is_first)

    shares = {name: Fraction(w, sum(weights.values())) for name, w in weights.items() if w}
    end = max(end_of_lap(name) / share for name, share in shares.items())
    is_counted = not by and not any("filter" in parts[name][1] for name in shares)
    found = []
    for name, share in shares.items():
        salt = mixing.feed_salt(0, 0, name)
        for row, start, stop, _ in line(name):
            draw = Fraction(2 * (splitmix((start + salt) % 2**64) >> 44) + 1, 2**21)
            moment = (start + draw * (stop - start)) / share
            if (stop / share if is_counted else moment) > end:
                break
            found.append((moment, row))
    return [row for _, row in sorted(found)]


def mix_of(parts, weights, by=None):
    named = {name: feed_of(name, *parts[name]) for name in weights or parts}
    return feeds.mix(named, weights=weights, by=by)


def read(feed, state, ranks, steps=None, column="id"):
    """Each step's rows over all ranks, and the state after them."""
    loaders = local_ranks(feed, ranks)
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state, sort_keys=True)))
    found = [
        [row for own in step for row in own[column][own["valid"]].tolist()]
        for step in islice(zip(*loaders, strict=True), steps)
    ]
    states = [loader.state_dict() for loader in loaders]
    for loader in loaders:
        loader.close()
    assert all(one == states[0] for one in states)
    return found, states[0]


PARTS = st.fixed_dictionaries(
    {name: st.tuples(st.sampled_from([3, 20, 70]), st.sampled_from(list(KINDS))) for name in NAMES}
)
WEIGHTS = st.dictionaries(st.sampled_from(NAMES), st.integers(0, 3), min_size=1).filter(
    lambda weights: any(weights.values())
)
LEGS = st.lists(st.tuples(st.none() | WEIGHTS, st.integers(1, 9), st.integers(1, 3)), max_size=4)


@settings(max_examples=30)
@given(PARTS, WEIGHTS, st.sampled_from([None, "tokens"]), LEGS)
def test_a_run_follows_the_model_through_resumes_and_new_weights(parts, weights, by, legs):
    used, state, running = {}, None, None
    for changed, steps, ranks in [*legs, (None, None, 1)]:
        weights = changed or weights
        drawing = {name: weight for name, weight in weights.items() if weight}
        if drawing != running:
            expected, running = modelled(parts, weights, by, used), drawing
        feed = mix_of(parts, weights, by).batch(global_size=4, tail="pad")
        found, state = read(feed, state, ranks, steps)
        wanted = [expected[n : n + 4] for n in range(0, len(expected), 4)][:steps]
        assert list(map(sorted, found)) == list(map(sorted, wanted))
        assert ranks > 1 or found == wanted
        for row in expected[: 4 * len(found)]:
            used[NAMES[row // 1000]] = used.get(NAMES[row // 1000], 0) + 1
        if not (expected := expected[4 * len(found) :]):
            assert state["epoch"] == 1
            return


@settings(max_examples=12)
@given(PARTS, WEIGHTS, LEGS)
def test_packing_a_mix_loses_and_repeats_no_token_as_weights_change(parts, weights, legs):
    state, tokens = None, []
    for changed, steps, _ in [*legs, (None, None, 1)]:
        weights = changed or weights
        feed = mix_of(parts, weights, "tokens").pack("tokens", 5, value=-1).batch(2, tail="pad")
        found, state = read(feed, state, 1, steps, "tokens")
        tokens += [token for step in found for row in step for token in row if token >= 0]
        if state["epoch"]:
            break
    for number, name in enumerate(NAMES):
        own = [token for token in tokens if token // 100_000 == number]
        rows = (row for lap in count() for row in epoch_of(name, *parts[name], lap))
        assert own == list(islice((t for row in rows for t in tokens_of(row)), len(own)))


@settings(max_examples=15)
@given(PARTS, st.integers(1, 12), st.sampled_from(["abc", "abcd", "bd"]))
def test_without_weights_each_row_comes_once_as_feeds_come_and_go(parts, steps, later):
    first = mix_of({name: parts[name] for name in "abc"}, None).batch(4, tail="pad")
    before, state = read(first, None, 1, steps)
    second = mix_of({name: parts[name] for name in later}, None).batch(4, tail="pad")
    if not state["epoch"]:
        found = [row for step in before + read(second, state, 1)[0] for row in step]
        for name in later:
            own = [row for row in found if NAMES[row // 1000] == name]
            assert own == epoch_of(name, *parts[name], 0)
        if later == "abc":
            assert found == [row for step in read(first, None, 1)[0] for row in step]
