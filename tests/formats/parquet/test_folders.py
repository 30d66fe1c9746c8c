"""Which files are read, on a disk and on GCS alike."""

import os
import warnings
from pathlib import Path

import pytest

import feeds
from feeds import DataError, FeedWarning, Field, RecipeError
from tests.parquet_files import epoch, ids, parquet_bytes, source_of, stored, write


def test_what_writers_leave_beside_the_data_is_skipped(place):
    copy = {"id": [99]}
    litter = {"_SUCCESS": b"", "_metadata": copy, ".a.parquet.crc": b"crc", "README": b"Hello"}
    litter |= {
        "_temporary/0/b.parquet": copy,
        "README.md": b"#",
        "d_$folder$": b"",
        "x.csv": b"1,2",
    }
    litter |= {"a.parquet.tmp": copy, ".ipynb_checkpoints/a.parquet": copy}
    read = place({"a.parquet": 1, "sub/b.parquet": 2, **litter})
    assert ids(read()) == ids(read("*")) == ids(read("**/*.parquet")) == [1, 2]


def test_parquet_under_any_name_is_read(place):
    names = ["000000_0", "a.PARQUET", "b.parq", "c.snappy.parquet", "d é #1?+%20.parquet", "e.c000"]
    read = place({name: number for number, name in enumerate(names)})
    assert ids(read()) == list(range(6))
    assert ids(read(names[4])) == [4]


def test_brackets_are_a_name_where_it_exists_and_else_a_pattern(place):
    read = place({"run[1]/a[1].parquet": 1, "run1/a1.parquet": 2, "run2/a1.parquet": 3})
    assert ids(read("run[1]")) == ids(read("run[1]/*.parquet")) == [1]
    assert ids(read("run[1]/a[1].parquet")) == [1]
    assert ids(read("run[12]")) == [2, 3]


def test_numbers_sort_as_numbers_and_no_file_is_read_twice(place):
    read = place({"d10/part-1.parquet": 4, "d9/part-10.parquet": 3, "d9/part-2.parquet": 2})
    assert ids(read()) == ids(read("d10", "d9/", "d9/part-2.parquet", "*/*")) == [2, 3, 4]


def test_a_folder_is_not_a_prefix_and_a_star_stops_at_a_slash(place):
    read = place(
        {"train/a.parquet": 1, "train/x/b.parquet": 2, "train2/c.parquet": 3, "train.pq": 4}
    )
    assert ids(read("train")) == [1, 2]
    assert ids(read("train/*.parquet")) == [1]
    assert ids(read("train*/**/[bc].parquet")) == [2, 3]


def test_hive_folders_are_columns(place):
    read = place(
        {
            "n=-3/code=007/p=a%2Fb/id=50/f.parquet": 1,
            "n=10/code=8/p=__HIVE_DEFAULT_PARTITION__/id=50/f.parquet": 2,
            "n=__HIVE_DEFAULT_PARTITION__/code=9/p=/id=50/f.parquet": 3,
        }
    )
    assert stored(read()) == {
        "id": [1, 2, 3],
        "n": [-3, 10, None],
        "code": ["007", "8", "9"],
        "p": ["a/b", None, ""],
    }
    assert stored(read("n=10", columns="n")) == {"n": [10]}


def test_a_key_further_above_the_folder_is_no_column(place):
    assert place({"lr=3/data1/a.parquet": 1})("lr=3/data1").schema == {"id": Field("int64")}


@pytest.mark.parametrize(
    ("log", "kind"),
    [("_delta_log/000.json", "Delta Lake"), ("metadata/v1.metadata.json", "Iceberg")],
)
def test_a_table_with_a_log_is_refused_from_above_and_below(place, log, kind):
    read = place({"t/data/p=1/a.parquet": 1, f"t/{log}": b"{}", "plain/a.parquet": 2})
    for path in ("", "t", "t/data", "t/data/p=1", "t/**/*.parquet", "t/d*/*/*.parquet"):
        with pytest.raises(DataError, match=f"/t/ is an? {kind} table"):
            read(path)
    assert ids(read("p*")) == [2]


def test_a_path_that_finds_nothing_gets_the_nearest_names(place):
    read = place({"train/part-1.parquet": 1, "notes/a.txt": b"x"})
    with pytest.raises(DataError, match=r"no file or folder .*trian\. Did you mean 'train'"):
        read("trian")
    with pytest.raises(DataError, match=r"No Parquet file matches .*'part-1\.parquet'"):
        read("train/prat-*.parquet")
    with pytest.raises(DataError, match=r"no Parquet file in .*notes.*'a\.txt'"):
        read("train", "notes")


