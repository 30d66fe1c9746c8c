"""Every spelling of a place has one meaning."""

from pathlib import Path

import pytest

from feeds import RecipeError
from feeds.storage.places import full_path, is_url, parent


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("/tmp/a%20b/", "/tmp/a%20b"),
        ("file:///tmp/a%20b", "/tmp/a b"),
        ("FILE://localhost/tmp/a%20b/", "/tmp/a b"),
        ("file:/tmp/a%2520b", "/tmp/a%20b"),
        (Path("file:///tmp/a b"), "/tmp/a b"),
        (Path("/tmp/é #?\udcff").as_uri(), "/tmp/é #?\udcff"),
        ("file://data", "/data"),
        ("~/data", "/home/me/data"),
        ("run:/a", "/run:/a"),
        ("/tmp/gs://b", "/tmp/gs:/b"),
        ("gcs:/b/x", "gs://b/x"),
        ("GS://b/a%20b#1/", "gs://b/a%20b#1"),
        (Path("gs://b/x"), "gs://b/x"),
        ("gs://b/", "gs://b"),
    ],
)
def test_a_place_is_parsed(given, meant, monkeypatch):
    monkeypatch.chdir("/")
    monkeypatch.setenv("HOME", "/home/me")
    assert full_path(given, "call") == full_path(given, "call", any_scheme=True) == meant
    assert full_path(meant, "call") == meant
    assert is_url(meant) == meant.startswith("gs://")


@pytest.mark.parametrize("given", ["s3://b/x/", "S3://b/x", Path("s3://b/x")])
def test_another_scheme_is_never_a_local_folder(given):
    assert full_path(given, "call") == full_path(given, "call", any_scheme=True) == "s3://b/x"
    assert parent("s3://b/x") == "s3://b"


def test_pyarrows_own_form_of_a_gcs_url_is_passed_on():
    url = "gs://anonymous@b/run?retry_limit_seconds=5"
    assert full_path(url, "call", any_scheme=True) == url


@pytest.mark.parametrize("given", ["", None, 3, "gs://", "gs:///x", "a\0", "file:///a%00"])
def test_what_is_no_place_is_refused(given):
    with pytest.raises(RecipeError, match=r"^call"):
        full_path(given, "call", any_scheme=True)


@pytest.mark.parametrize("url", ["https://host/a?signature=secret", "ftp://me:secret@host/a"])
def test_a_url_with_a_secret_is_refused_and_not_shown(url):
    with pytest.raises(RecipeError, match="Pass them in storage_options") as caught:
        full_path(url, "call")
    assert "secret" not in str(caught.value)
