"""What the source knows of its order: of the paths, of the values, and of the bytes."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import feeds
from feeds import FeedWarning, RecipeError
from tests.parquet_files import ids, source_of, write

pytestmark = pytest.mark.filterwarnings("error::feeds.FeedWarning")
MONTHS = ["jan.parquet", "feb.parquet", "mar", "apr.parquet"]
FILES = {"jan.parquet": 1, "feb.parquet": 2, "mar/9.pq": 3, "mar/10.pq": 4, "apr.parquet": 5}


def test_a_list_may_keep_its_order_and_its_repeats(place):
    read = place(FILES)
    feed = read(*MONTHS, "jan.parquet", "mar/1*", sort_paths=False)
    assert (ids(feed), source_of(feed).order_warning()) == ([1, 2, 3, 4, 5, 1, 4], None)
    with pytest.raises(RecipeError, match="sort_paths must be True or False"):
        read(sort_paths="false")


def test_a_list_that_sorting_changes_says_so(place):
    read = place(FILES)
    assert ids(read(*MONTHS)) == [5, 2, 1, 3, 4]
    assert "feb.parquet before" in source_of(read(*MONTHS)).order_warning()
    assert "9.pq once, although" in source_of(read("mar", "mar/9.pq")).order_warning()
    assert source_of(read(*sorted(MONTHS))).order_warning() is None


def test_a_snapshot_keeps_repeats_and_a_set_has_no_order(tmp_path):
    a, b = (write(tmp_path / f"{n}.parquet", {"id": [n]}) for n in (1, 2))
    for _ in range(2):
        feed = feeds.read_parquet([b, a, b], sort_paths=False, snapshot=tmp_path / "s.json")
        assert ids(feed) == [2, 1, 2]
    assert ids(feeds.read_parquet({b, a}, sort_paths=False)) == [1, 2]


def test_a_file_that_a_link_repeats_is_warned_of(tmp_path):
    (tmp_path / "latest").symlink_to(write(tmp_path / "2024" / "a.parquet", {"id": [1]}).parent)
    with pytest.warns(FeedWarning, match="are one file, through a link"):
        assert ids(feeds.read_parquet(tmp_path)) == [1, 1]


def test_sorted_columns_come_with_the_likeliest_label_first(tmp_path):
    rng, row = np.random.default_rng(0), np.arange(4000)
    for half, rows in enumerate(np.split(row, 2)):
        columns = {
            "counter": rows,
            "time": rows * 7.5,
            "user": rows // 10,
            "name": [f"class {n // 500}" for n in rows],
            "shuffled": rng.integers(0, 100, len(rows)),
            "rare": rng.random(len(rows)) < 0.002,
            "constant": np.ones(len(rows)),
            "list": [[n] for n in rows],
        }
        write(tmp_path / "all=1" / f"half={half}" / "a.parquet", columns, row_group_size=100)
    assert source_of(feeds.read_parquet(tmp_path)).sorted_columns() == [
        *("half", "name", "user", "time")
    ]
    assert source_of(feeds.read_parquet(tmp_path, columns="shuffled")).sorted_columns() == []


def test_a_sample_of_many_files_shows_labels_that_take_turns(tmp_path, monkeypatch):
    monkeypatch.setattr("feeds.formats.parquet.clustering.SAMPLED_GROUPS", 10)
    for number in range(40):
        write(tmp_path / f"{number}.parquet", {"label": [number % 4] * 5})
    assert source_of(feeds.read_parquet(tmp_path)).sorted_columns() == ["label"]


@pytest.mark.parametrize(
    ("rows", "rewritten", "chunks"),
    [(100, slice(None), []), (40_000, slice(None), []), (40_000, slice(20_000, 30_000), [6])],
)
def test_rows_written_again_in_another_order_change_the_checksum(tmp_path, rows, rewritten, chunks):
    def opened(values):
        write(tmp_path / "1.parquet", {"id": values}, compression=None, row_group_size=10_000)
        source = source_of(feeds.read_parquet(tmp_path))
        return source.fingerprint, source.checksum(chunks)

    values = np.arange(rows)
    write(tmp_path / "0.parquet", {"id": values}, row_group_size=10_000)
    identity, checksum = opened(values)
    assert opened(values) == (identity, checksum)
    values[rewritten] = values[rewritten].reshape(-1, 100)[:, ::-1].ravel()
    assert opened(values)[0] == identity
    assert opened(values)[1] != checksum


def test_the_checksum_is_the_same_for_any_copy_and_any_columns(tmp_path, gcs):
    sample = Path(__file__).parents[2] / "samples" / "epochs-v1" / "table"
    copy = shutil.copytree(sample, tmp_path / "copy")
    for feed in (
        feeds.read_parquet(sample),
        feeds.read_parquet(copy, columns="id"),
        feeds.read_parquet(gcs.upload(copy), storage_options=gcs.options),
    ):
        assert source_of(feed).checksum([0, 7, 29]) == "88b4cdaf5986"  # saved states hold it


def test_a_state_is_refused_after_a_file_is_written_again_in_another_order(tmp_path):
    def loader(values):
        write(tmp_path / "a.parquet", {"id": values}, compression=None)
        return feeds.read_parquet(tmp_path).batch(10).loader(local=True)

    state = loader(range(100)).state_dict()
    loader(range(100)).load_state_dict(state)
    with pytest.raises(feeds.StateError):
        loader(range(99, -1, -1)).load_state_dict(state)


def test_rolling_warns_of_a_list_that_was_sorted(tmp_path):
    paths = [write(tmp_path / name, {"id": [0]}) for name in MONTHS[:2]]
    with pytest.warns(FeedWarning, match="sort_paths=False"):
        feeds.read_parquet(paths).rolling("id", 2).peek()
    feeds.read_parquet(paths, sort_paths=False).rolling("id", 2).peek()
