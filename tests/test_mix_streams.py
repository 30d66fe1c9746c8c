"""A mix as a long run uses it: token shares, no pass before the first step, and new weights."""

import json
from collections import Counter
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest

import feeds
from feeds.loader.inline import inline_batches
from tests.reading import batches, local_ranks, rows, write_parts

MEAN_LENGTHS = {"web": 5, "books": 200, "code": 40, "math": 20}
SPAN = 10**7  # of each feed's token ids


def corpus(name, documents=3000):
    """Every token is another number, and tells its feed."""
    number = list(MEAN_LENGTHS).index(name)
    lengths = np.random.default_rng(number).integers(1, 2 * MEAN_LENGTHS[name], documents)
    offsets = np.append(0, lengths.cumsum())
    tokens = pa.ListArray.from_arrays(offsets, number * SPAN + 1 + np.arange(offsets[-1]))
    return feeds.from_columns(pa.table({"tokens": tokens, "id": np.arange(documents)}))


def by_tokens(weights):
    parts = {name: corpus(name).shuffle() for name in weights}
    return feeds.mix(parts, weights=weights, by="tokens").pack("tokens", 64)


def of_packed(weights):
    parts = {name: corpus(name).shuffle().pack("tokens", 64) for name in weights}
    return feeds.mix(parts, weights=weights)


def tokens_in(loaders, steps):
    """Those of each step, over all ranks."""
    return [
        np.concatenate([batch["tokens"][batch["tokens_mask"]].numpy() for batch in step])
        for step in islice(zip(*loaders, strict=True), steps)
    ]


