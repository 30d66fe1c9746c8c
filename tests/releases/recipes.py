"""Feeds over the stored samples, written with the first release's public interface alone."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

import feeds

SAMPLES = Path(__file__).parent.parent / "samples" / "epochs-v1"
RECORD = SAMPLES / "digests.json"
RANKS = (1, 3)


def is_odd(columns):
    return columns["id"] % 2 == 1


def is_long(columns):
    return np.array([len(row) > 2 for row in columns["tokens"]])


def is_heads(columns):
    return columns["noise"] % 2 == 0


def jitter(columns, rng):
    return columns | {"noise": rng.integers(0, 1000, len(columns["id"]))}


def with_call(columns):
    """Shows how rows were cut into calls."""
    return columns | {"call": np.full(len(columns["id"]), columns["id"].sum())}


def bulky_call(columns, rng):
    """Large enough that the calls' size follows the result's."""
    return jitter(columns, rng) | {"bulk": np.zeros((len(columns["id"]), 70_000), np.uint8)}


def copies(columns):
    return {"id": np.repeat(columns["id"], columns["id"] % 3)}


def recipes():
    """{name: feed}. The table has 1,500 rows in 5 files of 6 row groups, by `user` and time."""

    def parquet(**options):
        return feeds.read_parquet(SAMPLES / "table", **options)

    table, dense = parquet(), feeds.read_tiledb(SAMPLES / "dense")
    ids, lists = table.select("id"), table.select(["id", "tokens"])
    series = table.select(["user", "x"])
    memory = feeds.from_columns({"id": np.arange(5000, 5400)})
    vocab = feeds.Vocab([f"w{n}" for n in range(9)])
    window = feeds.SlidingWindow((3, 2), (2, 2), edge="constant")
    tiles = feeds.SlidingWindow((8, 8), (4, 4))
    pushed = (pc.field("x") > -0.5) & pc.field("user").isin([1, 2, 5, 8]) | (pc.field("id") < 40)
    parts = {"a": ids.filter(is_odd), "b": memory}
    packed = {
        "a": lists.shuffle(seed=1, window=300).pack("tokens", 16),
        "b": lists.take(300).shuffle(seed=2).pack("tokens", 16),
    }
    made = {
        "parquet": table,
        "parquet shuffled": table.shuffle(seed=1, window=200),
        "parquet default window": ids.shuffle(),
        "parquet shuffled twice": ids.shuffle(seed=1, window=200).shuffle(seed=2),
        "parquet pushed filter": parquet(columns="id", filter=pushed).shuffle(window=200),
        "parquet listed filter": parquet(filter=[("text", "!=", "w1"), ("user", ">=", 3)]),
        "filter": ids.filter(is_odd).shuffle(seed=3, window=400),
        "filter after shuffle": lists.shuffle(seed=3, window=400).filter(is_long),
        "renamed, stacked, cast, filtered": table.rename({"id": "n", "user": "id"})
        .stack("both", ["n", "x"], dtype="float32")
        .cast({"id": "int32"})
        .filter(is_odd)
        .shuffle(window=400),
        "flat_map": ids.shuffle(window=300).flat_map(copies),
        "calls": ids.map(with_call).shuffle(window=600).map(with_call),
        "random_map": ids.random_map(jitter, seed=4).shuffle(window=600),
        "random_map after shuffle": ids.shuffle(window=600).random_map(jitter, seed=4),
        "random_map unshuffled": ids.random_map(jitter).random_map(jitter),
        "random_map bulky": ids.take(500).shuffle().random_map(bulky_call).select(["id", "noise"]),
        "random filter": ids.shuffle(window=300).random_map(jitter).filter(is_heads),
        "take": ids.take(700).shuffle(window=200),
        "take after shuffle": ids.shuffle(window=200).take(700),
        "take after both": ids.shuffle(window=200).filter(is_odd).take(500),
        "split": ids.filter(is_odd).train_test_split(0.3, seed=5)[0].shuffle(window=200),
        "split by": table.shuffle(window=200).train_test_split(0.4, by="user")[0],
        "split last": series.train_test_split(0.2, shuffle=False, within="user")[1],
        "tokenize": table.select(["id", "text"]).shuffle(window=300).tokenize("text", vocab),
        "pad": lists.shuffle(window=300).pad("tokens", 8),
        "pack": lists.shuffle(window=300).pack("tokens", 16),
        "pack whole": lists.shuffle(window=300).pack("tokens", 16, split=False).shift("tokens"),
        "pack, then shuffle": lists.pack("tokens", 8).shuffle(window=300),
        "rolling": series.rolling("x", 7, stride=2, by="user", horizon=2).shuffle(window=200),
        "rolling split": ids.rolling("id", 5).train_test_split(0.2, shuffle=False)[0],
        "slide": dense.slide("image", window).shuffle(window=60),
        "slide after shuffle": dense.shuffle(window=60).slide("image", window),
        "slide ragged": lists.slide("tokens", feeds.SlidingWindow((2,), (1,))).shuffle(window=300),
        "tiledb dense": dense,
        "tiledb dense shuffled": dense.filter(is_odd).shuffle(seed=6, window=60),
        "tiledb sparse": feeds.read_tiledb(SAMPLES / "sparse").shuffle(window=60),
        "tiledb joined": feeds.read_tiledb({"d": SAMPLES / "dense", "s": SAMPLES / "sparse"}),
        "tiledb windows": feeds.read_tiledb_windows(SAMPLES / "raster", tiles).shuffle(window=40),
        "mix": feeds.mix(parts, seed=7),
        "mix shuffled": feeds.mix(parts, weights={"a": 1, "b": 2}).shuffle(window=200),
        "mix, then stages": feeds.mix(parts).shuffle(window=200).random_map(jitter).take(600),
        "mix of packed": feeds.mix(packed, weights={"a": 3, "b": 2}),
        "mix, then pack": feeds.mix({"a": lists, "b": lists.take(200)}).pack("tokens", 16),
    }
    padded = lists.shuffle(window=500).pad("tokens")
    return {name: feed.batch(global_size=30) for name, feed in made.items()} | {
        "tail drop": ids.shuffle(window=200).batch(22, tail="drop"),
        "tail pad": ids.shuffle(window=200).batch(global_size=64, tail="pad"),
        "bucket": padded.batch(10, bucket="tokens"),
        "max_tokens": padded.batch(max_tokens=60, bucket="tokens"),
    }


def plain(value):
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def digest_of_loop(loaders):
    """Of each rank's batches, step by step, from the cursor to the end of the epoch."""
    digest = hashlib.sha256()
    for step in zip(*loaders, strict=True):
        values = [{name: plain(batch[name]) for name in sorted(batch)} for batch in step]
        digest.update(json.dumps(values).encode())
    return digest.hexdigest()[:16]


def digests_after(feed, state, ranks, **options):
    """Of the rest of the state's epoch, and of the whole epoch after it."""
    loaders = feed.shards(ranks, **options)
    try:
        for loader in loaders:
            loader.load_state_dict(state)
        return [digest_of_loop(loaders), digest_of_loop(loaders)]
    finally:
        for loader in loaders:
            loader.close()
