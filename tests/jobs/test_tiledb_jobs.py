import importlib
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiledb

import feeds
from tests.jobs.running import ROOT, run_job
from tests.tiledb_arrays import columns, dense


@pytest.mark.slow
def test_pages_writes_an_array_and_learns_from_it(ray_cluster, tmp_path):
    job = run_job("pages", "--rows", 1500, "--epochs", 1, "--batch-size", 32, storage=tmp_path)
    # Without the page, a token is one of 8 × 32.
    assert job.metrics["valid_loss"] < math.log(8 * 32) - 1
    schema = feeds.read_tiledb(tmp_path / "data" / "pages-1500").schema
    assert schema["box"] == feeds.Field("float32", (None, 10))
    assert schema["image"] == feeds.Field("uint8", (3, 3, 224))


def test_pages_takes_the_flat_layout_too(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "jobs")
    pages = importlib.import_module("pages")
    uri = dense(tmp_path / "a", first=1, features=np.ones((4, 3240), np.float32))
    shapes = [(1, 512), (1, 512), (10, 10), (10, 10), (3, 3, 224)]
    with tiledb.open(uri, "w") as array:
        array.meta.update({f"shape_{n}": shape for n, shape in enumerate(shapes, 1)})
    feed = pages.read_pages(uri)
    losses = pages.score(pages.Model(feed.schema), feed.peek())["loss"]
    assert losses.shape == (4 * 512 // pages.HIDE_EVERY,)
    assert losses.isfinite().all()


@pytest.mark.slow
def test_convert_goes_to_tiledb_and_back(ray_cluster, tmp_path):
    ids = range(300)
    table = pa.table(
        {
            "id": pa.array(ids, pa.int32()),
            "maybe": [None if n % 3 else 2**53 + n for n in ids],
            "text": [f"é{n}" for n in ids],
            "tokens": [list(range(n % 4)) for n in ids],
        }
    )
    pq.write_table(table, tmp_path / "in.parquet", row_group_size=50)
    assert "Wrote 300 rows" in run_job("convert", tmp_path / "in.parquet", tmp_path / "a").output
    assert columns(feeds.read_tiledb(tmp_path / "a", columns="id")) == {"id": list(ids)}
    run_job("convert", tmp_path / "a", tmp_path / "out", "--to", "parquet")
    assert pq.read_table(tmp_path / "out").to_pydict() == table.to_pydict()
