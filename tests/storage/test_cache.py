import pickle
import subprocess
import sys

import numpy as np
import pytest

import feeds
from feeds import FeedWarning
from feeds.storage import cache as cache_module
from feeds.storage.cache import DiskCache
from tests.parquet_files import epoch, parquet_bytes, stored


@pytest.fixture(scope="module")
def url(gcs):
    bucket = gcs.bucket()
    for part in range(4):
        ids = np.arange(6000 * part, 6000 * part + 6000)
        columns = {"id": ids, "unused": ids / 3, "x": ids * 2}
        gcs.put(f"{bucket}/{part}.parquet", parquet_bytes(columns, row_group_size=1000))
    return bucket


@pytest.fixture
def read(gcs, url, tmp_path):
    def opened(**options):
        options = {"cache": tmp_path / "cache", "storage_options": gcs.options, **options}
        return feeds.read_parquet(url, columns=["id", "x"], **options)

    return opened


EXPECTED = {"id": list(range(24_000)), "x": list(range(0, 48_000, 2))}


def entries(folder):
    return sorted(folder.glob("**/feeds-cache-v1/??/*"))


def test_a_second_epoch_in_another_order_fetches_nothing(gcs, read):
    feed = read()
    first, _ = epoch(feed.shuffle(seed=0, window=8000))
    assert gcs.traffic().data_bytes > 0
    second, _ = epoch(feed.shuffle(seed=1, window=5000))
    assert gcs.traffic().requests == []
    assert first != second
    assert sorted(first) == sorted(second) == EXPECTED["id"]


def test_a_second_epoch_on_ray_fetches_nothing(gcs, read, ray_cluster):
    feed = read().shuffle(window=8000).batch(4096)
    for is_first in (True, False):
        with feed.loader() as loader:  # closed, so that no task is left to fetch anything later
            loader.set_epoch(0 if is_first else 1)
            ids = [value for batch in loader for value in batch["id"].tolist()]
        assert sorted(ids) == EXPECTED["id"]
        assert (gcs.traffic().data_bytes > 0) == is_first


def test_another_process_finds_the_footers_and_the_data(gcs, tmp_path):
    file = f"{gcs.bucket()}/a.parquet"
    gcs.put(file, parquet_bytes(EXPECTED))
    script = "import pickle, sys; from tests.parquet_files import stored;"
    script += "print(sum(stored(pickle.load(sys.stdin.buffer))['id']))"
    feed = feeds.read_parquet(file, storage_options=gcs.options, cache=tmp_path)
    stored(feed)
    gcs.traffic()
    output = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(feed))
    assert int(output) == sum(EXPECTED["id"])
    assert gcs.traffic().requests == []


def test_a_new_generation_is_not_served_the_old_bytes(gcs, tmp_path):
    file, options = f"{gcs.bucket()}/a.parquet", {"compression": "none", "use_dictionary": False}
    for ids in ([1, 2, 3], [3, 2, 1]):  # the same size and footer
        gcs.put(file, parquet_bytes({"id": ids}, **options))
        feed = feeds.read_parquet(file, storage_options=gcs.options, cache=tmp_path)
        assert stored(feed) == {"id": ids}


def test_torn_swapped_and_deleted_entries_are_fetched_again(gcs, read, tmp_path):
    feed = read()
    stored(feed)
    files = entries(tmp_path)
    for number, file in enumerate(files):
        data = file.read_bytes()
        flipped = data[:99] + bytes([data[99] ^ 1]) + data[100:]
        damages = [data[:-9], bytes(len(data)), flipped, data + b"!", files[-1].read_bytes(), b""]
        file.write_bytes(damages[number % 6])
    files[0].unlink()
    (tmp_path / "cache" / "feeds-cache-v1" / "used").write_text("torn")
    assert stored(feed) == EXPECTED
    gcs.traffic()
    assert stored(feed) == EXPECTED
    assert gcs.traffic().data_bytes == 0


def test_a_small_cache_stays_under_its_cap_and_deletes_only_its_own(read, tmp_path):
    (tmp_path / "cache" / "ab").mkdir(parents=True)
    (tmp_path / "cache" / "ab" / "mine").write_bytes(bytes(99_000))
    feed = read(cache_bytes=60_000)
    assert stored(feed) == stored(feed) == EXPECTED
    assert 0 < sum(file.stat().st_size for file in entries(tmp_path)) <= 60_000
    assert (tmp_path / "cache" / "ab" / "mine").exists()


def test_a_cache_that_cannot_be_written_warns_and_the_run_goes_on(read, tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.warns(FeedWarning, match="Cannot add to the cache"):
        assert stored(read()) == EXPECTED


def test_a_nearly_full_disk_is_left_alone(read, tmp_path, monkeypatch):
    usage = cache_module.shutil.disk_usage(tmp_path)._replace(total=10**10, free=10**8)
    monkeypatch.setattr(cache_module.shutil, "disk_usage", lambda path: usage)
    with pytest.warns(FeedWarning, match="nearly full"):
        assert stored(read()) == EXPECTED
    assert entries(tmp_path) == []


HAMMER = """
import random, sys
from feeds.storage.cache import DiskCache
cache, hits, rng = DiskCache(sys.argv[1], 100_000), 0, random.Random(sys.argv[2])
for key in rng.choices(range(40), k=200):
    data = bytes([key]) * 4092
    if (found := cache.get(str(key), len(data))) is None:
        cache.put(str(key), data)
    else:
        assert found == data
        hits += 1
assert hits
"""


def test_processes_share_a_full_cache_safely(tmp_path):
    command = [sys.executable, "-c", HAMMER, tmp_path]
    running = [subprocess.Popen([*command, str(seed)]) for seed in range(3)]
    assert [process.wait() for process in running] == [0, 0, 0]
    assert sum(file.stat().st_size for file in entries(tmp_path)) <= 100_000


def test_an_entry_is_stored_as_version_1_lays_down(tmp_path):
    DiskCache(str(tmp_path), 10**6).put("key", b"data")
    (entry,) = entries(tmp_path)
    assert (entry.name, entry.read_bytes()) == (
        "2c70e12b7a0646f92279f427c7b38e7334d8e538",
        b"data4\x91\xf7I",
    )
