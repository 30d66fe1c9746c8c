import numpy as np
import pytest
import tiledb

import feeds
from feeds.formats.tiledb import cutting
from feeds.formats.tiledb import dense as dense_module
from tests.tiledb_arrays import (
    columns,
    consolidate,
    create,
    dense,
    dim,
    manifest,
    objects,
    remarks,
    write,
    write_box,
)


@pytest.mark.parametrize("shape", [(10,), (10, 3), (10, 2, 3, 2)])
@pytest.mark.parametrize("first", [0, 1, -7])
def test_any_rank_and_start(tmp_path, shape, first):
    x = np.arange(np.prod(shape), dtype=np.int16).reshape(shape)
    feed = feeds.read_tiledb(dense(tmp_path / "a", first, x=x, y=x / 2))
    assert feed.schema["x"] == feeds.Field("int16", shape[1:])
    assert columns(feed) == {
        "id": list(range(first, first + 10)),
        "x": x.tolist(),
        "y": (x / 2).tolist(),
    }


@pytest.mark.parametrize(
    ("dtype", "domain", "first"),
    [
        (np.uint64, (0, 2**64 - 100), 2**63 + 5),
        (np.int64, (-(2**62), 2**62), -3),
        (np.int8, (-100, 120), 115),
        (np.uint8, (0, 240), 235),
    ],
)
def test_the_written_rows_of_a_large_domain(tmp_path, dtype, domain, first):
    uri = create(tmp_path / "a", [dim("id", *domain, dtype=dtype)], {"x": np.int32})
    write_box(uri, [(first, first + 5)], np.arange(6, dtype=np.int32))
    assert columns(feeds.read_tiledb(uri)) == {
        "id": list(range(first, first + 6)),
        "x": [0, 1, 2, 3, 4, 5],
    }


def test_times_are_integers_in_their_unit(tmp_path):
    days = dim("day", np.datetime64("1960-01-01"), np.datetime64("2030-01-01"), 4, "M8[D]")
    uri = create(tmp_path / "a", [days], {"at": "M8[s]"})
    write_box(uri, [(-2, 1)], np.array([5, 6, 7, -8], "M8[s]"))
    assert columns(feeds.read_tiledb(uri)) == {"day": [-2, -1, 0, 1], "at": [5, 6, 7, -8]}


def test_rows_never_written_are_left_out_and_counted(tmp_path):
    uri = create(tmp_path / "a", [dim("id", 0, 99)], {"x": np.float32})
    write(uri, slice(1, 3), np.float32([1, 2]))
    write(uri, slice(10, 13), np.float32([10, 11, 12]))
    feed = feeds.read_tiledb(uri)
    with feed.batch(8).loader(local=True) as loader:
        assert [batch["x"].tolist() for batch in loader] == [[1, 2, 10, 11, 12]]
        assert loader.stats()["dropped"] == {"never written": 7}
    assert "7 rows" in remarks(feed)


def test_a_row_counts_once_all_its_cells_are_written(tmp_path):
    uri = create(tmp_path / "a", [dim("id", 0, 9), dim("cell", 0, 99)], {"x": np.int8})
    write(uri, np.s_[0:4, 0:2], np.full((4, 2), 1, np.int8))
    write(uri, np.s_[1:3, 2:3], np.full((2, 1), 2, np.int8))
    with pytest.warns(feeds.FeedWarning, match="2 rows .* lack cells"):
        feed = feeds.read_tiledb(uri)
    assert columns(feed) == {"id": [1, 2], "x": [[1, 1, 2], [1, 1, 2]]}
    assert manifest(feed).dropped == {"partly written": 2}


