import numpy as np
import pytest
import tiledb
import torch

import feeds
from feeds.formats.tiledb import cutting
from feeds.formats.tiledb import table as table_module
from tests.tiledb_arrays import columns, create, dense, dim, manifest, matrix, objects, table, write


def random_cells(*shape):
    values = np.random.default_rng(0).integers(-30, 9, shape).clip(0).astype(np.float32)
    values[3:12] = 0
    values.flat[[0, -1]] = 1
    return values


@pytest.mark.parametrize("shape", [(40, 9), (20, 3, 5)])
@pytest.mark.parametrize("order", ["row-major", "col-major", "hilbert"])
def test_a_matrix_keeps_its_empty_rows(tmp_path, shape, order):
    x = random_cells(*shape)
    feed = feeds.read_tiledb(matrix(tmp_path / "a", x, cell_order=order))
    assert feed.schema["x"] == feeds.Field("float32", shape[1:], sparse=True)
    assert columns(feed) == {"id": list(range(len(x))), "x": x.tolist()}


def test_the_loader_can_give_sparse_tensors(tmp_path):
    x = random_cells(40, 9)
    feed = feeds.read_tiledb(matrix(tmp_path / "a", x)).cast({"x": "int64"}).shuffle().batch(16)
    for batch in feed.loader(local=True, sparse=True):
        assert batch["x"].layout == torch.sparse_coo
        assert batch["x"].dtype == torch.int64
        assert np.array_equal(batch["x"].to_dense(), x[batch["id"]])


def test_duplicates_are_summed_in_a_matrix(tmp_path):
    dims = [dim("id", 0, 9), dim("cell", 0, 9)]
    uri = create(tmp_path / "a", dims, {"x": np.int8}, sparse=True, allows_duplicates=True)
    write(uri, ([0, 1, 0], [1, 0, 1]), np.int8([1, 2, 3]))
    write(uri, ([1], [0]), np.int8([100]))
    assert columns(feeds.read_tiledb(uri))["x"] == [[0, 4], [102, 0]]
    write(uri, ([1], [0]), np.int8([100]))
    with pytest.raises(feeds.DataError, match="add up to 202, which int8 cannot hold"):
        columns(feeds.read_tiledb(uri))


def test_the_extent_is_what_was_written_unless_given(tmp_path):
    dims = [dim("id", 0, 2**63 - 100), dim("cell", 0, 2**63 - 100)]
    uri = create(tmp_path / "a", dims, {"x": np.int8}, sparse=True)
    write(uri, ([1, 2], [1, 2]), np.int8([5, 6]))
    assert columns(feeds.read_tiledb(uri)) == {"id": [1, 2], "x": [[0, 5, 0], [0, 0, 6]]}
    assert columns(feeds.read_tiledb(uri, shape=(None, 4)))["x"] == [[0, 5, 0, 0], [0, 0, 6, 0]]
    assert columns(feeds.read_tiledb(uri, shape=(4, 3))) == {
        "id": [0, 1, 2, 3],
        "x": [[0, 0, 0], [0, 5, 0], [0, 0, 6], [0, 0, 0]],
    }
    with pytest.raises(feeds.DataError, match=r"2 places from 0, but .* from 1 to 2"):
        feeds.read_tiledb(uri, shape=(None, 2))
    with pytest.raises(feeds.RecipeError, match=r"1 entries, but .* has 2 dimensions"):
        feeds.read_tiledb(uri, shape=(5,))


def test_a_shape_may_reach_past_the_domain(tmp_path):
    uri = create(tmp_path / "a", [dim("id", 1, 2, 1), dim("c", 1, 2, 1)], {"x": "i1"}, sparse=True)
    write(uri, ([2], [2]), np.int8([5]))
    found = columns(feeds.read_tiledb(uri, shape=(3, 3)))
    assert found == {"id": [1, 2, 3], "x": [[0, 0, 0], [0, 5, 0], [0, 0, 0]]}


@pytest.mark.parametrize(("dtype", "at"), [(np.int64, 2**63 - 200), (np.uint64, 2**63 - 1)])
def test_coordinates_near_the_end_of_int64(tmp_path, dtype, at):
    dims = [dim(name, 0, at + 50, dtype=dtype) for name in ("id", "cell")]
    uri = create(tmp_path / "a", dims, {"x": np.int8}, sparse=True)
    write(uri, (np.array([at, at + 2], dtype),) * 2, np.int8([5, 6]))
    assert columns(feeds.read_tiledb(uri)) == {
        "id": [at, at + 1, at + 2],
        "x": [[5, 0, 0], [0, 0, 0], [0, 0, 6]],
    }


