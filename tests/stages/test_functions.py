import numpy as np
import pyarrow.compute as pc
import pytest

import feeds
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