@pytest.mark.parametrize("order", ["row-major", "col-major"])
def test_any_layout_gives_the_latest_values(tmp_path, order):
    dims = [dim("id", 0, 11, 12), dim("cell", 0, 4, 1)]
    uri = create(tmp_path / "a", dims, {"x": np.int64}, cell_order=order, tile_order=order)
    x = np.arange(60).reshape(12, 5)
    write(uri, np.s_[:, :], x, timestamp=1)
    x[3:6, 1:3] = -1
    write(uri, np.s_[3:6, 1:3], x[3:6, 1:3].copy(), timestamp=2)
    assert columns(feeds.read_tiledb(uri))["x"] == x.tolist()


def test_tiles_too_large_for_a_chunk_are_read_in_parts(tmp_path, monkeypatch):
    for module in (cutting, dense_module):
        monkeypatch.setattr(module, "MAX_CHUNK_BYTES", 400)
    x = np.arange(200).reshape(40, 5)
    feed = feeds.read_tiledb(dense(tmp_path / "a", tile=40, x=x))
    assert manifest(feed).rows.tolist() == [8] * 5
    assert columns(feed)["x"] == x.tolist()
    assert "cut across 40 rows" in remarks(feed)


def test_nullable_attributes(tmp_path):
    attrs = [tiledb.Attr(n, t, nullable=True) for n, t in [("i", "i8"), ("f", "f4"), ("s", "U")]]
    uri = create(tmp_path / "a", [dim("id", 0, 2, 2)], attrs)
    values = {"i": objects(2**53 + 1, None, 3), "f": objects(1.0, None, 3.0)}
    write(uri, slice(None), values | {"s": objects("é", None, "")})
    feed = feeds.read_tiledb(uri)
    with pytest.raises(feeds.DataError, match=r"'i' in .*/a has 1 nulls.*fill_null"):
        columns(feed)
    found = columns(feed.fill_null({"i": -1}))
    assert found["i"] == [2**53 + 1, -1, 3]
    assert np.array_equal(found["f"], [1, np.nan, 3], equal_nan=True)
    assert found["s"] == ["é", None, ""]


def test_enumerations_give_their_values(tmp_path):
    enums = [tiledb.Enumeration("s", False, ["a", "bé"]), tiledb.Enumeration("n", False, [10, 20])]
    attrs = [tiledb.Attr(name, np.uint8, enum_label=name, nullable=True) for name in "sn"]
    uri = create(tmp_path / "a", [dim("id", 0, 9)], attrs, enums=enums)
    write(uri, slice(0, 3), dict.fromkeys("sn", objects(1, None, 0)))
    assert columns(feeds.read_tiledb(uri).fill_null(-1)) == {
        "id": [0, 1, 2],
        "s": ["bé", None, "a"],
        "n": [20, -1, 10],
    }
    write(uri, slice(3, 4), dict.fromkeys("sn", np.uint8([7])))
    with pytest.raises(feeds.DataError, match="code 7, but its enumeration has 2"):
        columns(feeds.read_tiledb(uri, columns="s"))


def test_unnamed_multi_value_text_and_list_attributes(tmp_path):
    attrs = [
        tiledb.Attr("triple", "i2,i2,i2"),
        tiledb.Attr("pair", "f4,f4"),
        tiledb.Attr("code", "S3"),
        tiledb.Attr("ascii", "ascii"),
        tiledb.Attr("raw", "S"),
        tiledb.Attr("list", np.int32, var=True),
    ]
    uri = create(tmp_path / "a", [dim("id", 0, 1, 1)], attrs)
    values = {
        "triple": np.array([(1, 2, 3), (4, 5, 6)], "i2,i2,i2"),
        "pair": np.complex64([1 + 2j, 3 + 4j]),
        "code": np.array([b"a\0c", b"d"]),
        "ascii": objects("x", "yz"),
        "raw": objects(b"\xff", b"ab"),
        "list": objects(np.int32([1, 2]), np.int32([3])),
    }
    write(uri, slice(None), values)
    assert columns(feeds.read_tiledb(uri)) == {
        "id": [0, 1],
        "triple": [[1, 2, 3], [4, 5, 6]],
        "pair": [[1, 2], [3, 4]],
        "code": [b"a\0c", b"d"],
        "ascii": ["x", "yz"],
        "raw": [b"\xff", b"ab"],
        "list": [[1, 2], [3]],
    }
    tiledb.from_numpy(str(tmp_path / "b"), np.arange(3)).close()
    assert columns(feeds.read_tiledb(tmp_path / "b"))["data"] == [0, 1, 2]


