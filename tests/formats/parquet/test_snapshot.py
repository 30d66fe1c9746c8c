import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import pyarrow.compute as pc
import pytest

import feeds
from feeds import DataError, FeedWarning, StateError
from feeds.formats.parquet.marker import Marker
from tests.parquet_files import parquet_bytes, source_of, stored, write
from tests.reading import batches

SAMPLES = Path(__file__).parents[2] / "samples"


@pytest.fixture
def data(tmp_path):
    for part in range(3):
        ids = range(20 * part, 20 * part + 20)
        write(tmp_path / "data" / f"p={part}" / "a.parquet", {"id": ids}, row_group_size=5)
    return tmp_path / "data"


def loader(path, **options):
    return feeds.read_parquet(path, **options).shuffle(seed=1).batch(7).loader(local=True)


def interrupted(running):
    """The state after three steps, and the batches that follow it."""
    list(islice(running, 3))
    return running.state_dict(), batches(running)


def test_a_grown_folder_resumes_exactly_with_a_snapshot(data, tmp_path):
    snapshot = tmp_path / "run" / "snapshot.json"
    state, rest = interrupted(loader(data, snapshot=snapshot))
    write(data / "p=007" / "a.parquet", {"id": ["text"], "more": [1]})
    write(data / "p=1" / "unfinished.parquet", b"PAR1")
    write(data / "p=4" / "_feeds.json", Marker(complete=False).to_bytes())
    resumed = loader(data, snapshot=snapshot)
    resumed.load_state_dict(state)
    assert batches(resumed) == rest
    (remark,) = source_of(feeds.read_parquet(data, snapshot=snapshot)).remarks()
    assert "leaves out 2 file(s)" in remark


def test_without_one_the_error_names_the_folder_and_the_remedy(data):
    state, _ = interrupted(loader(data))
    write(data / "p=3" / "a.parquet", {"id": [99]})
    with pytest.raises(StateError, match=rf"3 files, 60 rows.*4 files, 61 rows.*{data}.*snapshot="):
        loader(data).load_state_dict(state)


def test_a_copy_on_gcs_is_the_same_data_and_may_keep_its_snapshot_there(data, gcs):
    state, rest = interrupted(loader(data, snapshot=data / "snapshot.json"))
    url = gcs.upload(data)
    gcs.put(f"{url}/p=9/a.parquet", parquet_bytes({"id": [99]}))
    resumed = loader(url, snapshot=f"{url}/snapshot.json", storage_options=gcs.options)
    resumed.load_state_dict(state)
    assert batches(resumed) == rest
    for _ in range(2):
        feed = feeds.read_parquet(url, snapshot=f"{url}/new.json", storage_options=gcs.options)
        assert feed.count(local=True) == 61
        gcs.put(f"{url}/p=10/a.parquet", parquet_bytes({"id": [100]}))


def test_the_same_files_in_other_folders_are_other_data(data):
    state, _ = interrupted(loader(data))
    (data / "p=2").rename(data / "p=5")
    with pytest.raises(StateError, match="other data"):
        loader(data).load_state_dict(state)


def test_a_file_of_the_snapshot_that_changed_or_went_is_an_error(data, tmp_path):
    snapshot, file = tmp_path / "snapshot.json", data / "p=1" / "a.parquet"
    feeds.read_parquet(data, snapshot=snapshot)
    size = file.stat().st_size
    assert write(file, {"id": range(21, 41)}, row_group_size=5).stat().st_size == size
    with pytest.raises(DataError, match=r"p=1/a\.parquet, which the snapshot .* has changed"):
        feeds.read_parquet(data, snapshot=snapshot)
    file.unlink()
    with pytest.raises(DataError, match=r"p=1/a\.parquet, which the snapshot .* is not found"):
        feeds.read_parquet(data, snapshot=snapshot, on_bad_file="skip")


def test_a_file_that_was_skipped_stays_skipped_once_it_is_whole(data, tmp_path):
    for content in (b"PAR1", {"id": [99]}):
        write(data / "p=3" / "a.parquet", content)
        with pytest.warns(FeedWarning, match=r"p=3/a\.parquet"):
            feed = feeds.read_parquet(data, snapshot=tmp_path / "s.json", on_bad_file="skip")
        assert feed.count(local=True) == 60


def test_one_snapshot_serves_different_filters(data, tmp_path):
    def ids(key):
        feed = feeds.read_parquet(data, snapshot=tmp_path / "s.json", filter=pc.field("p") >= key)
        return stored(feed)["id"]

    assert ids(2) == list(range(40, 60))
    write(data / "p=3" / "a.parquet", {"id": [99]})
    assert ids(1) == list(range(20, 60))


def test_openings_that_race_agree_on_one_snapshot(data, tmp_path):
    def opened(number):
        write(tmp_path / f"{number}.parquet", {"id": [number]}).rename(data / f"{number}.parquet")
        return source_of(feeds.read_parquet(data, snapshot=tmp_path / "s.json")).manifest.identity

    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(opened, range(8)))) == 1


@pytest.mark.parametrize(
    "text",
    ["", "[]", '{"version": 1}', '{"format": "feeds.parquet.snapshot", "version": 1, "files": 3}'],
)
def test_a_file_that_is_no_snapshot_is_refused_and_kept(data, tmp_path, text):
    (snapshot := tmp_path / "s.json").write_text(text)
    with pytest.raises(StateError, match=r"s\.json is not a snapshot"):
        feeds.read_parquet(data, snapshot=snapshot)
    assert snapshot.read_text() == text


def test_the_version_1_samples_open_and_newer_versions_are_refused(tmp_path):
    folder = shutil.copytree(SAMPLES / "parquet-folder-v1", tmp_path / "folder")
    snapshot = Path(shutil.copy(SAMPLES / "parquet-snapshot-v1.json", tmp_path))
    expected = {"id": [0, 1], "box": [[[0, 1]], [[2, 3]]], "tokens": [[5], []]}
    assert stored(feeds.read_parquet(folder)) == expected
    write(folder / "later.parquet", {"id": [2]})
    feed = feeds.read_parquet(folder, snapshot=snapshot)
    assert stored(feed) == expected
    assert source_of(feed).manifest.identity == "e630e78dd15cb0110832317b"  # saved states hold it
    for file in (folder / "_feeds.json", snapshot):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"version": 2}))
        with pytest.raises(feeds.FeedError, match=rf"{file.name} has format version 2.*Upgrade"):
            feeds.read_parquet(folder, snapshot=snapshot)