GOOD = parquet_bytes({"id": [7]})
BAD = {
    "it is empty": b"",
    "cut short": GOOD[:-20],
    "not a Parquet file": b"id,label\n1,2\n",
    "encrypted": b"PARE" + GOOD[4:-4] + b"PARE",
    "claims a footer of 2,147,483,655": GOOD[:-8] + b"\xff\xff\xff\x7fPAR1",
    "footer is unreadable": b"PAR1" + b"\xff" * 40 + b"\x28\0\0\0PAR1",
}


@pytest.mark.parametrize("reason", BAD)
def test_a_bad_file_is_named_and_may_be_skipped_and_counted(place, reason):
    read = place({"a.parquet": 1, "b.parquet": BAD[reason], "c.parquet": 2})
    with pytest.raises(DataError, match=rf"b\.parquet: .*{reason}.*on_bad_file"):
        read()
    with pytest.warns(FeedWarning, match=rf"1 unreadable file.*b\.parquet .*{reason}"):
        values, stats = epoch(read(on_bad_file="skip"))
    assert (values, stats["dropped"]) == ([1, 2], {"unreadable files": 1})
    with pytest.raises(DataError, match="no readable Parquet file"):
        read("b.parquet", on_bad_file="skip")


def test_a_cut_file_with_no_extension_is_not_taken_for_a_note(place):
    with pytest.raises(DataError, match="000001_0: it is cut short"):
        place({"000000_0": 1, "000001_0": GOOD[:-20]})()


def test_files_passed_over_for_their_contents_are_remarked_on(place):
    (remark,) = source_of(place({"a.parquet": 1, "b.csv": b"id\n2\n"})()).remarks()
    assert "not Parquet" in remark
    assert "b.csv" in remark


def test_local_paths_in_every_form(tmp_path, monkeypatch):
    folder = write(tmp_path / "my data" / "a.parquet", {"id": [1]}).parent
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    forms = [
        "my data",
        Path("my data"),
        "./my data/",
        "~/my data",
        folder.as_uri(),
        folder.glob("*"),
    ]
    opened = [feeds.read_parquet(form) for form in forms]
    monkeypatch.chdir("/")
    assert [ids(feed) for feed in opened] == [[1]] * 6


def test_links_are_followed_and_a_broken_one_is_an_error(tmp_path):
    write(tmp_path / "elsewhere" / "a.parquet", {"id": [1]})
    folder = write(tmp_path / "d" / "b.parquet", {"id": [2]}).parent
    os.symlink(tmp_path / "elsewhere", folder / "a")
    os.symlink(folder, folder / "loop")
    assert ids(feeds.read_parquet(folder)) == [1, 2]
    os.symlink(tmp_path / "gone", folder / "c.parquet")
    with pytest.raises(DataError, match=r"c\.parquet"):
        feeds.read_parquet(folder)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"paths": []}, "empty list"),
        ({"paths": ""}, "takes a path"),
        ({"paths": 3}, "takes a path"),
        ({"paths": "nothing://bucket/data"}, "no nothing://"),
        ({"paths": "gs://"}, "bucket's name"),
        ({"on_bad_file": "ignore"}, "on_bad_file must be one of"),
        ({"filter": "x > 1"}, "must be a pyarrow expression"),
        ({"storage_options": "anon"}, "must be a dict"),
        ({"cache": "gs://bucket/cache"}, "each node's disk"),
        ({"cache_bytes": 0}, "cache_bytes"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, arguments, message):
    with pytest.raises(RecipeError, match=message):
        feeds.read_parquet(**{"paths": tmp_path, **arguments})


def test_a_size_may_be_written_as_a_float(place, tmp_path):
    assert ids(place({"d/a.parquet": 1})("d", cache=tmp_path / "cache", cache_bytes=50e9)) == [1]


def test_parquet_that_is_passed_over_is_warned_of(place):
    read = place({"a.parquet": 1, "_b.parquet": 2, "c.parquet.gz": b"\x1f\x8b"})
    with pytest.warns(FeedWarning) as caught:
        assert ids(read()) == [1]
    hidden, packed = (str(warning.message) for warning in caught)
    assert ("_b.parquet" in hidden, "c.parquet.gz" in packed) == (True, True)
    with warnings.catch_warnings(action="error"):
        assert ids(read("*.parquet", "**/_*.parquet")) == [2, 1]
