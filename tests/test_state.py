import json
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import feeds
from feeds.order import layout
from tests.reading import batches

SAMPLE = Path(__file__).parent / "samples" / "state-v1.json"


def ids(count=100):
    return feeds.from_columns({"id": np.arange(count)})


def odd(columns):
    return columns["id"] % 2 == 1


def even(columns):
    return columns["id"] % 2 == 0


def jitter(columns, rng):
    return columns | {"noise": rng.integers(0, 1000, len(columns["id"]))}


def state_of(feed, steps=2):
    loader = feed.loader(local=True)
    list(islice(loader, steps))
    return json.loads(json.dumps(loader.state_dict()))


def resumed(feed, state, **options):
    loader = feed.loader(local=True)
    loader.load_state_dict(state, **options)
    return loader


def sample_feeds():
    """One feed for each thing that shapes the order. Released states must resume all of them."""
    lists = feeds.from_columns({"id": np.arange(600), "x": [[n] * (n % 7) for n in range(600)]})
    return {
        "ordered": ids(1000).batch(4),
        "shuffled": ids(1000).filter(odd).shuffle(seed=5, window=300).batch(4),
        "random_map": ids(1000).shuffle(seed=1).random_map(jitter, seed=2).batch(4),
        "split": ids(10_000).train_test_split(0.3, seed=4)[1].batch(4),
        "split by": ids(1000).train_test_split(0.5, by="id")[0].batch(4),
        "rolling": ids(1000).rolling("id", 3, stride=2).shuffle(window=99).take(400).batch(4),
        "bucket": lists.shuffle(seed=3).batch(bucket="x", max_tokens=12),
        "pack": lists.shuffle(seed=3).pack("x", 8, split=False).batch(2),
        "mix": feeds.mix({"a": ids(50), "b": ids(900)}, weights={"a": 1, "b": 2})
        .shuffle()
        .batch(4),
    }


def test_released_states_resume_with_the_same_rows():
    saved = json.loads(SAMPLE.read_text())
    for name, feed in sample_feeds().items():
        loader = resumed(feed, saved[name]["state"])
        assert batches(islice(loader, 2)) == saved[name]["next"], name


def test_a_state_outlives_a_change_of_defaults(monkeypatch):
    feed = ids(5000).shuffle().random_map(jitter).batch(100)
    state, rest = state_of(feed), batches(feed.loader(local=True))[2:]
    monkeypatch.setattr(layout, "MAX_WINDOW_BYTES", 4000)
    monkeypatch.setattr(layout, "MAX_CALL_ROWS", 50)
    assert batches(feed.loader(local=True))[2:] != rest
    assert batches(resumed(feed, state)) == rest


def test_resuming_reads_no_finished_pool():
    seen = []

    def note(columns):
        seen.extend(columns["id"].tolist())
        return columns

    feed = ids(6400).map(note).batch(100)
    state = state_of(ids(6400).batch(100), steps=62)
    with resumed(feed, state) as loader:
        assert next(iter(loader))["id"][0] == 6200
    assert seen[0] == 6000


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (ids().filter(odd).shuffle(seed=1), r"'shuffle\(seed=0\)' where this feed has 'shuffle"),
        (ids().filter(even).shuffle(), r"'filter\(odd\)' where this feed has 'filter\(even\)'"),
        (ids().filter(odd), "where this feed has 'nothing'"),
        (ids(99).filter(odd).shuffle(), "had '100 rows in memory', and this feed has 99 rows"),
        (feeds.from_columns({"id": np.arange(1, 101)}).filter(odd).shuffle(), "other contents"),
    ],
)
def test_a_state_from_elsewhere_says_what_differs(other, message):
    state = state_of(ids().filter(odd).shuffle().batch(4)) | {"epoch": 3}
    with pytest.raises(feeds.StateError, match=message):
        resumed(other.batch(4), state)
    loader = resumed(other.batch(4), state, strict=False)
    assert (loader.epoch, loader.state_dict()["row"]) == (3, 0)


def test_stages_that_keep_the_order_and_the_batch_size_may_change():
    state = state_of(ids().shuffle().batch(4))
    changed = ids().shuffle().map(lambda c: c).cast({"id": "int32"}).batch(46)
    rest = [row for batch in batches(resumed(changed, state)) for row in batch["id"]]
    assert rest == ids().shuffle().batch(100).peek()["id"].tolist()[8:]


def test_a_function_that_a_filter_depends_on_counts():
    def double(columns):
        return {"id": columns["id"] * 3}

    with pytest.raises(feeds.StateError, match=r"map\(double\)"):
        resumed(ids().filter(odd).batch(4), state_of(ids().map(double).filter(odd).batch(4)))


def test_a_long_recipe_still_gives_a_small_state_that_tells_it_apart():
    feed = ids()
    for _ in range(200):
        feed = feed.filter(odd)
    state = feed.batch(4).loader(local=True).state_dict()
    assert len(json.dumps(state)) < 1024
    with pytest.raises(feeds.StateError, match="more stages"):
        resumed(feed.filter(even).batch(4), state)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"version": 3}, "version 3.*Upgrade"),
        ({"window": -1}, "damaged"),
        ({"used": "3"}, "damaged"),
        ({"layout": [0, 0, 0, 0, 0]}, "damaged"),
        ({"data": None}, "damaged"),
        ({"window": 99}, "window 99"),
        ({"used": 500, "row": 500}, "row 500 of a window that has fewer"),
    ],
)
def test_a_damaged_state_is_refused(damage, message):
    feed = ids().batch(4)
    with pytest.raises(feeds.StateError, match=message):
        next(iter(resumed(feed, state_of(feed) | damage)))


def test_something_else_is_no_state():
    with pytest.raises(feeds.StateError, match="not a loader's state"):
        resumed(ids().batch(4), {"weight": 1})
