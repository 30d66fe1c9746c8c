"""`filter=`, `rows=` and labels from Parquet, against pandas and scipy."""

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import pytest
import scipy.sparse
import tiledb
from hypothesis import given, settings
from hypothesis import strategies as st

import feeds
from feeds import DataError, FeedWarning, RecipeError, StateError
from tests.reading import rows
from tests.tiledb_arrays import columns, dense, dim, manifest, matrix, rest_on_other_ranks, table

COUNT = 200
X = scipy.sparse.random_array((COUNT, 12), density=0.5, format="csr", rng=0)
OBS = pd.DataFrame(
    {"tissue": np.repeat(["gut", "lung", "skin"], [90, 10, 100]), "age": np.arange(COUNT) * 7 % 50}
)


@pytest.fixture(scope="module")
def uris(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cells")
    obs = {"tissue": OBS["tissue"].to_numpy("U"), "age": OBS["age"].to_numpy()}
    return {
        "x": matrix(folder / "x", X.toarray()),
        "pca": dense(folder / "pca", values=X[:, :3].toarray()),
        "obs": table(folder / "obs", np.arange(COUNT), **obs),
    }


def labelled(uris, folder, frame, **options):
    frame.to_parquet(folder / "obs.parquet", index=False, row_group_size=64)
    return feeds.read_tiledb({"x": uris["x"], "obs": folder / "obs.parquet"}, **options)


def assert_rows(feed, ids):
    found = columns(feed)
    assert found["id"] == list(ids)
    assert found["x"] == X[ids].toarray().tolist()
    assert found["obs.tissue"] == OBS["tissue"][ids].tolist()
    assert feed.count(local=True) == len(ids)
    return found


@settings(max_examples=8)
@given(age=st.integers(1, 50), ids=st.none() | st.sets(st.integers(0, COUNT - 1)))
def test_the_rows_are_those_that_pandas_keeps(uris, age, ids):
    ids = None if ids is None else sorted({0, *ids})
    condition = (pc.field("obs", "age") < age) & (pc.field("obs.tissue") != "lung")
    kept = OBS.loc[ids or slice(None)].query(f"age < {age} and tissue != 'lung'").index.to_numpy()
    found = assert_rows(feeds.read_tiledb(uris, filter=condition, rows=ids), kept)
    assert found["pca"] == X[kept][:, :3].toarray().tolist()


def test_other_arrays_are_read_only_where_rows_remain(uris):
    def bytes_read(**options):
        feed = feeds.read_tiledb(uris, columns=["x", "pca"], **options)
        with feed.batch(50).loader(local=True) as loader:
            list(loader)
            return loader.stats()["bytes_read"]

    assert bytes_read(filter=[("obs.tissue", "=", "lung")]) == 24 * X[90:100].nnz + 10 * 24
    assert bytes_read(rows=[0, 11, 199]) == 24 * X[[0, 11, 199]].nnz + 3 * 24
    assert manifest(feeds.read_tiledb(uris, rows=range(90, 100))).rows.sum() == 10


def test_a_selection_resumes_on_other_ranks_and_is_part_of_the_state(uris, tmp_path):
    young = [("obs.age", "<", 20)]
    for feed in (
        feeds.read_tiledb(uris, filter=young),
        labelled(uris, tmp_path, OBS, filter=young),
    ):
        expected, resumed = rest_on_other_ranks(feed.shuffle(), "x", 16)
        assert resumed == expected
    state = feeds.read_tiledb(uris, rows=[1, 2]).batch(1).loader(local=True).state_dict()
    with pytest.raises(StateError):
        feeds.read_tiledb(uris, rows=[1, 3]).batch(1).loader(local=True).load_state_dict(state)


def test_tables_with_gaps_duplicates_texts_and_times(tmp_path):
    v = np.arange(5)
    gaps = table(tmp_path / "gaps", [-5, 0, 7, 7, 90], duplicates=True, v=v)
    assert sorted(rows(feeds.read_tiledb(gaps, rows=[-5, 7]), "v")) == [0, 2, 3]
    assert rows(feeds.read_tiledb(gaps, filter=pc.field("v") > 2), "id") == [7, 90]
    names = table(tmp_path / "names", list("abcde"), tiledb.Dim("id", dtype="ascii"), v=v)
    assert rows(feeds.read_tiledb(names, rows=["b", "e"]), "v") == [1, 4]
    labels = feeds.from_columns({"id": list("edcba"), "y": v})
    assert rows(feeds.read_tiledb({"v": names, "y": labels}), "y") == [4, 3, 2, 1, 0]
    days = np.datetime64("2020-01-01") + v
    by_day = table(tmp_path / "days", days, dim("id", days[0], days[4], 2, days.dtype), v=v)
    assert rows(feeds.read_tiledb(by_day, rows=days[1:3]), "v") == [1, 2]
    assert rows(feeds.read_tiledb(by_day, filter=pc.field("id") > days[2].item()), "v") == [3, 4]


def test_labels_go_by_position_or_by_the_dimension(uris, tmp_path):
    assert_rows(labelled(uris, tmp_path, OBS), np.arange(COUNT))
    mixed = OBS.reset_index(names="id").sample(frac=1, random_state=0)
    feed = labelled(uris, tmp_path, mixed, filter=[("obs.tissue", "=", "lung")])
    assert_rows(feed, np.arange(90, 100))
    some = np.sort(mixed["id"][:30])
    assert_rows(labelled(uris, tmp_path, mixed[:30], rows=some), some)
    with pytest.warns(FeedWarning, match="'cell' holds their coordinates in another order"):
        labelled(uris, tmp_path, mixed.rename(columns={"id": "cell"}))


def test_labels_that_do_not_fit_are_refused(uris, tmp_path):
    keyed = OBS.reset_index(names="id")
    for frame, said in [
        (OBS[1:], "has 199 rows, and the arrays have 200"),
        (keyed[1:], r"lacks 1 coordinate\(s\), such as \[0\]"),
        (pd.concat([keyed, keyed[5:6]]), r"\[5\] more than once"),
        (keyed.assign(id=keyed["id"] + 1), r"\[200\], which the arrays lack"),
    ]:
        with pytest.raises(DataError, match=said):
            labelled(uris, tmp_path, frame)
    with pytest.raises(RecipeError, match="stages after the join"):
        feeds.read_tiledb({"x": uris["x"], "y": feeds.from_columns(OBS).shuffle()})


def test_mistakes(uris):
    for options, said in [
        ({"filter": "age < 3"}, "read_tiledb: filter must be"),
        ({"filter": pc.field("obs.tisue") == "gut"}, "Did you mean 'obs.tissue'"),
        ({"filter": pc.field("obs.tissue") == 3}, "cannot apply"),
        ({"filter": pc.field("x") > 0}, "1-D arrays"),
        ({"rows": OBS["age"] < 3}, "np.flatnonzero"),
        ({"rows": [1.5]}, "must be coordinates"),
        ({"rows": 3}, "must be coordinates"),
        ({"rows": [3, 3]}, "3 more than once"),
    ]:
        with pytest.raises(RecipeError, match=said):
            feeds.read_tiledb(uris, **options)
    with pytest.raises(
        DataError, match=r"lacks 2 of the coordinates in rows=, such as \[-1, 200\]"
    ):
        feeds.read_tiledb(uris, rows=[-1, 0, 200])
    with pytest.warns(FeedWarning, match="not in that of rows="):
        feeds.read_tiledb(uris, rows=[2, 1])
    assert feeds.read_tiledb(uris, filter=pc.field("obs.age") > 99).count(local=True) == 0
    assert feeds.read_tiledb(uris, rows=[]).count(local=True) == 0
