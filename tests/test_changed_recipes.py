"""A state that meets a changed feed is refused, or goes on with exactly the rows not yet seen."""

import random
from collections import Counter
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feeds
from tests.reading import batches
from tests.test_state import resumed, state_of

COUNT = 1200


def table(count=COUNT):
    ids = np.arange(count)
    a, b = np.random.default_rng(0).integers(0, 210, (2, count))
    tokens = [np.arange(32 * i, 32 * i + 1 + i * i % 7) for i in ids]
    return feeds.from_columns({"id": ids, "a": a, "b": b, "tokens": tokens})


# A function's code changes with `n`, and its name stays.
def keeping(n):
    def keep(columns):
        return columns["a"] % (3 + n) > 0

    return keep


def scrambling(n):
    def scramble(columns):
        return columns | {"a": (columns["a"] * (11 + 2 * n) + n + columns["b"] * n) % 210}

    return scramble


def thinning(n):
    def thin(columns):
        return {name: values[columns["b"] % 4 != n] for name, values in columns.items()}

    return thin


def drawing(n):
    def draw(columns, rng):
        return columns | {"a": rng.integers(0, 210 + 7 * n, len(columns["a"]))}

    return draw


def lengthening(n):
    def lengthen(columns):
        rows = [np.append(row, row[-1] + 1 + np.arange(n + 1)) for row in columns["tokens"]]
        return columns | {"tokens": rows}

    return lengthen


def adding(n):
    return lambda columns: {f"added {n}": columns["id"]}


STAGES = {
    "filter": lambda f, n: f.filter(keeping(n)),
    "filter of a column": lambda f, n: f.filter(keeping(n), columns="a"),
    "map": lambda f, n: f.map(scrambling(n)),
    "map of columns": lambda f, n: f.map(
        scrambling(n), columns=["a", "b"], schema={"a": "int64", "b": "int64"}
    ),
    "calls": lambda f, n: f.map(scrambling(0), batch_size=[None, 50][n]),
    "flat_map": lambda f, n: f.flat_map(thinning(n)),
    "random_map": lambda f, n: f.random_map(drawing(n)),
    "random_map's seed": lambda f, n: f.random_map(drawing(0), seed=n),
    "random_map's calls": lambda f, n: f.random_map(drawing(0), batch_size=[30, 50][n]),
    "lengthen": lambda f, n: f.map(lengthening(n)),
    "add": lambda f, n: f.map(adding(n), columns="id", schema={f"added {n}": "int64"}),
    "rename": lambda f, n: f.rename([{"a": "a"}, {"a": "b", "b": "a"}][n]),
    "cast": lambda f, n: f.cast({"a": ["int32", "bfloat16"][n]}).cast({"a": "int64"}),
    "shuffle's seed": lambda f, n: f.shuffle(seed=n),
    "shuffle's window": lambda f, n: f.shuffle(window=[300, 600][n]),
    "take": lambda f, n: f.take([500, 700][n]),
    "split": lambda f, n: f.train_test_split(0.3, seed=n)[0],
    "split's key": lambda f, n: f.train_test_split(0.3, by="ab"[n])[0],
    "split by a": lambda f, n: f.train_test_split([0.3, 0.4][n], by="a")[0],
    "split last": lambda f, n: f.train_test_split(0.5, shuffle=False)[n],
}
ENDS = {
    "batch": lambda f, n: f.batch([16, 25][n]),
    "bucket": lambda f, n: f.batch([16, 25][n], bucket="tokens"),
    "pack": lambda f, n: f.pack("tokens", [16, 20][n]).batch(4),
    "pack whole": lambda f, n: f.pack("tokens", [24, 30][n], split=False).batch(4),
}


def built(source, calls):
    for name, n in calls:
        source = (STAGES | ENDS)[name](source, n)
    return source


def rows_in(found):
    """A row's first token tells which it is, in a packed row too."""
    return Counter(
        token // 32
        for batch in found
        for row, mask in zip(
            batch["tokens"], batch.get("tokens_mask") or batch["tokens"], strict=True
        )
        for token, is_real in zip(row, mask, strict=True)
        if not token % 32 and (is_real or "tokens_mask" not in batch)
    )


def changed(calls, rng):
    index, other = rng.randrange(len(calls)), list(calls)
    kind = rng.choice(["argument"] * 3 + ["insert", "remove"])
    if kind == "insert":
        other.insert(index, (rng.choice(list(STAGES)), 0))
    elif kind == "remove" and index + 1 < len(calls):
        del other[index]
    else:
        other[index] = (calls[index][0], 1 - calls[index][1])
    return other


def outcome(source, seed):
    rng = random.Random(seed)
    while True:
        names = [*rng.sample(list(STAGES), rng.randint(1, 4)), rng.choice(["batch", *ENDS])]
        calls = [(name, rng.randrange(2)) for name in names]
        other = changed(calls, rng)
        try:
            before, after = built(source, calls), built(source, other)
            break
        except feeds.RecipeError:
            continue
    with before.loader(local=True) as loader:
        seen = batches(islice(loader, rng.randint(1, 20)))
        if loader.epoch:
            return "ended"
        state = loader.state_dict()
    try:
        with resumed(after, state) as loader:
            rest = batches(islice(loader, 1))
            rest += [] if loader.epoch else batches(loader)
    except feeds.StateError:
        assert "rest" not in locals(), "refused only after a batch"
        return "refused"
    with after.loader(local=True) as loader:
        whole = rows_in(batches(loader))
    assert rows_in(rest) == whole - rows_in(seen), (seed, calls, other)
    return "went on"


