"""google-auth's own credentials, against the emulator's token server."""

import datetime
import pickle
import time

import google.auth.exceptions
import google.oauth2.credentials
import pytest

import feeds
from feeds.core.errors import DataError, StorageError
from feeds.storage import gcs_client
from tests.parquet_files import parquet_bytes, stored

ROWS = {"id": [1, 2, 3]}


class NodeLogin(google.oauth2.credentials.Credentials):
    """Wraps every failure as the credentials of a GCE or GKE node do."""

    def refresh(self, request):
        try:
            reply = request(self.token_uri, method="POST")
            if reply.status != 200:
                raise google.auth.exceptions.TransportError(reply.status)
        except google.auth.exceptions.TransportError as error:
            raise google.auth.exceptions.RefreshError(error) from error
        super().refresh(request)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(gcs_client, "FIRST_PAUSE", 0.001)


@pytest.fixture(scope="module")
def url(gcs):
    gcs.put(file := f"{gcs.bucket()}/a.parquet", parquet_bytes(ROWS))
    return file


def login(gcs, seconds_left=3600, kind=NodeLogin):
    expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=seconds_left)
    return kind(
        "first",
        expiry=expiry.replace(tzinfo=None),
        token_uri=f"{gcs.endpoint}/token",
        refresh_token="r",
        client_id="i",
        client_secret="s",
    )


def read(gcs, url, token):
    return stored(feeds.read_parquet(url, storage_options=gcs.options | {"token": token}))


@pytest.mark.parametrize("anonymous", [False, True])
def test_a_401_now_and_then_changes_no_row(gcs, url, anonymous):
    gcs.traffic()
    with gcs.faults(fail_every=2, failures=("401",), message="Invalid Credentials", only="/b/"):
        assert read(gcs, url, "anon" if anonymous else login(gcs)) == ROWS
    assert gcs.traffic().failures["401"] > 1


def test_a_token_that_is_revoked_before_its_time_is_renewed(gcs, url):
    token = login(gcs, kind=google.oauth2.credentials.Credentials)
    with gcs.faults(revoked="first"):
        assert read(gcs, url, token) == ROWS
    assert token.token.startswith("token-")


@pytest.mark.parametrize("failure", ["503", "reset"])
def test_a_good_token_serves_while_its_server_is_down(gcs, url, monkeypatch, failure):
    monkeypatch.setenv("FEEDS_GCS_DEADLINE", "5")
    with gcs.faults(fail_every=1, failures=(failure,), only="/token"):
        assert read(gcs, url, login(gcs, seconds_left=60)) == ROWS


def test_a_token_is_renewed_before_it_ends(gcs, url):
    token = login(gcs, seconds_left=60)
    assert read(gcs, url, token) == ROWS
    deadline = time.monotonic() + 20
    while token.token == "first" and time.monotonic() < deadline:
        time.sleep(0.01)
    assert token.token.startswith("token-")


def test_an_ended_token_waits_for_its_server(gcs, url):
    gcs.traffic()
    with gcs.faults(fail_at=1, failures=("reset",), only="/token"):
        assert read(gcs, url, login(gcs, seconds_left=-1)) == ROWS
    assert gcs.traffic().failures["reset"] == 1


@pytest.mark.parametrize(
    ("failure", "seconds_left", "revoked"), [("502", -1, ""), ("reset", 3600, "first")]
)
def test_a_token_server_that_stays_down_is_worth_a_restart(
    gcs, url, monkeypatch, failure, seconds_left, revoked
):
    monkeypatch.setenv("FEEDS_GCS_DEADLINE", "0.3")
    with (
        gcs.faults(fail_every=1, failures=(failure,), only="/token", revoked=revoked),
        pytest.raises(StorageError, match="Gave up"),
    ):
        read(gcs, url, login(gcs, seconds_left))


@pytest.mark.parametrize(
    ("kind", "status", "only", "said", "requests"),
    [
        (google.oauth2.credentials.Credentials, "400", "/token", "expired or are invalid", 1),
        (NodeLogin, "404", "/token", "expired or are invalid", 1),  # a node with no account
        (NodeLogin, "401", "/b/", "not accepted", gcs_client.GIVE_UP_AFTER),
    ],
)
def test_bad_credentials_fail_after_few_requests(gcs, url, kind, status, only, said, requests):
    gcs.traffic()
    with (
        gcs.faults(fail_every=1, failures=(status,), only=only),
        pytest.raises(DataError, match=f"{said}.*gcloud auth") as caught,
    ):
        read(gcs, url, login(gcs, -1, kind))
    assert not caught.value.retryable
    assert gcs.traffic().failures[status] == requests


def test_a_process_that_found_no_credentials_looks_again(gcs, url, monkeypatch):
    found = [login(gcs), None, login(gcs)]
    monkeypatch.setattr(
        "gcsfs.credentials.GoogleCredentials.connect",
        lambda self, method: setattr(self, "credentials", found.pop(0)),
    )
    monkeypatch.setattr("feeds.storage.gcs._clients", clients := {})
    sent = pickle.dumps(feeds.read_parquet(url, storage_options={"endpoint_url": gcs.endpoint}))
    clients.clear()  # as in a worker
    with (
        gcs.faults(fail_every=1, failures=("401",), message="Anonymous caller"),
        pytest.raises(StorageError, match="found where the feed was opened"),
    ):
        stored(pickle.loads(sent))
    assert stored(pickle.loads(sent)) == ROWS
    assert not found
