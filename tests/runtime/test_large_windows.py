"""Windows that the manifest says are large, on real Ray: they come in several rounds."""

import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

import feeds
from tests.reading import local_ranks, steps, write_parts
from tests.runtime.watching import MB

pytestmark = pytest.mark.usefixtures("ray_cluster")


def said_to_be_large(folder, **columns):
    feed = feeds.read_parquet(write_parts(folder, **columns))
    feed._recipe.listed.manifest.nbytes[:] = 700 * MB // len(columns["id"])
    return feed


@pytest.mark.parametrize("kept", [3, 16_000])
def test_rounds_may_be_empty(tmp_path, kept):
    feed = said_to_be_large(tmp_path, id=list(np.arange(16_000).reshape(8, -1)))
    feed = feed.filter(lambda columns: columns["id"] < kept).shuffle(window="all").batch(500)
    loaders = feed.shards(2)
    assert steps(loaders) == steps(local_ranks(feed, 2))
    assert sum(loaders[0].stats()["dropped"].values()) == 16_000 - kept
    for loader in loaders:
        loader.close()


@pytest.mark.parametrize("count", [16, 16_000])
def test_ranks_get_an_opening_and_then_the_rest(tmp_path, count):
    feed = said_to_be_large(tmp_path, id=list(np.arange(count).reshape(8, -1)))
    feed = feed.shuffle().batch(global_size=count // 8)
    loaders = feed.shards(2)
    seen = steps(loaders)
    assert seen == steps(local_ranks(feed, 2))
    assert sorted(np.ravel(seen)) == list(range(count))
    once = loaders[0].stats()["bytes_read"]
    steps(loaders)
    assert loaders[0].stats()["bytes_read"] == 1.5 * once
    for loader in loaders:
        loader.close()


def test_an_error_that_the_opening_does_not_meet_comes_after_it(tmp_path):
    ids = np.arange(16_000).reshape(8, -1)
    feed = said_to_be_large(tmp_path, id=[pa.array(own, mask=own == 5) for own in ids])
    counts = []
    for is_local in (True, False):
        with feed.shuffle().batch(100).loader(local=is_local) as loader:
            with pytest.raises(feeds.DataError, match=r"'id'.* null"):
                list(loader)
            counts.append(loader.stats()["steps"])
    assert counts == [9, 9]


@pytest.mark.slow
def test_after_hurrying_a_freed_block_goes_with_its_last_view():
    """On a Ray that would not delete a freed block by itself for an hour."""
    script = """
import numpy as np, ray
from feeds.runtime.ray.freeing import hurry_deletion
from tests.runtime.watching import MB, eventually, store

ray.init(address="local", num_cpus=1, object_store_memory=1 << 30, include_dashboard=False)
view = ray.get(ray.put(np.ones(200 * MB, np.uint8)))
assert eventually(lambda: store().object_store_bytes_primary_copy < MB)
hurry_deletion()
assert view.all()
del view
assert eventually(lambda: store().object_store_bytes_used < MB)
"""
    settings = os.environ | {"RAY_free_objects_period_milliseconds": "3600000"}
    subprocess.run([sys.executable, "-c", script], env=settings, check=True, timeout=150)