def test_absurd_extents_are_refused_at_once(tmp_path):
    dims = [dim("id", 0, 2**62), dim("cell", 0, 2**62)]
    uri = create(tmp_path / "a", dims, {"x": np.int8}, sparse=True)
    write(uri, ([0, 1], [0, 2**35]), np.int8([5, 6]))
    feed = feeds.read_tiledb(uri).batch(2)
    with pytest.raises(feeds.DataError, match=r"loader\(sparse=True\)"):
        list(feed.loader(local=True))
    (batch,) = feed.loader(local=True, sparse=True)
    assert batch["x"].coalesce().indices().tolist() == [[0, 1], [0, 2**35]]
    write(uri, ([2**60], [0]), np.int8([7]))
    with pytest.raises(feeds.DataError, match='shape="cells"'):
        feeds.read_tiledb(uri)
    assert columns(feeds.read_tiledb(uri, shape="cells")) == {
        "id": [0, 1, 2**60],
        "cell": [0, 2**35, 0],
        "x": [5, 6, 7],
    }


def test_nulls_and_multi_value_cells_in_a_matrix(tmp_path):
    attrs = [tiledb.Attr("n", np.int32, nullable=True), tiledb.Attr("m", "i2,i2,i2")]
    attrs.append(tiledb.Attr("s", "U"))
    uri = create(tmp_path / "a", [dim("id", 0, 9), dim("cell", 0, 9)], attrs, sparse=True)
    triples = np.array([(1, 2, 3), (4, 5, 6)], "i2,i2,i2")
    write(uri, ([0, 1], [1, 0]), {"n": objects(None, 4), "m": triples, "s": objects("a", "b")})
    with pytest.raises(feeds.DataError, match=r"'s' .* a sparse tensor cannot"):
        columns(feeds.read_tiledb(uri))
    feed = feeds.read_tiledb(uri, columns=["n", "m"])
    with pytest.raises(feeds.DataError, match="fill_null"):
        columns(feed)
    assert columns(feed.fill_null(-1)) == {
        "n": [[0, -1], [4, 0]],
        "m": [[[0, 0, 0], [1, 2, 3]], [[4, 5, 6], [0, 0, 0]]],
    }


def test_crowded_rows_get_smaller_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(cutting, "CHUNK_BYTES", 1000)
    x = np.zeros((400, 100), np.float32)
    x[:8], x[-1, -1] = 1, 1
    feed = feeds.read_tiledb(matrix(tmp_path / "a", x))
    assert manifest(feed).rows[0] < manifest(feed).rows[-2]
    assert columns(feed)["x"] == x.tolist()


@pytest.mark.parametrize(
    ("dimension", "ids", "expected"),
    [
        (dim("id", -99, 99), [7, -3, 50], [-3, 7, 50]),
        (dim("id", -99.0, 99.0, 4.0, np.float32), [0.5, -3.25, 50.0], [-3.25, 0.5, 50.0]),
        (tiledb.Dim("id", dtype="ascii"), ["b", "", "ba"], ["", "b", "ba"]),
        (
            dim("id", *np.array([-99, 99], "M8[s]"), 4, "M8[s]"),
            np.array([7, -3, 50], "M8[s]"),
            [-3, 7, 50],
        ),
    ],
)
def test_one_dimension_of_any_type_is_a_table(tmp_path, dimension, ids, expected):
    uri = table(tmp_path / "a", ids, dimension, x=np.int8([2, 1, 3]))
    assert columns(feeds.read_tiledb(uri)) == {"id": expected, "x": [1, 2, 3]}


def test_duplicates_are_rows_of_a_table_however_it_is_scanned(tmp_path, monkeypatch):
    ids = np.random.default_rng(0).integers(0, 30, 100)
    uri = table(tmp_path / "a", ids[:60], duplicates=True, x=np.arange(60))
    write(uri, ids[60:], np.arange(60, 100))
    feed = feeds.read_tiledb(uri)
    found = columns(feed)
    assert found["id"] == sorted(ids) == ids[found["x"]].tolist()
    assert sorted(found["x"]) == list(range(100))
    assert len(manifest(feed).rows) > 8
    monkeypatch.setattr(table_module, "SCAN_CELLS", 8)
    assert manifest(feeds.read_tiledb(uri)).identity == manifest(feed).identity


