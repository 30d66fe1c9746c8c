from pathlib import Path

import numpy as np
import pytest
import tiledb

import feeds
from feeds.formats.tiledb.address import Address
from tests.tiledb_arrays import columns, create, dense, dim


def test_a_group_or_a_folder_lists_its_arrays(tmp_path):
    tiledb.Group.create(str(tmp_path / "group"))
    inside, outside = (dense(tmp_path / name, x=np.arange(3)) for name in ("group/x", "far"))
    with tiledb.Group(str(tmp_path / "group"), "w") as group:
        group.add(outside)
    with pytest.raises(feeds.DataError, match=f"is a group.* {inside}, {outside}\\. "):
        feeds.read_tiledb(tmp_path / "group")
    with pytest.raises(feeds.DataError, match=f"is a folder.* {outside}, {inside}\\. "):
        feeds.read_tiledb(tmp_path)


def test_what_is_no_array(tmp_path):
    with pytest.raises(feeds.DataError, match="missing does not exist"):
        feeds.read_tiledb(tmp_path / "missing")
    (tmp_path / "file").write_text("x")
    for path in (tmp_path, tmp_path / "file"):
        with pytest.raises(feeds.DataError, match="is not a TileDB array"):
            feeds.read_tiledb(path)


@pytest.mark.parametrize("file", ["__schema/__1*", "__fragments/*/__fragment_metadata.tdb"])
def test_a_damaged_array_is_named(tmp_path, file):
    uri = dense(tmp_path / "a", x=np.arange(3))
    damaged = next((tmp_path / "a").glob(file))
    damaged.write_bytes(damaged.read_bytes()[:40])
    with pytest.raises(feeds.DataError, match=f"Cannot read {uri}"):
        feeds.read_tiledb(uri)


def test_empty_arrays(tmp_path):
    line = feeds.read_tiledb(create(tmp_path / "a", [dim("id", 0, 9)], {"x": np.int8}))
    assert line.count(local=True) == 0
    with pytest.raises(feeds.DataError, match=r"(?i)no rows"):
        columns(line)
    with pytest.raises(feeds.DataError, match="is empty"):
        feeds.read_tiledb(create(tmp_path / "b", [dim("id", 0, 9), dim("c", 0, 9)], {"x": "i1"}))


def test_ways_to_spell_a_path(tmp_path, monkeypatch):
    uri = dense(tmp_path / "a é [1]%20", x=np.arange(3))
    monkeypatch.chdir(tmp_path)
    spelt = [feeds.read_tiledb(one) for one in ("a é [1]%20", f"{uri}/", Path(uri).as_uri())]
    monkeypatch.chdir("/")
    assert [columns(feed)["x"] for feed in spelt] == [[0, 1, 2]] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": "X"}, "Did you mean 'x'"),
        ({"shape": (3,)}, "is dense"),
        ({"shape": 3}, "a size for each dimension"),
        ({"timestamp": -1}, "whole number"),
        ({"timestamp": "today"}, "whole number"),
        ({"config": "fast"}, "dict of TileDB settings"),
        ({"config": {"sm.dedup_coords": "maybe"}}, "refuses config="),
    ],
)
def test_bad_arguments(tmp_path, options, message):
    with pytest.raises(feeds.RecipeError, match=message):
        feeds.read_tiledb(dense(tmp_path / "a", x=np.arange(3)), **options)


@pytest.mark.parametrize("uri", [None, "", {}, {1: "a"}, ["a", "b"]])
def test_bad_uris(uri):
    with pytest.raises(feeds.RecipeError, match="read_tiledb"):
        feeds.read_tiledb(uri)


def test_a_key_opens_an_encrypted_array_and_is_never_shown(tmp_path):
    key = "0123456789abcdeF0123456789abcdeF"
    config = {"sm.encryption_type": "AES_256_GCM", "sm.encryption_key": key}
    feeds.from_columns({"x": [1, 2]}).write_tiledb(tmp_path / "a", config=config, local=True)
    feed = feeds.read_tiledb(tmp_path / "a", config=tiledb.Config(config))
    assert columns(feed) == {"x": [1, 2]}
    state = feed.batch(1).loader(local=True).state_dict()
    assert key not in f"{feed} {state} {Address.of(tmp_path, config, '')}"
    with pytest.raises(feeds.DataError, match=r"sm\.encryption_key"):
        feeds.read_tiledb(tmp_path / "a")


def test_a_task_uses_as_many_threads_as_it_has_cpus(tmp_path, monkeypatch):
    def threads(config):
        return Address.of(tmp_path, config, "").context().config()["sm.compute_concurrency_level"]

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert (threads(None), threads({"sm.compute_concurrency_level": 3})) == ("1", "3")
