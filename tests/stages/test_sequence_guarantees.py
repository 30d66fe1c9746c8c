"""Exactly once, equal steps and resume, through each stage for sequences."""

import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feeds
from tests.reading import batches, plain

ROWS = 70
LENGTHS = np.random.default_rng(0).integers(1, 10, ROWS).tolist()
TOKENS = [[100 * row + i + 1 for i in range(length)] for row, length in enumerate(LENGTHS)]
VOCAB = feeds.Vocab(str(number) for number in range(4, 100 * ROWS))  # a number's id is itself

EVERY_TOKEN = [token for row in TOKENS for token in row]
EVERY_WINDOW = [
    start + i + 1 for start in range(ROWS) if start % 35 + 4 <= 35 for i in range(3)
]  # fmt: skip

# Each recipe, and the values of "x" that an epoch holds besides padding.
RECIPES = {
    "pad": (lambda f: f.shuffle(window=20).pad("x", 9).batch(global_size=7), EVERY_TOKEN),
    "bucket": (lambda f: f.shuffle(window=20).pad("x").batch(4, bucket="x"), EVERY_TOKEN),
    "budget": (
        lambda f: f.shuffle(window=20).pad("x").batch(max_tokens=30, bucket="x"),
        EVERY_TOKEN,
    ),
    "pack": (lambda f: f.shuffle(window=20).pack("x", 8).batch(global_size=6), EVERY_TOKEN),
    "whole": (lambda f: f.pack("x", 9, split=False).shuffle(window=20).batch(3), EVERY_TOKEN),
    "text": (
        lambda f: (
            f.select("text")
            .tokenize("text", VOCAB, bos=True)
            .shuffle(window=20)
            .pad("text")
            .shift("text", into=("before", "x"))
            .batch(max_tokens=30, bucket="x")
        ),
        [token if token > 3 else 1 for token in EVERY_TOKEN],
    ),
    "rolling": (
        lambda f: (
            f.select(["step", "sensor"])
            .rename({"step": "x"})
            .rolling("x", 3, horizon=1, by="sensor")
            .shuffle(window=20)
            .batch(global_size=7)
        ),
        EVERY_WINDOW,
    ),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sequences")
    table = pa.table(
        {
            "x": TOKENS,
            "text": [" ".join(map(str, row)) for row in TOKENS],
            "step": np.arange(ROWS) + 1,
            "sensor": np.arange(ROWS) // 35,
        }
    )
    for start in range(0, ROWS, 16):
        pq.write_table(table[start : start + 16], folder / f"{start}.parquet", row_group_size=5)
    return feeds.read_parquet(folder)


def epoch(loaders):
    """Each step's rows over all ranks, without their padding; and the state after it."""
    steps, states = [], []
    for step in zip(*loaders, strict=True):
        assert all(len(batch["x"]) for batch in step)
        steps.append([tuple(filter(None, row)) for batch in step for row in plain(batch["x"])])
        (state,) = {json.dumps(loader.state_dict()) for loader in loaders}
        states.append(json.loads(state))
    return steps, states


def rows_of(steps):
    return Counter(row for step in steps for row in step)


@pytest.mark.parametrize("name", RECIPES)
def test_every_value_comes_once_at_any_world_size(source, name):
    recipe, expected = RECIPES[name]
    for ranks in (1, 2, 3):
        loaders = recipe(source).shards(ranks, local=True)
        for _ in range(2):
            announced = len(loaders[0]) if name in ("pad", "rolling") else None
            steps, _ = epoch(loaders)
            assert Counter(v for step in steps for row in step for v in row) == Counter(expected)
            assert announced in (None, len(steps))


@pytest.mark.parametrize(
    ("name", "hider"), [("bucket", "bucket"), ("budget", "bucket"), ("pack", "pack")]
)
def test_len_names_the_stage_that_hides_it(source, name, hider):
    with pytest.raises(TypeError, match=hider):
        len(RECIPES[name][0](source).loader(local=True))


@pytest.mark.parametrize("name", RECIPES)
def test_resume_after_any_step_at_another_world_size(source, name):
    feed = RECIPES[name][0](source)
    steps, states = epoch(feed.shards(3, local=True))
    for done, state in enumerate(states[:-1], 1):
        for ranks in (3, 1 + done % 2):
            loaders = feed.shards(ranks, local=True)
            for loader in loaders:
                loader.load_state_dict(state)
            rest, _ = epoch(loaders)
            assert rows_of(rest) == rows_of(steps[done:])
            assert ranks != 3 or rest == steps[done:]


def test_no_rank_passes_its_token_budget(source):
    for ranks in (1, 2, 3, 4, 5):
        loaders = RECIPES["budget"][0](source).shards(ranks, local=True)
        assert max(batch["x"].numel() for loader in loaders for batch in loader) <= 30


def test_a_state_is_refused_after_the_vocabulary_changed(source):
    def loader(vocab):
        return source.tokenize("text", vocab).pack("text", 8).batch(2).loader(local=True)

    with pytest.raises(feeds.StateError, match=r"another recipe.*tokenize"):
        loader(feeds.Vocab(["other"])).load_state_dict(loader(VOCAB).state_dict())


def test_ray_gives_the_same_fits_and_batches(source, ray_cluster):
    vocab = source.fit_vocab("text", tokens="characters")
    scaler, categories = source.fit_scaler("step"), source.fit_categories("sensor")
    assert vocab == source.fit_vocab("text", tokens="characters", local=True)
    assert scaler == source.fit_scaler("step", local=True)
    assert categories == source.fit_categories("sensor", local=True)
    windows = source.map(scaler).map(categories).rolling("step", 3, by="sensor", horizon=1)
    tokens = windows.tokenize("text", vocab, eos=True).shuffle(window=20)
    for feed in (
        tokens.pad(["text", "x"]).shift("text").batch(max_tokens=120, bucket="input"),
        tokens.pack("text", 48, split=False).shift("text").batch(4),
    ):
        on_ray = feed.shards(2)
        assert list(map(batches, on_ray)) == list(map(batches, feed.shards(2, local=True)))
        for loader in on_ray:
            loader.close()
