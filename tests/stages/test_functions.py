import gc
import pickle
import tracemalloc
import weakref

import numpy as np
import pyarrow.compute as pc
import pytest
import scipy.sparse
import torch
from ray import cloudpickle

import feeds
from feeds.stages import functions
from tests.reading import batches, local_ranks, rows, write_parts


def ids(count=1000):
    return feeds.from_columns({"id": np.arange(count)})


def noise(columns, rng):
    return columns | {"noise": rng.random(len(columns["id"]))}


def test_map_returns_all_the_new_columns_and_may_write_to_its_input():
    def halves(columns):
        columns["id"] *= 2
        return {"x": columns["id"], "name": [f"n{i}" for i in columns["id"]]}

    loader = ids(2).map(halves).batch(2).loader(local=True)
    assert batches(loader) == batches(loader) == [{"x": [0, 2], "name": ["n0", "n2"]}]


def test_text_and_ragged_rows_are_object_arrays():
    def check(columns):
        assert columns["s"].dtype == columns["boxes"].dtype == object
        return columns

    boxes = [np.ones((2, 4), np.float32), np.ones((0, 4), np.float32)]
    feed = feeds.from_columns({"s": ["a", "b"], "boxes": boxes}).map(check)
    assert feed.schema == {"s": feeds.Field("string"), "boxes": feeds.Field("float32", (None, 4))}
    assert rows(feed, "boxes") == [box.tolist() for box in boxes]


def test_functions_can_take_arrow_tables():
    feed = feeds.from_columns({"id": [1, None, 3]})
    kept = feed.filter(lambda table: pc.greater(table["id"], 1), format="pyarrow")
    assert rows(kept.map(lambda table: table.rename_columns(["x"]), format="pyarrow"), "x") == [3]


def test_flat_map_returns_any_number_of_rows():
    feed = ids(4).flat_map(lambda columns: {"id": np.repeat(columns["id"], columns["id"])})
    assert rows(feed, "id") == [1, 2, 2, 3, 3, 3]
    assert feed.count(local=True) == 6


def test_a_class_is_built_once():
    built = []

    class Offset:
        def __init__(self):
            built.append(self)

        def __call__(self, columns):
            return {"id": columns["id"] + 1}

    assert rows(ids().map(Offset), "id") == list(range(1, 1001))
    assert len(built) == 1


def test_random_map_is_new_for_each_row_epoch_and_stage_but_the_same_on_every_rerun():
    feed = ids().random_map(noise).rename({"noise": "first"}).random_map(noise).batch(1000)
    loader = feed.loader(local=True)
    epochs = [batches(loader)[0] for _ in range(2)]
    assert len({x for batch in epochs for x in batch["first"] + batch["noise"]}) == 4000
    ranks = [batches(rank)[0] for rank in local_ranks(feed, 2)]
    assert [rank["noise"] for rank in ranks] == [epochs[0]["noise"][r::2] for r in (0, 1)]


def test_calls_shrink_when_a_function_grows_its_rows():
    sizes = []

    def decode(columns):
        sizes.append(len(columns["id"]))
        return {"id": columns["id"], "image": np.zeros((sizes[-1], 100_000), np.uint8)}

    assert ids(500).shuffle().map(decode).filter(lambda c: c["id"] >= 0).count(local=True) == 500
    assert sizes == [2, *[32] * 15, 20]  # the first is a trial


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (lambda f: f.map(lambda c: c["ID"]), r"raised KeyError: 'ID'\n.*\['id'\] in .*part-0"),
        (lambda f: f.map(lambda c: None), "not NoneType"),
        (lambda f: f.map(lambda c: {"id": c["id"][:1]}), "returned 1 rows for 3.*flat_map"),
        (lambda f: f.map(lambda c: {"a": c["id"], "b": [1]}), "equally many rows"),
        (lambda f: f.map(lambda c: {"a": 1}), "single value 1"),
        (lambda f: f.map(lambda c: {"a": [object()] * 3}), "column 'a' must hold"),
        (lambda f: f.filter(lambda c: c["id"]), "one boolean for each of its 3 rows"),
        (lambda f: f.map(lambda c: c).select("di"), "no column 'di'"),
    ],
)
def test_a_bad_function_gives_one_clear_error(tmp_path, stage, message):
    feed = stage(feeds.read_parquet(write_parts(tmp_path, id=[[1, 2, 3]])))
    with pytest.raises(feeds.FeedError, match=message):
        feed.peek()