def test_overwritten_and_deleted_cells_are_not_counted(tmp_path):
    uri = table(tmp_path / "a", np.arange(10), x=np.arange(10))
    write(uri, [2, 3], np.array([20, 30]))
    before = feeds.read_tiledb(uri)
    with tiledb.open(uri, "d") as array:
        array.query(cond="x < 6").submit()
    after = feeds.read_tiledb(uri)
    assert (before.count(local=True), len(after.batch(1).loader(local=True))) == (10, 6)
    assert columns(before)["x"] == [0, 1, 20, 30, 4, 5, 6, 7, 8, 9]
    assert columns(after)["x"] == [20, 30, 6, 7, 8, 9]


def test_string_dimensions_give_a_row_for_each_cell(tmp_path):
    dims = [tiledb.Dim(name, dtype="ascii") for name in ("cell", "gene")]
    uri = create(tmp_path / "a", dims, {"x": np.int8}, sparse=True, cell_order="col-major")
    write(uri, (["b", "a", "a"], ["g", "h", "g"]), np.int8([3, 2, 1]))
    assert columns(feeds.read_tiledb(uri)) == {
        "cell": ["a", "a", "b"],
        "gene": ["g", "h", "g"],
        "x": [1, 2, 3],
    }


def test_a_join_names_columns_after_their_arrays(tmp_path):
    x, ids = random_cells(40, 9), np.arange(40)
    uris = {
        "counts": matrix(tmp_path / "counts", x),
        "label": dense(tmp_path / "label", tile=7, y=ids * 2),
        "obs": table(tmp_path / "obs", ids, a=ids * 3, b=ids * 4),
    }
    found = columns(feeds.read_tiledb(uris).shuffle())
    order = np.array(found["id"])
    assert sorted(order) == ids.tolist() != order.tolist()
    assert found == {
        "id": order.tolist(),
        "counts": x[order].tolist(),
        "label": (order * 2).tolist(),
        "obs.a": (order * 3).tolist(),
        "obs.b": (order * 4).tolist(),
    }
    with pytest.raises(feeds.RecipeError, match="second column 'id'"):
        feeds.read_tiledb({"id": uris["label"]})


def test_joined_arrays_need_the_same_rows(tmp_path):
    uris = {
        "x": matrix(tmp_path / "x", np.eye(3)),
        "y": dense(tmp_path / "y", y=np.arange(5)),
    }
    with pytest.raises(feeds.DataError, match=r"3 rows \(0 to 2\).*5 rows \(0 to 4\).*shape="):
        feeds.read_tiledb(uris)
    for shape in [(5, 3), {"x": (5, None)}]:
        assert columns(feeds.read_tiledb(uris, shape=shape))["x"] == np.eye(5, 3).tolist()
    with pytest.raises(feeds.RecipeError, match="no joined array 'X'"):
        feeds.read_tiledb(uris, shape={"X": (5, 3)})
    twice = table(tmp_path / "t", [0, 1, 1, 3, 4], duplicates=True, a=np.arange(5))
    with pytest.raises(feeds.DataError, match="need the same rows"):
        feeds.read_tiledb({"y": uris["y"], "t": twice})


def test_tables_join_on_any_coordinates(tmp_path):
    def named(folder, ids):
        return table(tmp_path / folder, ids, tiledb.Dim("id", dtype="ascii"), x=np.arange(3))

    one = named("one", ["a", "b", "d"])
    feed = feeds.read_tiledb({"p": one, "q": named("two", ["d", "b", "a"])})
    assert columns(feed) == {"id": ["a", "b", "d"], "p": [0, 1, 2], "q": [2, 1, 0]}
    other = named("three", ["a", "c", "d"])
    with pytest.raises(feeds.DataError, match="need the same rows"):
        feeds.read_tiledb({"p": one, "q": other})


def test_a_table_joins_a_dense_array_with_the_same_gaps(tmp_path):
    uri = dense(tmp_path / "x", x=np.arange(3))
    write(uri, slice(7, 9), np.array([7, 8]))
    ids = np.array([0, 1, 2, 7, 8])
    feed = feeds.read_tiledb({"y": table(tmp_path / "y", ids, y=-ids), "x": uri})
    assert columns(feed) == {"id": ids.tolist(), "y": (-ids).tolist(), "x": ids.tolist()}
    assert manifest(feed).dropped == {"never written": 4}
