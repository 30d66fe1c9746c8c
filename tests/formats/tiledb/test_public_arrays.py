"""Arrays written by TileDB 1.4 to 2.27 and by SOMA give what TileDB-Py gives."""

import tarfile

import numpy as np
import pandas as pd
import pytest
import tiledb

import feeds
from tests.tiledb_arrays import columns

TABLES = [
    "dense-int64-v10",
    "dense-pca-variance-v18",
    "dense-strings-v10",
    "pbmc-small-obs-v22",
    "pbmc-small-var-v22",
    "pbmc3k-obs-v16",
    "pbmc3k-obs-v22",
    "sparse-three-dims-v22",
]
MATRICES = {
    "pbmc-small-counts-fixed-domain-v22": (80, 230),
    "pbmc-small-counts-v22": (80, 230),
    "pbmc3k-pca-v18": (2638, 50),
    "sparse-coords-v1": (4, 11),
}
EMPTY = "sparse-empty-v11"


@pytest.fixture(scope="module")
def arrays(shared_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("public")
    with tarfile.open(shared_data / "tiledb" / "tiledb-arrays.tar.gz") as packed:
        packed.extractall(folder, filter="data")
    root = folder / "tiledb-arrays"
    assert {path.name for path in root.iterdir()} == {*TABLES, *MATRICES, EMPTY}
    return root


@pytest.mark.parametrize("name", TABLES)
def test_tables(arrays, name):
    found = columns(feeds.read_tiledb(arrays / name))
    with tiledb.open(str(arrays / name)) as array:
        stored, key = array[:], array.dim(0).name
    if isinstance(stored, np.ndarray):
        stored = {"data": stored}
    stored.setdefault(key, np.arange(len(next(iter(stored.values())))))
    order = np.argsort(stored[key], kind="stable")
    assert found == {
        column: [v.decode() if isinstance(v, bytes) else v for v in values[order].tolist()]
        for column, values in stored.items()
    }


@pytest.mark.parametrize("name", MATRICES)
def test_matrices(arrays, name):
    ids, values = columns(feeds.read_tiledb(arrays / name)).values()
    with tiledb.open(str(arrays / name)) as array:
        cells = array[:]
        rows, places = (cells[dimension.name] for dimension in array.domain)
        expected = np.zeros(MATRICES[name])
        expected[rows - rows.min(), places] = cells[array.attr(0).name]
    assert ids == list(range(rows.min(), rows.max() + 1))
    assert values == expected.tolist()


def test_the_empty_one_says_so(arrays):
    with pytest.raises(feeds.DataError, match="is empty"):
        feeds.read_tiledb(arrays / EMPTY)


def test_counts_join_their_table(arrays):
    uris = {"x": arrays / "pbmc-small-counts-v22", "obs": arrays / "pbmc-small-obs-v22"}
    found = columns(feeds.read_tiledb(uris).shuffle())
    assert np.sum(found["x"]) == 19_633
    assert np.sum(found["x"], axis=1).tolist() == found["obs.nCount_RNA"]


def test_a_filter_on_the_table_and_labels_from_parquet(arrays, tmp_path):
    uris = {"x": arrays / "pbmc-small-counts-v22", "obs": arrays / "pbmc-small-obs-v22"}
    with tiledb.open(str(uris["obs"])) as array:
        obs = pd.DataFrame(array[:]).set_index("soma_joinid")
    kept = obs.query("groups == 'g1' and nFeature_RNA > 50")
    obs[::-1].to_parquet(tmp_path / "obs.parquet")
    for labels in (uris["obs"], tmp_path / "obs.parquet"):
        wanted = [("obs.groups", "=", "g1"), ("obs.nFeature_RNA", ">", 50)]
        found = columns(feeds.read_tiledb(uris | {"obs": labels}, filter=wanted))
        assert 10 < len(kept) < 40
        assert found["soma_dim_0"] == kept.index.tolist()
        assert np.sum(found["x"], axis=1).tolist() == kept["nCount_RNA"].tolist()
