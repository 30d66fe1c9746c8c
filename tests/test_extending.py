"""The contracts of a source and a stage: for users' own, and for the built-in ones."""

import re
import types
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import feeds
from tests.reading import batches, rows, steps
from tests.releases.recipes import SAMPLES, recipes

PAGE = Path(__file__).parent.parent / "docs" / "extending.md"
BLOCKS = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)


class Given(feeds.Source):
    """Two chunks that declare `count` rows each. The second gives what it is told to."""

    fingerprint = "given"

    def __init__(self, second, count=3, schema=None):
        self.second, self.count, self.schema = second, count, schema or {"id": "int64"}

    def chunks(self):
        return [feeds.Chunk(key, self.count, 24) for key in ("first", "second")]

    def read(self, key, columns):
        if key == "first":
            return {"id": np.arange(3)}
        if isinstance(self.second, Exception):
            raise self.second
        return self.second


def ids(count=10):
    return feeds.from_columns({"id": np.arange(count), "x": np.arange(count) / 2})


def test_the_manuals_source_and_stage_are_short_and_use_public_names():
    classes = [block for block in BLOCKS if re.search("^class ", block, re.MULTILINE)]
    assert [len(block.splitlines()) < 25 for block in classes] == [True, True]
    assert set(re.findall(r"\bfeeds\.(\w+)", "".join(BLOCKS))) <= set(feeds.__all__)
    assert not re.search(r"from feeds|\._[a-z]", "".join(BLOCKS))


def test_they_run_on_ray_and_resume_from_one_rank_to_three(ray_cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = types.ModuleType("__main__")
    exec("\n".join(BLOCKS), vars(script))
    with script.feed.loader() as alone:
        seen = batches(islice(alone, 4))
        state, expected = alone.state_dict(), batches(alone)
    three = script.feed.shards(3)
    for loader in three:
        loader.load_state_dict(state)
    rest = [batches(loader) for loader in three]
    for loader in three:
        loader.close()
    for whole, *shares in zip(expected, *rest, strict=True):
        assert sorted(i for share in shares for i in share["id"]) == sorted(whole["id"])
    found = [
        row
        for batch in [*seen, *(batch for own in rest for batch in own)]
        for row in zip(batch["id"], batch["x"], batch["was_clipped"], strict=True)
    ]
    assert sorted(found) == [
        (i, [min(max(i - 300, -100), 100)] * 3, abs(i - 300) > 100) for i in range(600)
    ]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"id": np.arange(2)}, "has 2 rows, but chunks.. declares 3"),
        ({"id": np.arange(4)}, "has at least 4 rows, but chunks.. declares 3"),
        ([{"id": np.arange(2)}] * 2, "has at least 4 rows"),
        ([], "has 0 rows"),
        ({"id": np.arange(3) / 2}, "does not fit its schema"),
        ({"id": ["a", "b", "c"]}, "does not fit its schema"),
        ({"id": np.zeros((3, 2), np.int64)}, "does not fit its schema"),
        (pa.table({"id": ["a", "b", "c"]}), "does not fit its schema"),
        ({"ID": np.arange(3)}, "has no column 'id'"),
        (None, "does not fit its schema"),
        (KeyError("gone"), "raised KeyError"),
    ],
)
def test_a_chunk_that_is_not_as_declared_is_an_error(second, message, tmp_path):
    feed = feeds.from_source(Given(second))
    for use in (
        lambda: rows(feed, "id"),
        lambda: rows(feed.shuffle(), "id"),
        lambda: feed.filter(lambda c: c["id"] > 0).count(local=True),
        lambda: feed.write_parquet(tmp_path / "out", local=True),
    ):
        with pytest.raises(feeds.DataError, match=f"chunk 'second' of Given.*{message}"):
            use()


def test_an_outage_in_a_source_is_worth_another_try():
    with pytest.raises(feeds.StorageError, match="raised ConnectionResetError") as caught:
        rows(feeds.from_source(Given(ConnectionResetError())), "id")
    assert caught.value.retryable


