"""Reading and writing in a bucket that fails."""

import contextlib
import random
import shutil
from functools import cache

import numpy as np
import pytest
import tiledb

import feeds
from feeds.core.errors import StorageError
from feeds.formats.tiledb import replacing
from tests.tiledb_arrays import columns

OLD, NEW = [1.0, 2.0, 3.0], [4.0, 5.0, 6.0, 7.0]
WINDOW = feeds.SlidingWindow(1)


def write(uri, values, config, overwrite=False):
    feed = feeds.from_columns({"data": np.array(values)})
    feed.write_tiledb(uri, config=config, overwrite=overwrite, local=True)


def stitch(uri, values, config, overwrite=False):
    stitcher = feeds.Stitcher(WINDOW, [len(values)], out=uri, config=config, overwrite=overwrite)
    if len(stitcher.missing()):
        stitcher.add(np.array(values)[:, None], WINDOW.origins([len(values)]))
    stitcher.result()


def read(uri, config):
    return columns(feeds.read_tiledb(uri, config=config))["data"]


def plain_read(uri, config):
    with tiledb.open(uri, ctx=context(tuple(config.items()))) as array:
        return array[:]["data"].tolist()


@cache
def context(settings):
    return tiledb.Ctx(dict(settings))


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    ("writer", "fault", "sample"),
    [
        (write, "refused", 3),
        (write, "outage", 2),
        (stitch, "multi-part", 1),
        pytest.param(write, "refused", None, marks=pytest.mark.slow),
        pytest.param(write, "outage", None, marks=pytest.mark.slow),
        pytest.param(write, "multi-part", None, marks=pytest.mark.slow),
        pytest.param(stitch, "multi-part", 30, marks=pytest.mark.slow),
    ],
)
@pytest.mark.filterwarnings("ignore:.*is left over")
def test_whichever_request_is_refused(gcs, tmp_path, writer, fault, overwrite, sample):
    """The old array or the new one opens, and a rerun finishes."""
    config = {"vfs.gcs.endpoint": gcs.endpoint} if fault == "multi-part" else gcs.tiledb_config

    def attempt(request):
        uri = gcs.upload(tmp_path / "old") if overwrite else f"{gcs.bucket()}/a"
        gcs.traffic()
        faults = {"fail_at": request, "failures": ("403",), "lasting": fault == "outage"}
        with gcs.faults(**faults), contextlib.suppress(feeds.DataError):
            writer(uri, NEW, config, overwrite)
            return uri, True
        return uri, False

    writer(tmp_path / "old", OLD, None)
    attempt(10**6)
    requests = range(1, len(gcs.traffic().requests) + 1)
    for request in random.Random(fault).sample(requests, sample or len(requests)):
        uri, has_finished = attempt(request)
        if has_finished or overwrite:
            assert read(uri, config) in ([NEW] if has_finished else [OLD, NEW]), request
            assert fault == "outage" or plain_read(uri, config) == read(uri, config), request
        else:
            with contextlib.suppress(feeds.DataError):
                assert read(uri, config) == NEW, request
        if not has_finished:
            writer(uri, NEW, config, overwrite)
            assert read(uri, config) == plain_read(uri, config) == NEW, request
            assert not [url for url in gcs.urls(uri) if "/feeds." in url], request


@pytest.mark.parametrize(
    ("writer", "place"), [(write, "disk"), (write, "bucket"), (stitch, "disk")]
)
def test_an_overwrite_that_stops_halfway_is_read_and_repeated(
    gcs, tmp_path, monkeypatch, writer, place
):
    uri = str(tmp_path / "a") if place == "disk" else f"{gcs.bucket()}/a"
    config = gcs.tiledb_config
    writer(uri, OLD, config)

    def copy_no_schema(source, target):
        if "__schema" in source:
            raise KeyboardInterrupt
        shutil.copyfile(source, target)

    monkeypatch.setattr(replacing, "_link", copy_no_schema)
    refusing = gcs.faults(only="copyTo", fail_at=2, lasting=True, failures=("403",))
    with refusing, pytest.raises((KeyboardInterrupt, feeds.DataError)):
        writer(uri, NEW, config, overwrite=True)
    monkeypatch.undo()
    assert read(uri, config) == NEW
    with pytest.raises(feeds.RecipeError, match="overwrite=True"):
        write(uri, OLD, config)
    doubled = feeds.read_tiledb(uri, config=config).map(lambda rows: {"data": 2 * rows["data"]})
    doubled.write_tiledb(uri, config=config, overwrite=True, local=True)
    assert read(uri, config) == plain_read(uri, config) == [8, 10, 12, 14]


