"""Types from a source, through functions and a mix, to a batch or a file."""

import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from scipy import sparse

import feeds
from feeds import FeedWarning, Field
from tests.reading import plain, rows

pytestmark = pytest.mark.filterwarnings("error::feeds.core.errors.FeedWarning")
HOUR = 3_600_000
IDS = [1234567890123456789, 1234567890123456790, 1234567890123456791]
TIME = pa.timestamp("ms", "Asia/Tokyo")


def same(columns):
    return columns


def numbered(count=400):
    return feeds.from_columns({"id": np.arange(count)})


def images(columns):
    """All as wide in the first call."""
    sizes = [(1 + n % 3, 2 if n < 200 else 3 + n % 2, 3) for n in columns["id"]]
    return columns | {"image": [np.ones(size, np.uint8) for size in sizes]}


@pytest.mark.parametrize("format", ["numpy", "pyarrow"])
@pytest.mark.parametrize("nulls", [200, 1000])
def test_text_that_begins_null_passes_a_function(format, nulls):
    text = [None] * nulls + ["a"] * (1000 - nulls)
    feed = feeds.from_columns({"s": pa.array(text, pa.string())}).map(same, format=format)
    assert (feed.schema, rows(feed, "s")) == ({"s": Field("string")}, text)


def test_lists_that_are_all_empty_in_a_call_decide_no_type():
    feed = numbered().map(lambda c: {"x": [[int(n)] * int(n >= 200) for n in c["id"]]}).pad("x", 1)
    assert feed.schema["x"] == Field("int64", (1,))
    assert rows(feed, "x") == [[0]] * 200 + [[n] for n in range(200, 400)]


def test_images_reach_the_next_function_and_the_batch_as_one_array_each():
    def measured(columns):
        return columns | {"shape": np.array([image.shape for image in columns["image"]])}

    batch = numbered().map(images).shuffle().map(measured).batch(400).peek()
    expected = [image.shape for image in images({"id": batch["id"].numpy()})["image"]]
    assert [image.shape for image in batch["image"]] == expected
    assert [*map(tuple, batch["shape"].tolist())] == expected


def test_images_are_written_whole(tmp_path):
    numbered().map(images).write_parquet(tmp_path / "out", local=True)
    expected = plain(images({"id": range(400)})["image"])
    assert rows(feeds.read_parquet(tmp_path / "out"), "image") == expected


def test_boxes_from_a_function_can_be_padded_and_scaled():
    feed = numbered(3).map(lambda c: {"box": [np.full((n, 4), n) for n in c["id"]]})
    assert feed.pad("box", 2).peek()["box"].shape == (3, 2, 4)
    assert feed.fit_scaler("box", local=True).mean["box"].shape == (4,)


def test_a_matrix_stays_sparse_from_from_columns_through_a_function():
    matrix = sparse.eye_array(3, 10**9, format="csr")
    feed = feeds.from_columns({"x": matrix}).map(lambda c: {"x": c["x"] * 2}, format="scipy")
    (batch,) = feed.batch(3).loader(local=True, sparse=True)
    assert batch["x"].coalesce().values().tolist() == [2, 2, 2]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_bfloat16_reaches_the_batch_by_every_way(device):
    half = torch.tensor([0.5, 2, 3], dtype=torch.bfloat16)
    feed = (
        feeds.from_columns({"given": half, "cast": [1, 2, 3], "series": half})
        .map(lambda c: c | {"lists": [half[:n] for n in c["cast"]]})
        .cast({"cast": torch.bfloat16})
        .pad("lists", 3)
        .rolling("series", 2)
    )
    (batch,) = feed.batch(2).loader(local=True, device=device)
    assert {batch[name].dtype for name in ("given", "cast", "lists", "series")} == {torch.bfloat16}
    if device == "cpu":
        assert batch["lists"].tolist() == [[0.5, 0, 0], [0.5, 2, 0]]
        assert batch["series"].tolist() == [[0.5, 2], [2, 3]]


def test_a_pyarrow_function_gets_times_and_one_that_counts_on_int64_still_works():
    feed = feeds.from_columns({"t": pa.array([0, HOUR], TIME)}).map(same)
    assert rows(feed.map(lambda t: {"h": pc.hour(t["t"])}, format="pyarrow"), "h") == [9, 10]
    with pytest.warns(FeedWarning, match="int64"):
        found = rows(feed.map(lambda t: {"h": pc.divide(t["t"], HOUR)}, format="pyarrow"), "h")
    assert found == [0, 1]


def test_a_mix_has_one_unit():
    times = pd.to_datetime(["2020-01-01"])
    parts = {unit: feeds.from_columns({"t": times.as_unit(unit)}) for unit in ("us", "ns")}
    assert rows(feeds.mix(parts), "t") == [times[0].value] * 2
    assert feeds.mix(parts).schema["t"].logical == pa.timestamp("ns")


def test_what_a_function_passes_on_is_written_as_it_was(tmp_path):
    table = pa.table(
        {
            "t": pa.array([1, 2, 3], TIME),
            "id": pa.array(IDS, pa.decimal128(38, 0)),
            "p": [{"x": 1, "y": 0.5}] * 3,
        }
    )
    pq.write_table(table, tmp_path / "in.parquet")
    for number, feed in enumerate([feeds.from_columns(table), feeds.read_parquet(tmp_path)]):
        feed.map(same, format="pyarrow").write_parquet(out := tmp_path / f"_{number}", local=True)
        assert pa.concat_tables(map(pq.read_table, sorted(out.glob("*.parquet")))) == table


def test_long_decimals_keep_groups_apart():
    ids = pa.array(np.repeat(IDS, 2).tolist(), pa.decimal128(38, 0))
    feed = feeds.from_columns({"id": ids, "x": np.arange(6)}).rolling("x", 2, by="id")
    assert rows(feed.select("x"), "x") == [[0, 1], [2, 3], [4, 5]]


def test_a_struct_is_fitted_field_by_field():
    feed = feeds.from_columns({"p": [{"x": 1, "y": 2}, {"x": 3, "y": 2}]})
    assert feed.fit_scaler("p", local=True).mean == {"p.x": 2, "p.y": 2}
    assert feed.fit_categories("p", local=True).sizes == {"p.x": 3, "p.y": 2}


def test_a_columns_warning_comes_once():
    feed = feeds.from_columns({"id": pa.array(IDS * 100, pa.decimal128(38, 0))})
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert len(rows(feed, "id")) == 300
    assert ["decimals" in str(warning.message) for warning in caught] == [True]


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
def test_types_and_their_warnings_come_back_from_ray():
    feed = feeds.from_columns({"id": np.arange(3), "long": pa.array(IDS, pa.decimal128(38, 0))})
    feed = feed.map(images).cast({"id": "bfloat16"}).batch(3)
    with pytest.warns(FeedWarning, match="'long' holds decimals"), feed.loader() as loader:
        (batch,) = loader
    assert (batch["id"].dtype, batch["id"].tolist()) == (torch.bfloat16, [0, 1, 2])
    assert [image.shape for image in batch["image"]] == [(1, 2, 3), (2, 2, 3), (3, 2, 3)]