def shares_in(steps):
    tokens = np.concatenate(steps)
    counts = np.bincount(tokens // SPAN, minlength=len(MEAN_LENGTHS)) / len(tokens)
    return {name: share for name, share in zip(MEAN_LENGTHS, counts, strict=True) if share}


def ids(start, stop):
    return feeds.from_columns({"id": np.arange(start, stop)})


def state_after(feed, steps, **options):
    with feed.loader(**{"local": True, **options}) as loader:
        seen = [batch["id"].tolist() for batch in islice(loader, steps)]
        return [row for batch in seen for row in batch], json.loads(json.dumps(loader.state_dict()))


def rest(feed, state):
    with feed.loader(local=True) as loader:
        loader.load_state_dict(state)
        return [row for batch in loader for row in batch["id"].tolist()]


@pytest.mark.parametrize("make", [by_tokens, of_packed])
def test_token_shares_follow_the_weights_and_are_the_same_at_every_world_size(make):
    weights = {"web": 0.5, "books": 0.3, "code": 0.2}
    feed = make(weights).batch(global_size=8)
    alone, *others = (tokens_in(local_ranks(feed, ranks), 200) for ranks in (1, 2, 4))
    assert len(alone) == 200
    assert shares_in(alone) == pytest.approx(weights, abs=0.02)
    for steps in others:
        assert all(
            np.array_equal(np.sort(a), np.sort(b)) for a, b in zip(alone, steps, strict=True)
        )


@pytest.mark.parametrize("make", [by_tokens, of_packed])
def test_after_weights_change_and_feeds_come_and_go_each_goes_on_from_its_next_token(make):
    earlier, later = {"web": 5, "books": 3, "code": 2}, {"math": 0.3, "books": 0.6, "web": 0.1}
    with make(earlier).batch(global_size=4).loader(local=True) as loader:
        before, state = tokens_in([loader], 37), json.dumps(loader.state_dict())
    assert len(state) < 3 * 1000
    with make(later).batch(global_size=4).loader(local=True) as loader:
        loader.load_state_dict(json.loads(state))
        after = tokens_in([loader], 200)
    assert shares_in(after) == pytest.approx(later, abs=0.02)
    tokens = np.concatenate(before + after)
    for number, name in enumerate(MEAN_LENGTHS):
        own = tokens[tokens // SPAN == number].tolist()
        alone = [token for row in rows(corpus(name).shuffle(), "tokens") for token in row]
        assert own
        assert own == alone[: len(own)]


def test_the_first_step_waits_for_no_more_of_a_larger_corpus():
    def processed(documents):
        seen = []

        def note(columns):
            seen.append(len(columns["id"]))
            return columns

        def part(name):
            short = np.arange(documents * 4, dtype=np.int16).reshape(-1, 4)
            return feeds.from_columns({"id": np.arange(documents), "tokens": short}).shuffle()

        parts = {name: part(name).map(note).pack("tokens", 256) for name in "ab"}
        feed = feeds.mix(parts, weights={"a": 95, "b": 5}).batch(8)
        seen.clear()
        next(inline_batches(feed._recipe))  # a loader would go on in the background
        return sum(seen)

    assert processed(400_000) <= processed(40_000) < 20_000


def test_a_tokenizer_before_the_shuffle_runs_on_few_rows_and_in_the_same_order(monkeypatch):
    texts = feeds.from_columns({"text": [f"w{n % 97} w{n % 89}" for n in range(60_000)]})
    feed = texts.tokenize("text", texts.fit_vocab("text", local=True)).shuffle()
    expected, seen, apply = rows(feed.take(8), "text"), [], feeds.stages.Tokenize.apply
    monkeypatch.setattr(
        feeds.stages.Tokenize,
        "apply",
        lambda self, some: seen.append(len(some)) or apply(self, some),
    )
    first = feeds.mix({"a": feed}, weights={"a": 1}, by="text").peek()["text"]
    assert [row.tolist() for row in first] == expected
    assert sum(seen) < 10_000


def test_a_feed_that_fits_its_window_is_read_once(tmp_path):
    stored = feeds.read_parquet(write_parts(tmp_path, id=[np.arange(4000)]))
    parts = {
        "rare": stored.filter(lambda c: c["id"] % 40 == 0).shuffle(),
        "common": stored.filter(lambda c: c["id"] % 40 != 0).shuffle(),
    }

    def read(feed):
        with feed.batch(1000).loader(local=True) as loader:
            return sum(len(batch["id"]) for batch in loader), loader.stats()["bytes_read"]

    count, nbytes = read(feeds.mix(parts, weights={"rare": 1, "common": 1}))
    assert (count, nbytes) == (7800, sum(read(part)[1] for part in parts.values()))


def test_the_windows_of_the_feeds_share_the_memory_of_one():
    class Large(feeds.Source):
        schema, fingerprint = {"id": feeds.Field("int64")}, "large"

        def chunks(self):
            return [feeds.Chunk(key, 1000, 2**20) for key in range(10_000)]

        def read(self, key, columns):
            raise AssertionError("planning reads nothing")

    def chunks_in_windows(weights):
        feed = feeds.mix(dict.fromkeys(weights, part), weights=weights).batch(8)
        with feed.loader(local=True) as loader:
            return [own[0] // 1000 for own in loader.state_dict()["layout"][5:]]

    part = feeds.from_source(Large()).shuffle()
    assert chunks_in_windows({"a": 3, "b": 1}) == [192, 64]
    assert sum(chunks_in_windows({str(n): 1 for n in range(100)})) <= 256


def test_rows_that_a_function_grows_come_a_few_at_a_time():
    made = []

    def grow(columns):
        made.append(len(columns["id"]))
        return {"pixels": np.zeros((len(columns["id"]), 150_000), np.uint8)}

    feed = feeds.mix({name: ids(0, 5000).shuffle().map(grow) for name in "ab"})
    made.clear()
    feed.peek()
    assert sum(made) * 150_000 < 32 << 20


def test_a_filter_that_keeps_few_rows_is_still_spread_evenly():
    parts = {"a": ids(0, 30_000).filter(lambda c: c["id"] % 100 == 0), "b": ids(0, 2700)}
    is_a = np.array(rows(feeds.mix(parts), "source")) == "a"
    assert is_a.reshape(10, 300).sum(axis=1) == pytest.approx(30, abs=3)


def regrouped(weights):
    firsts = {"a": 0, "b": 10**6}
    parts = {name: ids(firsts[name], firsts[name] + 20_000) for name in weights}
    return feeds.mix(parts, weights=weights).filter(lambda c: c["id"] % 2 == 0).batch(100)


def test_where_stages_regroup_the_rows_new_weights_wait_for_the_next_window():
    before, state = state_after(regrouped({"a": 1, "b": 1}), 3)
    with pytest.warns(feeds.FeedWarning, match="from its next window on"):
        found = np.array(before + rest(regrouped({"a": 1, "b": 0}), state))
    assert found[found < 10**6].tolist() == list(range(0, 20_000, 2))
    assert found[found >= 10**6].tolist() == list(range(10**6, 10**6 + 2048, 2))
    with pytest.raises(feeds.StateError, match="give it a weight of 0"):
        rest(regrouped({"a": 1}), state)


def test_an_epoch_ends_if_its_last_feed_has_left():
    parts = {"a": ids(0, 5), "b": ids(100, 200)}
    _, state = state_after(feeds.mix(parts, weights={"a": 1, "b": 1}).batch(20), 2)
    with feeds.mix({"a": parts["a"]}, weights={"a": 1}).batch(20).loader(local=True) as loader:
        loader.load_state_dict(state)
        assert [batches(loader), batches(loader)[0]["id"]] == [[], [0, 1, 2, 3, 4]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b": ids(0, 51)}, "feed 'b' had other data"),
        ({"b": ids(0, 50).shuffle()}, "feed 'b' had other data or other stages"),
        ({"seed": 1}, "its seed"),
    ],
)
def test_new_weights_excuse_no_other_change(change, message):
    def mixed(weight, b=None, seed=0):
        parts = {"a": ids(0, 50), "b": b or ids(0, 50)}
        return feeds.mix(parts, weights={"a": 1, "b": weight}, seed=seed).batch(4)

    with pytest.raises(feeds.StateError, match=message):
        rest(mixed(2, **change), state_after(mixed(1), 3)[1])


@pytest.mark.parametrize("weight", [1, 2])
def test_a_changed_function_in_a_feed_is_caught_on_resuming(weight):
    def mixed(weight, modulus):
        parts = {"a": ids(0, 500).filter(lambda c: c["id"] % modulus > 0), "b": ids(0, 500)}
        return feeds.mix(parts, weights={"a": 1, "b": weight}).batch(4)

    with pytest.raises(feeds.StateError, match="feed 'a' chose or ordered its rows differently"):
        rest(mixed(weight, 4), state_after(mixed(1, 3), 3)[1])


@pytest.mark.parametrize(
    "damage",
    [{"standing": [True, 0, 0, 0]}, {"passed": [[1, 0]]}, {"feeds": []}, {"absent": [["x"]]}],
)
def test_a_damaged_cursor_of_a_feed_is_refused(damage):
    feed = feeds.mix({"a": ids(0, 50), "b": ids(0, 50)}).batch(4)
    _, state = state_after(feed, 3)
    with pytest.raises(feeds.StateError, match="damaged"):
        rest(feed, state | {"mix": state["mix"] | damage})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "tokens"}, "Pass weights too"),
        ({"by": "id", "weights": {"web": 1}}, "has no length"),
        ({"by": "text", "weights": {"web": 1}}, "text"),
    ],
)
def test_a_bad_by_is_refused(options, message):
    with pytest.raises(feeds.RecipeError, match=message):
        feeds.mix({"web": corpus("web", 5)}, **options)