@pytest.mark.parametrize("border", [128, 256], ids=["within a pool", "between pools"])
def test_a_function_must_keep_to_one_schema(border):
    def fickle(columns):
        return {"x": columns["id"].astype("int32" if columns["id"][0] < border else "float32")}

    with pytest.raises(feeds.DataError, match="int32 in some rows and float32 in others"):
        batches(ids(1024).map(fickle).batch(128).loader(local=True))


def bytes_read(feed):
    with feed.batch(4000).loader(local=True) as loader:
        batches(loader)
        return loader.stats()["bytes_read"]


@pytest.mark.parametrize(
    "stage",
    [
        lambda f: f.filter(lambda c: c["c1"] > 0.5, columns="c1"),
        lambda f: f.shuffle().filter(lambda c: c["c1"] > 0.5, columns="c1"),
        lambda f: f.map(lambda c: {"c0": c["c1"]}, columns="c1", schema={"c0": "float64"}),
        lambda f: f.map(lambda c: {"c0": c["c1"]}, columns="c1"),
        lambda f: f.flat_map(lambda c: {"c0": c["c1"]}, columns="c1"),
    ],
)
def test_a_function_with_columns_leaves_the_others_unread(wide, stage):
    assert bytes_read(stage(wide).select("c0")) <= 2.1 * bytes_read(wide.select("c0"))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    values = np.random.default_rng(0).random((50, 1, 4000))
    columns = {f"c{n}": parts for n, parts in enumerate(values)}
    return feeds.read_parquet(write_parts(tmp_path_factory.mktemp("wide"), **columns))


def test_what_a_function_with_columns_returns_is_set_beside_the_others():
    def doubled(columns):
        assert list(columns) == ["a"]
        return {"a": 2 * columns["a"], "c": columns["a"]}

    feed = feeds.from_columns({"a": [1, 2], "b": [None, "x"]}).map(doubled, columns="a")
    assert batches(feed.batch(2).loader(local=True)) == [
        {"a": [2, 4], "b": [None, "x"], "c": [1, 2]}
    ]


def cells(count=300, width=1_000_000):
    places = (np.arange(count), np.arange(count) * 7)
    matrix = scipy.sparse.csr_array((np.ones(count, np.float32), places), (count, width))
    return feeds.from_columns({"x": matrix, "label": np.arange(count)})


def peak_bytes(call):
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("options", "factor"), [({"columns": "label"}, 1), ({"format": "scipy"}, 2)]
)
def test_sparse_cells_stay_sparse(options, factor):
    def doubled(columns):
        return {name: 2 * values for name, values in columns.items()}

    feed = cells().shuffle().map(doubled, **options).batch(300)
    cells(2).batch(2).loader(local=True, sparse=True).close()  # imports are not counted
    (batch,), peak = peak_bytes(lambda: list(feed.loader(local=True, sparse=True)))
    assert peak < 100 << 20  # the dense cells take 1,200 MB
    assert feed.schema["x"].sparse
    x = batch["x"].to_sparse_coo().coalesce()
    assert x.indices()[1].tolist() == (batch["label"] // 2 * 7).tolist()
    assert x.values().tolist() == [factor] * 300


def test_with_a_schema_nothing_runs_early_and_results_are_held_to_it():
    built = []

    class Model:
        def __init__(self, scale):
            built.append(scale)

        def __call__(self, columns):
            return {"y": [[built[0] * i] * 2 for i in columns["id"].tolist()]}

    schema = {"y": feeds.Field("float32", (2,))}
    feed = ids(3).map(Model, args={"scale": 3}, schema=schema)
    assert (feed.schema, feed.count(), built) == (schema, 3, [])
    with pytest.raises(feeds.RecipeError, match="no column 'id'"):
        feed.select("id")
    assert feed.peek()["y"].dtype == torch.float32
    assert (rows(feed, "y"), built) == ([[0, 0], [3, 3], [6, 6]], [3])
    for wrong in ({"y": "float32"}, {"z": schema["y"]}, schema | {"z": "bool"}):
        with pytest.raises(feeds.DataError, match="bad result"):
            ids(3).map(Model, args={"scale": 3}, schema=wrong).peek()


@pytest.mark.parametrize("place", ["no shuffle", "before shuffle", "after shuffle"])
def test_batch_size_is_the_most_rows_in_a_call(place):
    sizes = []

    def note(columns):
        sizes.append(len(columns["id"]))
        return columns

    feed = ids(4000).shuffle() if place == "after shuffle" else ids(4000)
    feed = feed.map(note, batch_size=48)
    feed = feed.shuffle() if place == "before shuffle" else feed
    with feed.batch(4000).loader(local=True) as loader:
        assert sorted(batches(loader)[0]["id"]) == list(range(4000))
    assert max(sizes) == 48
    assert sizes.count(48) > 0.8 * len(sizes)


def test_flat_map_with_a_seed_draws_anew_each_epoch_and_alike_on_every_rerun():
    def some_copies(columns, rng):
        return {"id": np.repeat(columns["id"], rng.integers(0, 3, len(columns["id"])))}

    def two_epochs(seed):
        loader = ids().flat_map(some_copies, seed=seed).batch(5000).loader(local=True)
        return [batches(loader)[0]["id"] for _ in range(2)]

    first, second = two_epochs(1)
    assert [first, second] == two_epochs(1)
    assert first not in (second, two_epochs(2)[0])
    assert set(np.bincount(first).tolist()) == {0, 1, 2}


class Scaled:
    def __init__(self, by):
        self.by = by

    def __call__(self, columns):
        return {"id": self.by * columns["id"]}


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (dict, {"columns": "di"}, "no column 'di'"),
        (dict, {"schema": ["id"]}, "schema must be"),
        (dict, {"schema": {"id": feeds.Field("int64", 3)}}, "a shape is a tuple"),
        (dict, {"batch_size": 0}, "batch_size"),
        (dict, {"version": 1.5}, "version must be"),
        (dict, {"format": "torch"}, "format"),
        (dict, {"num_gpus": -1}, "num_gpus must be above 0"),
        (dict, {"num_gpus": 1.5}, "whole number or below 1"),
        (dict, {"concurrency": 0}, "concurrency"),
        (Scaled, {"args": [2]}, r"args must be \{name"),
        (Scaled, {"args": {"times": 2}}, "args do not fit Scaled"),
        (noise, {"args": {"by": 2}}, "functools.partial"),
    ],
)
def test_bad_options_are_refused_at_the_call(fn, options, message):
    with pytest.raises(feeds.RecipeError, match=message):
        ids().map(fn, **options)