@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 600), marks=pytest.mark.slow)], ids=str
)
def test_one_change_to_a_random_recipe(seeds):
    source = table()
    outcomes = Counter(outcome(source, seed) for seed in seeds)
    assert min(outcomes["refused"], outcomes["went on"]) > len(seeds) / 6


def groups(columns):
    return {"id": columns["id"], "a": columns["id"] // 5, "b": columns["id"] // 8}


def is_large(columns):
    return columns["s"].reshape(len(columns["s"]), -1)[:, 0] > 100


@pytest.mark.parametrize(
    "variant",
    [
        lambda f, n: f.rename({"ab"[n]: "s"}).filter(is_large),
        lambda f, n: f.rename({"ab"[n]: "s"}).filter(is_large, columns="s"),
        lambda f, n: f.stack("s", [["a", "b"], ["b", "a"]][n]).filter(is_large),
        lambda f, n: f.rename({"a": "s"}).cast({"s": ["int64", "bfloat16"][n]}).filter(is_large),
        lambda f, n: f.rename({"ab"[n]: "s"}).train_test_split(0.5, by="s")[0],
        lambda f, n: f.map(groups).rename({"ab"[n]: "s"}).rolling("id", 1, by="s"),
        lambda f, n: f.rename({"ab"[n]: "s"}).map(lambda c: c).shuffle().filter(is_large),
        lambda f, n: f.filter(keeping(0), version=n),
        lambda f, n: f.filter(Keep, args={"n": n}),
    ],
)
def test_what_a_filter_or_a_split_goes_by_is_compared_on_loading(variant):
    before, after = (variant(table(200), n).batch(8) for n in (0, 1))
    with pytest.raises(feeds.StateError, match="another recipe"):
        resumed(after, state_of(before))


class Keep:
    def __init__(self, n):
        self.keep = keeping(n)

    def __call__(self, columns):
        return self.keep(columns)


CHANGES_OF_CODE = {
    "filter": lambda f, n: f.filter(keeping(n)).batch(8),
    "filter, shuffle": lambda f, n: f.filter(keeping(n)).shuffle().batch(8),
    "shuffle, filter": lambda f, n: f.shuffle().filter(keeping(n)).batch(8),
    "flat_map": lambda f, n: f.shuffle().flat_map(thinning(n)).batch(8),
    "pack": lambda f, n: f.shuffle().map(lengthening(10 * n)).pack("tokens", 32).batch(2),
    "pack, shuffle": lambda f, n: f.map(lengthening(10 * n)).pack("tokens", 32).shuffle().batch(2),
    "bucket": lambda f, n: f.map(lengthening(10 * n)).batch(max_tokens=60, bucket="tokens"),
    "split by": lambda f, n: f.map(scrambling(n)).train_test_split(0.5, by="a")[0].batch(8),
    "split": lambda f, n: f.filter(keeping(n)).train_test_split(0.5)[0].shuffle().batch(8),
    "rolling": lambda f, n: f.filter(keeping(n)).rolling("id", 2).shuffle().batch(8),
    "rolling by": lambda f, n: (
        f.map(lambda c: {"id": c["id"], "g": c["id"] // (10 + 2 * n)})
        .rolling("id", 3, by="g")
        .batch(8)
    ),
    "slide": lambda f, n: (
        f.map(lengthening(n + 1)).slide("tokens", feeds.SlidingWindow((2,), (1,))).batch(8)
    ),
}


@pytest.mark.parametrize("name", CHANGES_OF_CODE)
def test_a_change_of_code_is_refused_at_the_first_batch(name):
    before, after = (CHANGES_OF_CODE[name](table(), n) for n in (0, 1))
    state = state_of(before, steps=5)
    with pytest.raises(feeds.StateError, match="code or the data has changed"):
        next(iter(resumed(after, state)))
    with resumed(after, state, strict=False) as lenient, after.loader(local=True) as fresh:
        assert batches(islice(lenient, 3)) == batches(islice(fresh, 3))


@pytest.mark.parametrize("place", [0, 1, 2, 3])
@pytest.mark.parametrize(
    "add",
    [
        lambda f: f.map(adding(0), columns="id", schema={"added 0": "int64"}),
        lambda f: f.random_map(
            lambda c, rng: {"noise": rng.random(len(c["id"]))},
            columns="id",
            schema={"noise": "float64"},
        ),
    ],
    ids=["map", "random_map"],
)
def test_adding_a_stage_that_only_adds_a_column_keeps_a_state_valid(add, place):
    def feed(*more):
        calls = [
            lambda f: f.filter(keeping(0)),
            lambda f: f.shuffle(window=600),
            lambda f: f.train_test_split(0.3, by="b")[0],
        ]
        made = table()
        for call in [*calls[:place], *more, *calls[place:]]:
            made = call(made)
        return made.batch(16)

    rest = batches(resumed(feed(add), state_of(feed(), steps=7)))
    assert [b["id"] for b in rest] == [b["id"] for b in batches(feed().loader(local=True))[7:]]


@pytest.mark.parametrize("compression", ["none", "zstd"])
@pytest.mark.parametrize("swapped", [slice(None), slice(500, 600)], ids=["all", "some"])
def test_a_file_written_again_in_another_order_is_refused(tmp_path, compression, swapped):
    def written(ids):
        pq.write_table(pa.table({"id": ids}), tmp_path / "a.parquet", 100, compression=compression)
        return feeds.read_parquet(tmp_path).batch(10)

    ids = np.arange(1000)
    state = state_of(written(ids), steps=55)
    assert batches(resumed(written(ids), state))[0] == {"id": list(range(550, 560))}
    ids[swapped] = ids[swapped][::-1].copy()
    with pytest.raises(feeds.StateError, match=r"other data|data has changed"):
        next(iter(resumed(written(ids), state)))