@pytest.mark.parametrize("empty", [ids(0, 0), ids(0, 9).filter(lambda c: c["id"] < 0)])
def test_a_feed_with_a_weight_needs_rows(empty):
    with pytest.raises(feeds.DataError, match="feed 'b' has no rows"):
        rows(feeds.mix({"a": ids(0, 9), "b": empty}, weights={"a": 1, "b": 1}), "id")


def nested():
    inner = feeds.mix({"a": ids(0, 9000), "b": ids(10**5, 10**5 + 50)}, weights={"a": 9, "b": 1})
    kept = inner.select("id").filter(lambda c: c["id"] % 5 > 0)
    return feeds.mix({"inner": kept, "c": ids(10**6, 10**6 + 9000)})


def taken(count):
    parts = {"a": ids(0, 9000).shuffle(), "b": ids(10**5, 10**5 + 50)}
    return feeds.mix(parts, weights={"a": 1, "b": 1}).take(count)


@pytest.mark.parametrize(
    ("make", "count"),
    [
        (nested, 17_000),
        (lambda: taken(9000), 9000),
        (lambda: taken(10**6), 18_000),
        (lambda: taken(17_000).filter(lambda c: c["id"] % 2 == 0).take(5000), 5000),
    ],
)
def test_counts_resumes_and_skips_agree_with_reading(make, count):
    whole, feed = rows(make(), "id"), make().batch(1500)
    assert len(whole) == make().count(local=True) == count
    before, state = state_after(feed, 3)
    assert before + rest(feed, state) == whole
    with feed.loader(local=True) as loader:
        loader.skip(3)
        assert loader.state_dict() == state