def test_resources_are_asked_for_as_given():
    (stage,) = ids().map(dict, num_gpus=0.5, num_cpus=2, concurrency=3)._recipe.stages
    assert (stage.resources, stage.concurrency) == ({"num_cpus": 2, "num_gpus": 0.5}, 3)
    assert ids().map(dict, num_gpus=0)._recipe.resources == {}


def test_a_class_keeps_its_arguments_through_a_pickle():
    feed = ids(3).map(Scaled, args={"by": 5})
    packed = cloudpickle.dumps(feed)
    del feed
    assert rows(pickle.loads(packed), "id") == [0, 5, 10]


@pytest.mark.parametrize("place", ["no shuffle", "before shuffle", "after shuffle"])
def test_calls_are_small_from_the_first_when_each_row_becomes_6_mib(place):
    sizes = []

    def decode(columns):
        sizes.append(len(columns["id"]))
        return columns | {"image": np.zeros((sizes[-1], 6 << 20), np.uint8)}

    feed = ids(40).shuffle() if place == "after shuffle" else ids(40)
    feed = feed.map(decode).select("id")
    feed = feed.shuffle() if place == "before shuffle" else feed
    assert sorted(rows(feed, "id")) == list(range(40))
    assert max(sizes) <= 2


def test_rows_that_grow_late_get_a_warning_that_names_batch_size(monkeypatch):
    monkeypatch.setattr(functions, "LARGE_CALL_BYTES", 8 << 20)

    def grows(columns):
        return {"x": [np.zeros(100 if i % 256 < 128 else 100_000, np.uint8) for i in columns["id"]]}

    with pytest.warns(feeds.FeedWarning, match="map.grows. made 12 MiB.*batch_size=") as caught:
        assert sum(len(b["x"]) for b in ids(512).map(grows).batch(64).loader(local=True)) == 512
    assert len([one for one in caught if "batch_size=" in str(one.message)]) == 1


def test_rows_that_grow_before_bucket_are_held_a_few_at_a_time():
    def grows(columns):
        return {"x": [np.zeros(50_000 + i % 50, np.uint8) for i in columns["id"]]}

    feed = ids(20_000).shuffle().map(grows).batch(8, bucket="x")
    batch, peak = peak_bytes(feed.peek)
    assert len(batch["x"]) == 8
    assert peak < 160 << 20  # all of them take 1,000 MB


def test_a_class_goes_with_its_feed():
    alive = weakref.WeakSet()

    class Model:
        def __init__(self):
            alive.add(self)

        def __call__(self, columns):
            return columns

    for _ in range(20):
        assert rows(ids(5).map(Model), "id") == list(range(5))
    gc.collect()
    assert len(alive) == 0