@pytest.mark.parametrize(
    "second",
    [
        pa.table({"id": [3, 4, 5], "unasked": [{"a": {"b": None}}] * 3}),
        {"id": [3, 4, 5], "unasked": object()},
        [{"id": [3]}, pa.table({"id": [4, 5]})],
        ({"id": [3]}, {"id": []}, {"id": [4, 5]}),
        pa.table({"id": [3, 4, 5]}).to_batches(2),
    ],
    ids=["table", "dict", "list", "tuple", "record batches"],
)
def test_a_chunk_may_come_in_any_form_and_with_more_columns(second):
    assert rows(feeds.from_source(Given(second)), "id") == list(range(6))


def test_a_source_need_not_know_its_counts():
    feed = feeds.from_source(Given({"id": np.arange(3, 50)}, count=None))
    assert feed.count(local=True) == 50
    assert rows(feed.take(5), "id") == list(range(5))
    assert rows(feed.rolling("id", 2), "id") == [[i, i + 1] for i in range(49)]
    train, test = (rows(side, "id") for side in feed.train_test_split(0.2))
    assert (len(test), sorted(train + test)) == (10, list(range(50)))
    with pytest.raises(TypeError, match=r"from_source\(Given\) hides"):
        len(feed.batch(4).loader(local=True))
    shuffled = feed.shuffle().batch(global_size=6)
    with shuffled.loader(local=True) as loader:
        seen = [i for batch in batches(islice(loader, 3)) for i in batch["id"]]
        for rank in (ranks := shuffled.shards(2, local=True)):
            rank.load_state_dict(loader.state_dict())
    assert sorted(seen + [i for step in steps(ranks) for own in step for i in own]) == [*range(50)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"schema": ["id"]}, r"Given.schema must be \{name"),
        ({"schema": {"id": "int65"}}, "for 'id'"),
        ({"fingerprint": None}, "fingerprint must be text"),
        ({"count": -1}, "whole numbers"),
        ({"count": 2.5}, "whole numbers"),
        ({"chunks": lambda: None}, r"chunks\(\) must give"),
    ],
)
def test_a_source_that_breaks_the_contract_is_refused_at_the_call(change, message):
    vars(source := Given(None)).update(change)
    with pytest.raises(feeds.RecipeError, match=message):
        feeds.from_source(source)


def test_a_state_knows_a_source_by_its_fingerprint():
    source = Given({"id": np.arange(3, 6)})
    state = feeds.from_source(source).batch(2).loader(local=True).state_dict()
    source.fingerprint = "other"
    with pytest.raises(feeds.StateError, match="other data"):
        feeds.from_source(source).batch(2).loader(local=True).load_state_dict(state)


class Through(feeds.Source):
    """Another source, by its public members alone."""

    def __init__(self, inner):
        self.inner, self.schema, self.fingerprint = inner, inner.schema, inner.fingerprint

    def chunks(self):
        return self.inner.chunks()

    def read(self, key, columns):
        return self.inner.read(key, columns)


@pytest.mark.parametrize(
    "feed",
    [
        lambda: feeds.from_columns({"id": np.arange(50), "t": np.arange(50).astype("M8[ms]")}),
        lambda: feeds.read_parquet(SAMPLES / "table"),
        lambda: feeds.read_parquet(SAMPLES / "table", filter=[("user", "=", 3)]),
        lambda: feeds.read_tiledb(SAMPLES / "dense"),
        lambda: feeds.read_tiledb(SAMPLES / "sparse"),
        lambda: feeds.read_tiledb_windows(SAMPLES / "raster", feeds.SlidingWindow((8, 8), (4, 4))),
    ],
    ids=["memory", "parquet", "filtered", "dense", "sparse", "windows"],
)
def test_built_in_sources_honour_the_public_contract(feed):
    feed = feed()
    again = feeds.from_source(Through(feed._recipe.source))
    assert again.schema == feed.schema
    found, expected = (batches(one.batch(2000).loader(local=True)) for one in (again, feed))
    assert found == expected


