"""Uploads and deletes that are refused, unanswered, damaged or late."""

import itertools
from contextlib import suppress

import numpy as np
import pytest

import feeds
from feeds.core.errors import DataError, StorageError
from feeds.storage import gcs_client
from feeds.storage.stores import Stores
from tests.parquet_files import parquet_bytes, stored

RANDOM = np.random.default_rng(0)
DATA = RANDOM.bytes(3000) + b"\r\n--\r"
OLD, NEW = ({"id": RANDOM.permutation(rows).tolist()} for rows in (5, 8))


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(gcs_client, "FIRST_PAUSE", 0.001)


@pytest.fixture
def file(gcs):
    return f"{gcs.bucket()}/a b/é+%20"


@pytest.fixture
def store(gcs, file):
    return Stores(gcs.options)[file]


@pytest.mark.parametrize("exists", [False, True])
def test_an_upload_that_lands_late_is_void(gcs, store, file, exists):
    if exists:
        gcs.put(file, b"old")
    with gcs.faults(fail_at=1 + exists, failures=("late",), only="POST"):
        store.write(file, DATA)
    pinned = store.stat(file).result()
    assert gcs.land_late() == 1
    assert bytes(store.fetch(pinned, 0, pinned.size).result()) == DATA


def test_a_delete_that_lands_late_spares_the_next_object(gcs, store, file):
    store.write(file, b"old")
    with gcs.faults(fail_at=1, failures=("late",), only="DELETE"):
        store.delete([file, f"{file}-absent"])
    assert store.write(file, DATA, replace=False)
    assert gcs.land_late() == 1
    assert gcs.get(file) == DATA


@pytest.mark.parametrize("failure", ["garbled", "lost"])
@pytest.mark.parametrize("replace", [False, True])
def test_an_upload_that_is_damaged_or_unanswered_is_sent_again(gcs, store, file, failure, replace):
    gcs.traffic()
    with gcs.faults(fail_at=1, failures=(failure,)):
        assert store.write(file, DATA, replace=replace)
    assert gcs.get(file) == DATA
    assert sum(request.startswith("POST") for request in gcs.traffic().requests) == 2


def test_another_writers_object_is_kept_without_replace(gcs, store, file):
    gcs.put(file, DATA[::-1])
    assert not store.write(file, DATA, replace=False)
    assert gcs.get(file) == DATA[::-1]


def test_an_outage_while_writing_is_worth_a_restart(gcs, file, monkeypatch):
    monkeypatch.setenv("FEEDS_GCS_DEADLINE", "0.1")
    with gcs.faults(fail_every=1), pytest.raises(StorageError, match="Gave up"):
        write(gcs, file, NEW)


def write(gcs, url, columns, overwrite=False):
    feed = feeds.from_columns({name: np.array(values) for name, values in columns.items()})
    feed.write_parquet(url, overwrite=overwrite, storage_options=gcs.options, local=True)


def rows_at(gcs, url):
    """None if the folder does not open. One that opens must read."""
    try:
        feed = feeds.read_parquet(url, storage_options=gcs.options)
    except DataError:
        return None
    return stored(feed)


FAULTS = {
    "refused": {"failures": ("403",)},
    "unanswered": {"failures": ("lost",)},
    "unanswered, and the link is gone": {"failures": ("lost", "403"), "lasting": True},
    "late": {"failures": ("late",)},
}
STARTS = [(None, False), (None, True), ("ours", True), ("theirs", True)]
QUICK = [
    (None, False, "refused"),
    (None, False, "unanswered"),
    ("ours", True, "refused"),
    ("theirs", True, "unanswered, and the link is gone"),
]


@pytest.mark.parametrize(
    ("before", "overwrite", "fault"),
    [
        pytest.param(*start, fault, marks=() if (*start, fault) in QUICK else pytest.mark.slow)
        for start in STARTS
        for fault in FAULTS
    ],
)
def test_a_fault_at_any_request_of_write_parquet_leaves_the_old_rows_or_the_new(
    gcs, monkeypatch, before, overwrite, fault
):
    monkeypatch.setattr("feeds.formats.parquet.writer.GROUP_BYTES", 32)
    monkeypatch.setattr("feeds.formats.parquet.writer.GROUPS_PER_FILE", 1)
    is_fatal, outcomes = "403" in FAULTS[fault]["failures"], []
    for request in itertools.count(1):
        url = f"{gcs.bucket()}/rows"
        if before == "ours":
            write(gcs, url, OLD)
        if before == "theirs":
            gcs.put(f"{url}/a.parquet", parquet_bytes({"id": OLD["id"][:2]}))
            gcs.put(f"{url}/b/c.parquet", parquet_bytes({"id": OLD["id"][2:]}))
        gcs.traffic()
        has_finished = False
        with gcs.faults(fail_at=request, **FAULTS[fault]), suppress(DataError):
            write(gcs, url, NEW, overwrite)
            has_finished = True
        if not gcs.traffic().failures:
            assert has_finished
            break
        outcomes.append(rows_at(gcs, url))
        assert has_finished or is_fatal
        assert outcomes[-1] in ([NEW] if has_finished else [NEW, OLD if before else None])

        # With no link, a writer cannot say that it has given the folder up.
        is_taken = outcomes[-1] == NEW or "lasting" in FAULTS[fault]
        write(gcs, url, NEW, overwrite or is_taken)
        assert len(gcs.urls(url)) == 3  # two parts and their list
        feed = feeds.read_parquet(url, storage_options=gcs.options)
        gcs.land_late()
        assert stored(feed) == rows_at(gcs, url) == NEW
    assert len(outcomes) > 6
    assert not is_fatal or outcomes[0] != NEW