def test_text_and_lists_in_two_dimensions(tmp_path):
    attrs = [tiledb.Attr("s", "U"), tiledb.Attr("v", np.int8, var=True)]
    uri = create(tmp_path / "a", [dim("id", 0, 1, 1), dim("cell", 0, 1, 2)], attrs)
    lists = objects(*(np.int8(range(n)) for n in (1, 2, 3, 1))).reshape(2, 2)
    write(uri, np.s_[:, :], {"s": objects("a", "b", "c", "dd").reshape(2, 2), "v": lists})
    found = columns(feeds.read_tiledb(uri))
    assert found["s"] == [["a", "b"], ["c", "dd"]]
    assert found["v"] == [[[0], [0, 1]], [[0, 1, 2], [0]]]


def test_only_the_attributes_in_use_are_read(tmp_path):
    uri = dense(tmp_path / "a", x=np.arange(8), y=np.arange(8))
    next((tmp_path / "a").glob("__fragments/*/a1.tdb")).unlink()
    with feeds.read_tiledb(uri).select("x").batch(8).loader(local=True) as loader:
        assert [batch["x"].tolist() for batch in loader] == [list(range(8))]
        assert loader.stats()["bytes_read"] == 64
    with pytest.raises(feeds.DataError, match=r"Cannot read .*/a: "):
        columns(feeds.read_tiledb(uri))


def test_an_attribute_added_later_gives_no_fill_values(tmp_path):
    uri = dense(tmp_path / "a", x=np.arange(4))
    evolution = tiledb.ArraySchemaEvolution()
    evolution.add_attribute(tiledb.Attr("bare", np.int32))
    evolution.add_attribute(tiledb.Attr("given", np.int32, fill=7))
    evolution.add_attribute(tiledb.Attr("null", np.int32, nullable=True))
    evolution.array_evolve(uri)
    feed = feeds.read_tiledb(uri)
    with pytest.raises(feeds.DataError, match=r"'bare' .* was added after"):
        columns(feed)
    assert columns(feed.select(["given", "null"]).fill_null(0)) == {
        "given": [7] * 4,
        "null": [0] * 4,
    }
    write(uri, slice(0, 4), dict.fromkeys(["x", "bare", "given", "null"], np.arange(4)))
    assert columns(feeds.read_tiledb(uri))["bare"] == [0, 1, 2, 3]


def test_a_tight_memory_budget_gives_the_same_rows(tmp_path):
    x = np.arange(640_000).reshape(640, 1000)
    config = {"sm.mem.total_budget": 200_000, "sm.mem.tile_upper_memory_limit": 50_000}
    feed = feeds.read_tiledb(dense(tmp_path / "a", x=x), config=config)
    assert np.array_equal(next(iter(feed.batch(640).loader(local=True)))["x"], x)


def test_a_consolidated_array_gives_its_rows_and_a_remark(tmp_path):
    uri = create(tmp_path / "a", [dim("id", 0, 99)], {"x": np.int64})
    write(uri, slice(1, 6), np.arange(1, 6), timestamp=1)
    write(uri, slice(6, 10), np.arange(6, 10), timestamp=2)
    before = feeds.read_tiledb(uri)
    consolidate(uri)
    tiledb.vacuum(uri)
    after = feeds.read_tiledb(uri)
    assert columns(after)["x"] == list(range(1, 10))
    assert manifest(after).identity == manifest(before).identity
    assert "was consolidated" in remarks(after)
