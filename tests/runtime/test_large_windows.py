"""Windows that the manifest says are large, on real Ray: they come in several rounds."""

import os
import subprocess
import sys
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
import ray

import feeds
from tests.reading import batches, local_ranks, steps, write_parts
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
def test_several_dealers_give_an_opening_and_a_later_windows_error(tmp_path):
    ids = np.arange(16_000).reshape(16, -1)
    nulls = [pa.array(own, mask=own == 5) for own in ids]
    feed = said_to_be_large(tmp_path, id=nulls).shuffle(seed=0, window=8000)

    def until_error(loaders):
        seen = []
        with pytest.raises(feeds.DataError, match="null"):
            seen.extend([one["id"].tolist() for one in step] for step in zip(*loaders, strict=True))
        for loader in loaders:
            loader.close()
        return seen

    feed = feed.batch(global_size=100)
    expected = until_error(local_ranks(feed, 5, ranks_per_node=1))
    assert len(expected) == 79  # the first window's
    assert until_error(feed.shards(5, ranks_per_node=1)) == expected


@pytest.mark.slow
def test_a_dealer_may_die_during_the_opening(tmp_path):
    feed = said_to_be_large(tmp_path, id=list(np.arange(16_000).reshape(8, -1)))
    feed = feed.shuffle().batch(100)
    with feed.loader(prefetch=0, pools_ahead=1) as loader:
        loader.skip(2)
        seen = batches(islice(loader, 1))
        ray.kill(loader._running.server.links[0].dealer)
        seen += batches(loader)
    assert seen == batches(feed.loader(local=True))[2:]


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