def test_a_feed_that_opens_during_an_overwrite_outlasts_it(tmp_path, monkeypatch):
    uri, opened, link = str(tmp_path / "a"), [], replacing._link

    def open_and_link(source, target):
        opened.append(feeds.read_tiledb(uri))
        link(source, target)

    write(uri, OLD, None)
    monkeypatch.setattr(replacing, "_link", open_and_link)
    write(uri, NEW, None, overwrite=True)
    assert columns(opened[0])["data"] == NEW


def test_the_default_upload_is_in_parts(gcs):
    uri, values = f"{gcs.bucket()}/a", np.random.default_rng(0).random((1, 100_000))
    config = {"vfs.gcs.endpoint": gcs.endpoint, "vfs.gcs.multi_part_size": 2**17}
    gcs.traffic()
    write(uri, values, config)
    assert any("a0_var.tdb.part1." in request for request in gcs.traffic().requests)
    assert not [url for url in gcs.urls(uri) if url.endswith((".tmp", "__compose"))]
    back = feeds.read_tiledb(uri, config=config).batch(len(values)).peek()
    assert np.array_equal(back["data"], values)


@pytest.mark.parametrize(("failure", "retryable"), [("503", True), ("reset", True), ("403", False)])
def test_an_error_says_whether_to_try_again(gcs, failure, retryable):
    uri, config = f"{gcs.bucket()}/a", gcs.tiledb_config | {"vfs.gcs.request_timeout_ms": 1}
    with gcs.faults(fail_every=1, failures=(failure,)), pytest.raises(feeds.DataError) as raised:
        feeds.read_tiledb(uri, config=config)
    assert raised.value.retryable == isinstance(raised.value, StorageError) == retryable


@pytest.mark.parametrize("only", ["prefix=", "__fragment_metadata", "a0.tdb"])
def test_one_refused_token_changes_nothing(gcs, tmp_path, only):
    write(tmp_path / "a", OLD, None)
    uri = gcs.upload(tmp_path / "a")
    gcs.traffic()
    with gcs.faults(fail_at=1, only=only, failures=("401",), message="Invalid Credentials"):
        assert read(uri, gcs.tiledb_config) == OLD
    assert gcs.traffic().failures == {"401": 1}


def test_many_sources_and_epochs_share_one_client(gcs, tmp_path, monkeypatch):
    write(tmp_path / "a", OLD, None)
    uris = [gcs.upload(tmp_path / "a") for _ in range(3)]
    read(uris[0], gcs.tiledb_config)
    for name in ("Ctx", "VFS"):
        monkeypatch.setattr(getattr(tiledb, name), "__init__", None)
    parts = {uri: feeds.read_tiledb(uri, config=gcs.tiledb_config) for uri in uris}
    with feeds.mix(parts).batch(3).loader(local=True) as loader:
        assert len(list(loader)) == 3
        gcs.traffic()
        assert len(list(loader)) == 3
    assert not [request for request in gcs.traffic().requests if "prefix=" in request]


@pytest.mark.parametrize("scheme", ["gcs:/", "GS://"])
def test_ways_to_spell_a_bucket(gcs, scheme):
    uri = f"{gcs.bucket()}/a b"
    write(uri.replace("gs://", scheme), OLD, gcs.tiledb_config)
    assert read(uri, gcs.tiledb_config) == OLD
