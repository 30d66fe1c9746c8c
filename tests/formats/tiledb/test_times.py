"""Times keep their unit and zone, decimals their digits, and bfloat16 its type."""

import json
import shutil
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import tiledb
import torch

import feeds
from feeds.columns.stored import stored_table
from feeds.core.tally import Tally
from feeds.formats.source import Span
from tests.tiledb_arrays import columns, create, dim, write

pytestmark = pytest.mark.filterwarnings("error::feeds.FeedWarning")

SAMPLE = Path(__file__).parents[2] / "samples" / "tiledb-v2"
ID = 1234567890123456789
KINDS = pa.table(
    {
        "at": pa.array([1, None, 3], pa.timestamp("us", "Europe/Paris")),
        "day": pa.array([-1, 0, 1], pa.date32()),
        "waits": pa.array([[1, 2], [], [3]], pa.list_(pa.duration("ms"))),
        "id": pa.array([Decimal(ID), None, Decimal(ID + 1)], pa.decimal128(38, 0)),
        "ids": pa.array([[ID, ID + 2], [], [-ID]], pa.list_(pa.decimal256(40, 2))),
    }
)


def kinds():
    halves = torch.tensor([[1.5, 2.0**100]] * 3, dtype=torch.bfloat16)
    return feeds.from_columns({name: KINDS[name] for name in KINDS.column_names} | {"half": halves})


def types(feed):
    return {name: field.logical for name, field in feed.schema.items()}


def as_arrow(feed):
    """The rows as the source gives them, which is what a mix and a writer get."""
    source, schema = feed._recipe.source, dict(feed.schema)
    spans = [Span(chunk) for chunk in range(len(source.manifest.rows))]
    pieces = [rows for _, rows in source.reader(spans, list(schema))(Tally())]
    return pa.concat_tables(stored_table(rows, rows.schema) for rows in pieces)


def stamped(path, unit, ndim=1, is_sparse=False, counts=(0, 1)):
    dtype = f"datetime64[{unit}]"
    first, last = np.array([0, 1], dtype)
    dims = [dim("t", first, last, np.timedelta64(2, unit), dtype), dim("c", 0, 0, 1)][:ndim]
    uri = create(path, dims, {"seen": dtype}, sparse=is_sparse)
    where = (np.array([first, last]), [0, 0])[:ndim] if is_sparse else slice(None)
    write(uri, where, np.array(counts, dtype))
    return uri


@pytest.mark.parametrize("origin", ["written now", "the sample of version 2"])
def test_write_tiledb_keeps_them(tmp_path, origin):
    uri = tmp_path / "a" if origin == "written now" else SAMPLE
    if uri != SAMPLE:
        kinds().write_tiledb(uri, local=True)
    back = feeds.read_tiledb(uri)
    assert (back.schema, types(back)) == (kinds().schema, types(kinds()))
    assert as_arrow(back.select(KINDS.column_names)).select(KINDS.column_names).to_pydict() == (
        KINDS.to_pydict()
    )
    assert back.schema["half"].dtype == "bfloat16"
    assert columns(back.select("half").cast({"half": "float32"}))["half"][0] == [1.5, 2.0**100]


def test_an_array_that_needs_none_of_them_stays_version_1(tmp_path):
    feeds.from_columns({"x": [1]}).write_tiledb(tmp_path / "a", local=True)
    with tiledb.open(str(tmp_path / "a")) as array:
        assert json.loads(array.meta["feeds.layout"])["version"] == 1


@pytest.mark.parametrize("change", [("date32[day]", "string"), ('"us"', '"eon"'), ("38", "99")])
def test_a_damaged_type_is_refused(tmp_path, change):
    uri = str(shutil.copytree(SAMPLE, tmp_path / "a"))
    with tiledb.open(uri) as array:
        layout = array.meta["feeds.layout"]
    with tiledb.open(uri, "w") as array:
        array.meta["feeds.layout"] = layout.replace(*change)
    with pytest.raises(feeds.DataError, match="damaged"):
        feeds.read_tiledb(uri)


@pytest.mark.parametrize(("ndim", "is_sparse"), [(1, False), (1, True), (2, True)])
def test_dimensions_and_attributes_keep_their_unit(tmp_path, ndim, is_sparse):
    feed = feeds.read_tiledb(stamped(tmp_path / "a", "ms", ndim, is_sparse))
    assert types(feed) == {"t": pa.timestamp("ms"), "seen": pa.timestamp("ms")}
    rows = as_arrow(feed)
    assert rows["t"].type == pa.timestamp("ms")
    assert "timestamp[ms]" in str(rows["seen"].type)
    feed.write_tiledb(tmp_path / "b", local=True)
    back = feeds.read_tiledb(tmp_path / "b")
    assert (types(back), as_arrow(back)) == (types(feed), rows)


def test_windows_keep_the_unit(tmp_path):
    window = feeds.SlidingWindow(3, edge="constant")
    feed = feeds.read_tiledb_windows(stamped(tmp_path / "a", "D", counts=(5, 6)), window)
    assert types(feed)["seen"] == pa.date32()
    assert as_arrow(feed)["seen"].type.value_type == pa.date32()
    assert columns(feed)["seen"] == [[5, 6, 0]]


def test_a_unit_that_cannot_be_kept_is_warned_of(tmp_path):
    uri = stamped(tmp_path / "a", "h")
    with pytest.warns(feeds.FeedWarning, match=r"'seen' in .* is datetime64\[h\]"):
        assert columns(feeds.read_tiledb(uri, columns="seen")) == {"seen": [0, 1]}
    with pytest.warns(feeds.FeedWarning, match="counts with no unit"):
        feeds.read_tiledb_windows(uri, feeds.SlidingWindow(2))


def test_equal_counts_of_other_units_do_not_join(tmp_path):
    with pytest.raises(feeds.DataError, match=r"datetime64\[s\] in .* one unit"):
        feeds.read_tiledb({unit: stamped(tmp_path / unit, unit) for unit in ("s", "ms")})


@pytest.mark.parametrize("out", [None, "out"])
def test_bfloat16_arrays_are_cut_and_stitched(tmp_path, out):
    x, window = np.arange(5).astype("bfloat16"), feeds.SlidingWindow(2, 1, edge="constant")
    stitcher = feeds.Stitcher(window, [5], out=out and tmp_path / out)
    stitcher.add(window.slice(x), window.origins([5]))
    result = stitcher.result()
    assert out or result.dtype == x.dtype
    assert (columns(feeds.read_tiledb(result))["data"] if out else result.tolist()) == [*range(5)]