def test_steps_run_across_the_end_of_an_epoch_and_resume():
    parts = {"a": ids(0, 30).shuffle(), "b": ids(100, 120).filter(lambda c: c["id"] % 2 == 0)}
    feed = feeds.mix(parts, weights={"a": 1, "b": 1}).batch(8).repeat(steps=20)
    whole, _ = state_after(feed, 20)
    assert Counter(whole[:120]) == dict.fromkeys(range(30), 2) | dict.fromkeys(
        range(100, 120, 2), 6
    )
    for steps in (7, 8, 15):
        before, state = state_after(feed, steps)
        assert before + rest(feed, state) == whole


def test_bucketed_batches_of_a_mix_resume():
    parts = {name: corpus(name, 300).shuffle() for name in ("web", "code")}
    mixed = feeds.mix(parts, weights={"web": 1, "code": 9}, by="tokens")
    feed = mixed.batch(max_tokens=900, bucket="tokens")
    before, state = state_after(feed, 5)
    assert before + rest(feed, state) == state_after(feed, None)[0]


def test_an_error_in_a_feed_comes_at_one_step_on_every_rank():
    def fails_late(columns):
        if columns["id"].max() > 7000:
            raise ValueError("too large")
        return columns

    feed = feeds.mix({"a": ids(0, 9000).map(fails_late), "b": ids(0, 9000)}).batch(500)
    states = []
    for loader in local_ranks(feed, 2):
        with pytest.raises(feeds.FeedError, match="too large"):
            batches(loader)
        states.append(loader.state_dict())
    assert states[0] == states[1]
    assert states[0]["row"] > 0


def test_a_mix_is_fitted_and_written(tmp_path):
    parts = {"a": ids(0, 9000).filter(lambda c: c["id"] % 3 > 0), "b": ids(0, 70).shuffle()}
    feed = feeds.mix(parts, weights={"a": 2, "b": 1}).select("id")
    feed.write_tiledb(tmp_path / "out", local=True)
    assert rows(feeds.read_tiledb(tmp_path / "out"), "id") == rows(feed, "id")
    scaled = rows(feed.map(feed.fit_scaler("id", local=True)), "id")
    assert (np.mean(scaled), np.std(scaled)) == pytest.approx((0, 1), abs=1e-3)


def test_on_ray_a_mix_gives_the_same_steps_and_takes_new_weights(ray_cluster):
    def steps(**options):
        found, state = [], None
        for ranks, weights in [
            (1, {"web": 1, "books": 5, "code": 1}),
            (2, {"books": 5, "math": 1}),
        ]:
            loaders = by_tokens(weights).batch(global_size=64).shards(ranks, **options)
            for loader in loaders if state else ():
                loader.load_state_dict(state)
            found += [sorted(step.tolist()) for step in tokens_in(loaders, 60)]
            state = loaders[-1].state_dict()
            for loader in loaders:
                loader.close()
        return found, state

    assert steps() == steps(local=True)


def test_on_ray_passes_over_a_mix_give_its_rows(ray_cluster, tmp_path):
    parts = {"a": ids(0, 12_000).shuffle().filter(lambda c: c["id"] % 3 > 0), "b": ids(0, 700)}
    feed = feeds.mix(parts, weights={"a": 1, "b": 1})
    feed.write_parquet(tmp_path / "out")
    whole = rows(feed, "id")
    assert rows(feeds.read_parquet(tmp_path / "out"), "id") == whole
    assert [row["id"] for row in feed.to_ray().take_all()] == whole
