"""Parquet from the emulator, with and without faults."""

import datetime
import logging
import pickle
import threading
import time
import traceback
from pathlib import Path

import google.auth.credentials
import google.auth.exceptions
import numpy as np
import pyarrow.parquet as pq
import pytest

import feeds
from feeds import DataError, FeedWarning, RecipeError
from feeds.core.errors import StorageError
from feeds.core.tally import Tally
from feeds.storage import gcs_client
from feeds.storage.stores import Stores
from tests.gcs_emulator import ALL_FAILURES
from tests.parquet_files import epoch, parquet_bytes, pieces, stored, write
from tests.reading import batches

SECRET = "very-secret-access-token"


class Token(google.auth.credentials.Credentials):
    """Credentials that renew without a server, after raising each of `failures`."""

    def __init__(self, *failures):
        super().__init__()
        self.failures = list(failures)

    def refresh(self, request):
        if self.failures:
            raise self.failures.pop()
        self.token, self.expiry = SECRET, datetime.datetime(2999, 1, 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clicks")
    for part in range(12):
        ids = np.arange(200 * part, 200 * part + 200)
        columns = {"id": ids, "tokens": [[i] * (i % 3) for i in ids], "word": ids.astype(str)}
        write(folder / f"day={part % 3}" / f"part-{part}.parquet", columns, row_group_size=50)
    return folder


@pytest.fixture(scope="module")
def url(gcs, folder):
    return gcs.upload(folder)


def shuffled(path, options=None, local=True, **more):
    feed = feeds.read_parquet(path, storage_options=options, **more)
    with feed.shuffle(seed=3, window=400).batch(64).loader(local=local) as loader:
        return batches(loader)


def test_gcs_gives_the_same_batches_as_a_disk(gcs, folder, url):
    expected = shuffled(folder)
    assert sorted(i for batch in expected for i in batch["id"]) == list(range(2400))
    assert shuffled(url, gcs.options) == expected


def test_ray_gives_them_too_with_one_request_in_ten_failing(gcs, folder, url, ray_cluster):
    gcs.traffic()
    with gcs.faults(fail_every=10):
        assert shuffled(url, gcs.options, local=False) == shuffled(folder)
    assert set(gcs.traffic().failures) == set(ALL_FAILURES)


def test_passing_faults_change_no_batch_and_skip_no_file(gcs, folder, url):
    gcs.traffic()
    with gcs.faults(fail_every=3, page_size=5):
        assert shuffled(url, gcs.options, on_bad_file="skip") == shuffled(folder)
    assert set(gcs.traffic().failures) == set(ALL_FAILURES)


def test_a_reply_that_never_comes_is_asked_for_again(gcs, folder, url, monkeypatch):
    monkeypatch.setenv("FEEDS_GCS_STALL", "0.05")
    gcs.traffic()
    with gcs.faults(fail_every=10, failures=("silence",)):
        assert shuffled(url, gcs.options) == shuffled(folder)
    assert gcs.traffic().failures["silence"] > 2


@pytest.mark.parametrize(
    ("recent", "stall"),
    [([], 3), ([0.01] * 7, 3), ([0.01] * 8, 0.4), ([0.25] * 9 + [10], 1.25), ([2] * 8, 3)],
)
def test_a_straggler_is_told_by_what_recent_reads_took(recent, stall):
    assert gcs_client.read_stall(recent, 3) == stall


def test_a_straggler_is_asked_for_again_long_before_the_stall_limit(gcs, folder, url, monkeypatch):
    monkeypatch.setenv("FEEDS_GCS_STALL", "1000")
    monkeypatch.setenv("FEEDS_GCS_DEADLINE", "30")
    feed = feeds.read_parquet(url, storage_options=gcs.options).shuffle(seed=3, window=400)
    gcs.traffic()
    with gcs.faults(fail_every=20, failures=("silence",)):
        assert batches(feed.batch(64).loader(local=True)) == shuffled(folder)
    assert gcs.traffic().failures["silence"]


def test_a_link_slower_than_the_stall_limit_still_delivers(gcs, url, monkeypatch):
    monkeypatch.setenv("FEEDS_GCS_STALL", "0.02")
    with gcs.faults(latency=0.1):
        feed = feeds.read_parquet(f"{url}/day=0/part-0.parquet", storage_options=gcs.options)
        assert stored(feed)["id"] == list(range(200))


def test_a_slow_body_that_keeps_coming_is_not_asked_for_again(gcs, monkeypatch):
    monkeypatch.setenv("FEEDS_GCS_STALL", "1")
    monkeypatch.setenv("FEEDS_GCS_DEADLINE", "1.2")
    file, values = f"{gcs.bucket()}/a.parquet", np.random.default_rng(0).random(100_000)
    gcs.put(file, parquet_bytes({"x": values}, use_dictionary=False))
    feed = feeds.read_parquet(file, storage_options=gcs.options)
    gcs.traffic()
    with gcs.faults(bytes_per_second=550_000):
        assert stored(feed)["x"] == values.tolist()
    assert gcs.traffic().data_bytes < 1.1 * values.nbytes


@pytest.mark.parametrize(
    ("failure", "reason"), [("503", "answered 503"), ("cut", "connection"), ("silence", "no reply")]
)
def test_a_lasting_fault_ends_at_the_deadline_and_is_no_bad_file(
    gcs, url, monkeypatch, failure, reason
):
    monkeypatch.setenv("FEEDS_GCS_DEADLINE", "0.5")
    monkeypatch.setattr(gcs_client, "WARNING_SECONDS", 0)
    with (
        gcs.faults(fail_every=1, failures=(failure,), only="part-3.parquet"),
        pytest.warns(FeedWarning, match="Still trying"),
        pytest.raises(
            StorageError, match=rf"Gave up on gs://.*part-3\.parquet after 0\.5 s.*{reason}"
        ),
    ):
        feeds.read_parquet(url, storage_options=gcs.options, on_bad_file="skip")


def test_listings_of_several_pages_and_every_form_of_url(gcs, url):
    bucket = url.removesuffix("/data")
    gcs.put(f"{url}/", b"")
    gcs.put(f"{url}/day=0/", b"")
    gcs.put(url, b"")
    forms = [
        url,
        f"{url}/",
        url.replace("gs:", "gcs:"),
        Path(url),
        bucket,
        f"{bucket}/**/*.parquet",
    ]
    with gcs.faults(page_size=5):
        for form in forms:
            assert feeds.read_parquet(form, storage_options=gcs.options).count(local=True) == 2400


def test_the_emulators_variable_is_followed(gcs, url, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", gcs.endpoint)
    assert feeds.read_parquet(url, storage_options={"token": "anon"}).count(local=True) == 2400


def test_only_a_new_source_sees_new_objects(gcs):
    bucket = gcs.bucket()
    gcs.put(f"{bucket}/a.parquet", parquet_bytes({"id": [1]}))
    old = feeds.read_parquet(bucket, storage_options=gcs.options)
    gcs.put(f"{bucket}/b.parquet", parquet_bytes({"id": [2]}))
    assert stored(feeds.read_parquet(bucket, storage_options=gcs.options)) == {"id": [1, 2]}
    assert stored(old) == {"id": [1]}


@pytest.mark.parametrize("deleted", [False, True])
def test_an_object_that_is_replaced_or_deleted_is_named(gcs, deleted):
    file, options = f"{gcs.bucket()}/a.parquet", {"compression": "none", "use_dictionary": False}
    gcs.put(file, parquet_bytes({"id": [1, 2, 3]}, **options))
    feed = feeds.read_parquet(file, storage_options=gcs.options)
    assert epoch(feed)[0] == [1, 2, 3]
    gcs.put(file, parquet_bytes({"id": [3, 2, 1]}, **options))  # the same size and footer
    if deleted:
        gcs.delete(file)
    with pytest.raises(DataError, match=f"{file} was replaced, changed or deleted"):
        epoch(feed)


def test_two_columns_of_fifty_fetch_little_more_than_their_bytes(gcs, tmp_path):
    rng = np.random.default_rng(0)
    columns = {f"c{i}": rng.random(20_000) for i in range(50)}
    file = write(tmp_path / "a.parquet", columns, row_group_size=10_000, use_dictionary=False)
    groups = map(pq.read_metadata(file).row_group, range(2))
    wanted = sum(group.column(i).total_compressed_size for group in groups for i in (7, 30))
    url = gcs.upload(tmp_path)
    gcs.traffic()
    feed, tally = feeds.read_parquet(url, storage_options=gcs.options), Tally()
    assert sum(len(rows) for _, rows in pieces(feed, columns=["c7", "c30"], tally=tally)) == 20_000
    assert wanted <= gcs.traffic().data_bytes < 1.5 * wanted
    assert tally.bytes_read == wanted


def test_whole_rows_are_asked_for_without_waiting_for_the_footer(gcs, folder):
    feed = feeds.read_parquet(gcs.upload(folder), storage_options=gcs.options)
    gcs.traffic()
    with gcs.faults(fail_every=1, failures=("503",)):
        reading = threading.Thread(target=stored, args=(feed,))
        reading.start()
        ranges, deadline = set(), time.monotonic() + 20
        while len(ranges) < 24 and time.monotonic() < deadline:
            time.sleep(0.02)
            ranges |= set(gcs.traffic().requests)
    reading.join()
    assert len(ranges) == 24  # each file's footer and its data, before any has come


def test_tiny_row_groups_share_a_request(gcs):
    file = f"{gcs.bucket()}/a.parquet"
    gcs.put(file, parquet_bytes({"id": range(1000), "x": range(1000)}, row_group_size=10))
    feed = feeds.read_parquet(file, storage_options=gcs.options)
    gcs.traffic()
    assert stored(feed)["x"] == list(range(1000))
    assert len(gcs.traffic().requests) == 2  # the footer, and the data


@pytest.mark.parametrize(
    ("status", "token", "message", "expected"),
    [
        ("401", "anon", "Anonymous caller", "401.*no credentials.*gcloud auth"),
        ("403", Token(), "Denied", "403.*roles/storage.objectViewer"),
        ("400", Token(), "Bucket is a requester pays bucket", '"requester_pays": "PROJECT"'),
    ],
)
def test_a_refusal_says_which_and_is_not_retried(gcs, url, status, token, message, expected):
    gcs.traffic()
    with (
        gcs.faults(fail_every=1, failures=(status,), message=message),
        pytest.raises(DataError, match=expected) as caught,
    ):
        feeds.read_parquet(url, storage_options=gcs.options | {"token": token})
    assert not caught.value.retryable
    assert len(gcs.traffic().requests) == 1


def test_a_missing_bucket_key_file_or_option_is_named(gcs, url):
    with pytest.raises(DataError, match="no bucket gs://absent"):
        feeds.read_parquet("gs://absent/data", storage_options=gcs.options)
    with pytest.raises(DataError, match=r"key file .* is not on this node"):
        feeds.read_parquet(url, storage_options=gcs.options | {"token": "absent.json"})
    with pytest.raises(RecipeError, match=r"no option 'tokn'\. Did you mean 'token'"):
        feeds.read_parquet(url, storage_options=gcs.options | {"tokn": "anon"})


def test_every_request_names_the_project_that_pays(gcs, url):
    gcs.traffic()
    stored(feeds.read_parquet(url, storage_options=gcs.options | {"requester_pays": "mine"}))
    assert {"userProject=mine" in request for request in gcs.traffic().requests} == {True}


def test_renewing_credentials_is_retried_unless_they_are_refused(gcs, url):
    flaky = Token(
        google.auth.exceptions.TransportError(), google.auth.exceptions.RefreshError(retryable=True)
    )
    assert feeds.read_parquet(url, storage_options=gcs.options | {"token": flaky}).schema
    revoked = Token(google.auth.exceptions.RefreshError("invalid_grant"))
    with pytest.raises(DataError, match=r"expired or are invalid.*gcloud auth"):
        feeds.read_parquet(url, storage_options=gcs.options | {"token": revoked})


def test_credentials_reach_no_log_error_repr_snapshot_or_state(gcs, url, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    options, snapshot = gcs.options | {"token": Token()}, tmp_path / "snapshot.json"
    feed = feeds.read_parquet(url, storage_options=options, snapshot=snapshot).batch(8)
    with feed.loader(local=True) as loader:
        next(iter(loader))
        texts = [repr(feed), repr(loader), repr(loader.state_dict()), snapshot.read_text()]
    with gcs.faults(fail_every=1, failures=("403",), message=f"Bad token {SECRET}"):
        for token in (Token(), {"type": "service_account", "private_key": SECRET}):
            with pytest.raises(DataError) as caught:
                feeds.read_parquet(url, storage_options=options | {"token": token})
            texts += traceback.format_exception(caught.value)
    assert SECRET not in "".join([*texts, caplog.text])


@pytest.mark.parametrize("token", [lambda: "anon", Token])
def test_sources_epochs_and_tasks_share_one_client(gcs, url, monkeypatch, token):
    made = []
    monkeypatch.setattr("feeds.storage.gcs._clients", {})
    monkeypatch.setattr(
        "feeds.storage.gcs.GcsClient", lambda given: made.append(1) or gcs_client.GcsClient(given)
    )
    options, file = gcs.options | {"token": token()}, f"{url}/day=0/part-0.parquet"
    for _ in range(20):
        feed = feeds.read_parquet(file, storage_options=dict(options))
        assert len(stored(pickle.loads(pickle.dumps(feed)))["id"]) == 200
    assert len(made) == 1
    feeds.read_parquet(file, storage_options=options | {"token": Token()})
    assert len(made) == 2


@pytest.mark.parametrize("rows", [1, 20_000])
def test_an_object_stored_with_gzip_is_an_error_at_once(gcs, rows):
    file = f"{gcs.bucket()}/a.parquet"
    gcs.put(file, parquet_bytes({"x": np.random.default_rng(0).random(rows)}), gzipped=True)
    gcs.traffic()
    with pytest.raises(DataError, match=f"{file} is stored with Content-Encoding 'gzip'") as caught:
        feeds.read_parquet(file, storage_options=gcs.options, on_bad_file="skip")
    assert not caught.value.retryable
    assert sum("alt=media" in request for request in gcs.traffic().requests) == 1


def test_a_small_file_stored_with_gzip_is_read_whole_up_to_its_limit(gcs):
    file, text = f"{gcs.bucket()}/vocab.json", b"[" + b"0, " * 10_000 + b"0]"
    gcs.put(file, text, gzipped=True)
    store = Stores(gcs.options)[file]
    assert store.read(file, len(text)) == text
    with pytest.raises(DataError, match="unpacks to more than the 1,000 bytes"):
        store.read(file, 1000)
