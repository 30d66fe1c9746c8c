"""Exactly once, one order, resume and a fixed snapshot, for every kind of array."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import feeds
from tests.reading import batches, local_ranks, steps
from tests.tiledb_arrays import columns, dense, matrix, table, write

ROWS = 60
IDS = np.arange(ROWS)
X = (np.arange(ROWS * 5).reshape(ROWS, 5) + 1) * (np.arange(ROWS * 5) % 13 == 0).reshape(ROWS, 5)
KINDS = ["dense", "matrix", "table", "joined"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arrays")
    dense(folder / "dense", x=X)
    matrix(folder / "matrix", X)
    table(folder / "table", IDS, x=X.sum(axis=1))
    return folder


@pytest.fixture(scope="module")
def bucket(folder, gcs):
    return gcs.upload(folder)


def opened(root, kind, **options):
    if kind == "joined":
        uris = {"x": f"{root}/matrix", "y": f"{root}/dense", "z": f"{root}/table"}
        return feeds.read_tiledb(uris, **options)
    return feeds.read_tiledb(f"{root}/{kind}", **options)


def shuffled(feed):
    return feed.shuffle(seed=1, window=16).batch(global_size=6)


def global_batches(loaders):
    return [sorted(row for rank in step for row in rank) for step in steps(loaders)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("place", ["folder", "bucket"])
def test_exactly_once_in_one_order_with_resume(request, kind, place):
    root = request.getfixturevalue(place)
    config = request.getfixturevalue("gcs").tiledb_config if place == "bucket" else None
    feed = shuffled(opened(root, kind, config=config))
    whole = batches(feed.loader(local=True))
    order = [row for batch in whole for row in batch["id"]]
    assert sorted(order) == IDS.tolist() != order
    values = X.sum(axis=1) if kind == "table" else X
    assert [row for batch in whole for row in batch["x"]] == values[order].tolist()

    ranks = local_ranks(feed, 2)
    begun = [[next(iter(rank))["id"].tolist() for rank in ranks] for _ in range(3)]
    state = json.loads(json.dumps(ranks[0].state_dict()))
    # A moved copy is the same data, so a state from the bucket resumes from the folder.
    resumed = local_ranks(shuffled(opened(request.getfixturevalue("folder"), kind)), 3)
    for loader in resumed:
        loader.load_state_dict(state)
    together = [sorted(one + other) for one, other in begun] + global_batches(resumed)
    assert together == [sorted(batch["id"]) for batch in whole]
    for loader in ranks:
        loader.close()


def test_ray_gives_the_same_batches_although_the_arrays_are_written_to(ray_cluster, gcs, tmp_path):
    dense(tmp_path / "dense", x=X)
    table(tmp_path / "table", IDS, x=IDS)
    remote = gcs.upload(matrix(tmp_path / "matrix", X))
    uris = {"x": remote, "y": tmp_path / "dense", "z": tmp_path / "table"}
    feed = shuffled(feeds.read_tiledb(uris, config=gcs.tiledb_config))
    local = feed.loader(local=True)
    expected = batches(local) + batches(local)
    write(str(tmp_path / "table"), IDS + 5, -IDS)  # before any worker has opened it
    with feed.loader() as loader:
        first = batches([next(iter(loader))])
        write(str(tmp_path / "dense"), np.s_[5 : ROWS + 5, :], -X)
        assert first + batches(loader) + batches(loader) == expected


def test_threads_may_read_one_array_at_once(folder):
    feed = opened(folder, "matrix")
    with ThreadPoolExecutor(4) as threads:
        assert all(found["x"] == X.tolist() for found in threads.map(columns, [feed] * 16))


def test_failing_requests_are_retried(bucket, gcs):
    feed = feeds.read_tiledb(f"{bucket}/table", config=gcs.tiledb_config).take(4)
    with gcs.faults(fail_every=12, failures=["503"]):
        assert columns(feed)["x"] == X.sum(axis=1)[:4].tolist()


def test_a_bucket_folder_lists_its_arrays(bucket, gcs):
    with pytest.raises(feeds.DataError, match=f"holds the arrays {bucket}/dense, "):
        feeds.read_tiledb(bucket.replace("gs://", "gcs://") + "/", config=gcs.tiledb_config)
    for missing in (f"{bucket}/den", "gs://no-such-bucket/a"):
        with pytest.raises(feeds.DataError, match=missing):
            feeds.read_tiledb(missing, config=gcs.tiledb_config)


@pytest.mark.parametrize(("status", "message"), [("401", "credentials"), ("403", "no permission")])
def test_a_refusal_says_how_to_log_in(bucket, gcs, status, message):
    with (
        gcs.faults(fail_every=1, failures=[status]),
        pytest.raises(feeds.DataError, match=f"{message}.*gcloud auth"),
    ):
        feeds.read_tiledb(f"{bucket}/dense", config=gcs.tiledb_config)
