import os
import shutil

import numpy as np
import pytest

import feeds
from feeds.columns import files as lazy
from feeds.recipe.fetching import fetching
from feeds.storage.base import File
from feeds.storage.local import LocalStore
from tests.image_files import write_files
from tests.reading import rows


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Ten classes of twenty files, each of which holds its number."""
    contents = {f"c{n // 20}/{n}.bin": str(n).encode() for n in range(200)}
    return write_files(tmp_path_factory.mktemp("files"), contents)


@pytest.fixture
def fetched(monkeypatch):
    """The name of each file that is fetched in this process."""
    asked, fetch = [], LocalStore.fetch

    def noting(self, file, *range, **options):
        asked.append(os.path.basename(file.path))
        return fetch(self, file, *range, **options)

    monkeypatch.setattr(LocalStore, "fetch", noting)
    return asked


def names(feed, root):
    return [os.path.relpath(path, root) for path in rows(feed, "path")]


def test_a_row_for_each_file_with_numbers_in_order(tmp_path):
    write_files(tmp_path, {"a/10.x": b"ten", "a/9.x": b"nine", "a-b/é": b"", "a/sub/1": b"one"})
    assert feeds.read_files(tmp_path).peek() == {
        "path": [f"{tmp_path}/{name}" for name in ("a/9.x", "a/10.x", "a/sub/1", "a-b/é")],
        "folder": ["a", "a", "sub", "a-b"],
        "bytes": [b"nine", b"ten", b"one", b""],
    }


def test_stray_files_are_left_out_unless_they_are_named(tmp_path):
    strays = [".DS_Store", "a/Thumbs.db", "a/._1.jpg", ".git/x", "__MACOSX/a/1.jpg", "desktop.ini"]
    write_files(tmp_path, dict.fromkeys([*strays, "a/1.jpg", "a/_DSC1.jpg", "b/2.png"], b"x"))
    assert names(feeds.read_files(tmp_path), tmp_path) == ["a/1.jpg", "a/_DSC1.jpg", "b/2.png"]
    assert names(feeds.read_files(tmp_path / "**/*.jpg"), tmp_path) == ["a/1.jpg", "a/_DSC1.jpg"]
    assert names(feeds.read_files(tmp_path / "[b-z]"), tmp_path) == ["b/2.png"]
    chosen = [tmp_path / "b", tmp_path / ".DS_Store", tmp_path / "b/2.png"]
    assert names(feeds.read_files(chosen), tmp_path) == [".DS_Store", "b/2.png"]


def test_bad_paths_are_refused(tmp_path):
    with pytest.raises(feeds.DataError, match=r"No file is at or under .*absent"):
        feeds.read_files(tmp_path / "absent")
    with pytest.raises(feeds.RecipeError, match="empty list"):
        feeds.read_files([])
    write_files(tmp_path, {os.fsdecode(b"\xff.jpg"): b"x"})
    with pytest.raises(feeds.DataError, match="is not UTF-8"):
        feeds.read_files(tmp_path)


def test_bytes_are_fetched_only_for_the_rows_that_use_them(folder, fetched):
    feed = feeds.read_files(folder)
    assert len(rows(feed.shuffle().select("path"), "path")) == 200
    assert feed.fit_categories("folder", local=True).sizes == {"folder": 11}
    assert fetched == []
    one_class = feed.shuffle().filter(lambda c: c["folder"] == "c3", columns="folder")
    assert sorted(map(int, rows(one_class, "bytes"))) == list(range(60, 80))
    assert set(fetched) == {f"{n}.bin" for n in range(60, 80)}


def test_each_file_meets_its_path_wherever_the_function_stands(folder):
    def number(columns):
        return {"number": np.array([int(data) for data in columns["bytes"]])}

    feed = feeds.read_files(folder)
    for one in (
        feed.map(number, columns="bytes").shuffle(),
        feed.shuffle().map(number, columns="bytes", batch_size=7),
        feeds.mix({"one": feed.shuffle()}).map(number, columns="bytes"),
    ):
        batch = one.batch(200).peek()
        expected = [int(os.path.basename(path)[:-4]) for path in batch["path"]]
        assert batch["number"].tolist() == list(map(int, batch["bytes"])) == expected


def test_a_sorted_folder_of_large_files_is_one_window_unless_it_must_hold_them(monkeypatch):
    listed = [File(f"/data/c{n // 50}/{n}.jpg", 500_000, 1) for n in range(50_000)]
    monkeypatch.setattr(LocalStore, "walk", lambda *_: iter(listed))
    feed = feeds.read_files("/data")

    def window_rows(feed):
        return fetching(feed._recipe).default_layout().window_rows

    assert window_rows(feed.shuffle().decode_image("bytes", 8)) == 50_000
    assert window_rows(feed.map(dict, columns="folder").shuffle()) == 50_000
    assert window_rows(feed.decode_image("bytes", 8).shuffle()) * 500_000 <= 2 << 30


def test_a_changed_file_is_an_error_even_where_bad_files_are_skipped(tmp_path):
    feed = feeds.read_files(write_files(tmp_path, {"a": b"1", "b": b"2"}))
    (tmp_path / "a").write_bytes(b"other")
    for one in (feed, feed.decode_image("bytes", on_error="skip")):
        with pytest.raises(feeds.DataError, match="/a was replaced, changed or deleted"):
            one.peek()


def test_a_state_fits_a_moved_copy_and_no_other_folder(folder, tmp_path):
    def loader(place):
        return feeds.read_files(place).shuffle().batch(50).loader(local=True)

    with loader(folder) as first:
        next(iter(first))
        state, rest = first.state_dict(), [batch["bytes"] for batch in first]
    with loader(shutil.copytree(folder, tmp_path / "copy")) as moved:
        moved.load_state_dict(state)
        assert [batch["bytes"] for batch in moved] == rest
    (tmp_path / "copy/c0/0.bin").rename(tmp_path / "copy/c1/0.bin")
    with loader(tmp_path / "copy") as other, pytest.raises(feeds.StateError, match="other data"):
        other.load_state_dict(state)


def test_files_become_parquet(folder, tmp_path):
    feeds.read_files(folder).write_parquet(tmp_path / "out", local=True)
    assert rows(feeds.read_parquet(tmp_path / "out"), "bytes") == [b"%d" % n for n in range(200)]


def test_fetches_run_ahead_across_slices_and_stop_at_the_end(folder, fetched):
    column = feeds.read_files(folder)._recipe.source._files.take(slice(100)).in_turn()
    assert column.take(slice(2)).expand().values.to_pylist() == [b"0", b"1"]
    assert len(fetched) == lazy.READS_AHEAD
    column.take(slice(2, lazy.READS_AT_ONCE + 1)).expand()
    assert len(fetched) == lazy.READS_AHEAD + lazy.READS_AT_ONCE
    assert column.take(slice(lazy.READS_AT_ONCE + 1, None)).expand().values[-1].as_py() == b"99"
    assert len(fetched) == 100


def test_a_bucket_is_read_at_the_listed_generation_through_faults(gcs, tmp_path):
    contents = {f"c/{n}": b"%d" % n * 10 for n in range(12)} | {"c/empty": b"", ".DS_Store": b"x"}
    url = gcs.upload(write_files(tmp_path, contents))
    feed = feeds.read_files(url, storage_options=gcs.options)
    with gcs.faults(fail_every=5), feed.batch(13).loader(local=True) as loader:
        assert next(iter(loader))["bytes"] == list(contents.values())[:13]
        assert loader.stats()["bytes_read"] == 140
    gcs.upload(tmp_path, url)
    with pytest.raises(feeds.DataError, match="was replaced, changed or deleted"):
        feed.peek()


@pytest.mark.usefixtures("ray_cluster")
def test_on_ray_the_tasks_fetch_and_the_loader_does_not(folder, fetched):
    feed = feeds.read_files(folder).shuffle().batch(64)
    with feed.loader() as loader:
        found = [data for batch in loader for data in batch["bytes"]]
    assert fetched == []
    with feed.loader(local=True) as loader:
        assert found == [data for batch in loader for data in batch["bytes"]]