def test_built_in_stages_make_what_their_specs_say():
    checked = Counter()
    for feed in recipes().values():
        recipe = feed._recipe
        for index, (stage, before) in enumerate(zip(recipe.stages, recipe.schemas, strict=False)):
            assert isinstance(stage, feeds.Stage)
            if before is None or (spec := stage.spec(before)).writes is None:
                continue
            assert set(spec.reads or ()) | set(spec.drops) <= before.keys()
            checked[kind := type(stage).__name__] += 1
            if checked[kind] > 2:
                continue
            said = {n: f for n, f in before.items() if n not in spec.drops} | dict(spec.writes)
            batch = feeds.Feed(recipe.before(index + 1)).peek()
            assert batch.keys() == said.keys(), stage
            for name, field in said.items():
                if field.dtype != "string" and None not in field.shape:
                    assert str(batch[name].dtype) == f"torch.{field.dtype}", stage
                    assert batch[name].shape[1:] == field.shape, stage
    assert len(checked) >= 14


def stage(call, rows="same", seed=None, **spec):
    said = {"spec": lambda self, schema: feeds.Spec(**spec), "__call__": staticmethod(call)}
    return type("Own", (feeds.Stage,), said | {"rows": rows, "seed": seed})()


def test_a_stage_that_says_nothing_may_do_anything():
    class Twice(feeds.Stage):
        def __call__(self, columns):
            assert list(columns) == ["id", "x"]
            return {"n": np.repeat(columns["id"], 2)}

    feed = ids(2).apply(Twice())
    assert (feed.schema, feed.count(local=True)) == ({"n": feeds.Field("int64")}, 4)
    assert rows(feed, "n") == [0, 0, 1, 1]


def test_a_stage_gets_what_it_reads_and_the_rest_passes():
    def negated(columns):
        assert list(columns) == ["id"]
        return {"n": -columns["id"]}

    feed = ids(3).apply(stage(negated, reads=["id"], writes={"n": "int64"}, drops=["id"]))
    assert list(feed.schema) == ["x", "n"]
    assert batches(feed.batch(3).loader(local=True)) == [{"x": [0, 0.5, 1], "n": [0, -1, -2]}]
    assert rows(feed.select("n"), "n") == [0, -1, -2]
    assert rows(feed.select("x"), "x") == [0, 0.5, 1]


def test_a_stage_may_keep_fewer_rows_and_draw_from_a_seed():
    coin = stage(lambda c, rng: rng.random(len(c["id"])) < 0.5, "fewer", 3, reads=["id"])
    loader = ids(400).apply(coin).batch(400).loader(local=True)
    first, second = (batches(loader)[0]["id"] for _ in range(2))
    assert first != second
    assert 160 < len(first) < 240
    assert first == rows(ids(400).apply(coin), "id")


def test_a_stages_arguments_reach_the_state():
    class Above(feeds.Stage):
        rows = "fewer"

        def __init__(self, limit):
            self.limit = limit

        def __call__(self, columns):
            return columns["id"] > self.limit

    state = ids().apply(Above(1)).batch(2).loader(local=True).state_dict()
    with pytest.raises(feeds.StateError, match=r"Above\(limit=1\).*Above\(limit=2\)"):
        ids().apply(Above(2)).batch(2).loader(local=True).load_state_dict(state)


@pytest.mark.parametrize(
    ("own", "error", "message"),
    [
        (dict, feeds.RecipeError, "instance of feeds.Stage"),
        (stage(dict, rows="more"), feeds.RecipeError, "rows of Own"),
        (stage(dict, reads=["di"]), feeds.RecipeError, "no column 'di'"),
        (stage(dict, drops=["di"]), feeds.RecipeError, "no column 'di'"),
        (stage(dict, "fewer", writes={"a": "bool"}), feeds.RecipeError, "writes and drops no"),
        (stage(dict, writes={"a": "bool"}), feeds.DataError, r"declares \['a'\]"),
        (stage(dict, reads="x", writes={"x": "int8"}), feeds.DataError, "bad result"),
        (stage(lambda c: {"id": c["id"][1:]}), feeds.DataError, "returned 9 rows for 10"),
    ],
)
def test_a_stage_that_breaks_the_contract_is_an_error(own, error, message):
    with pytest.raises(error, match=message):
        ids().apply(own).peek()
