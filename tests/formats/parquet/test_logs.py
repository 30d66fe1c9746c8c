"""Folders in which a log, and not the listing, says which files count."""

import json

import pyarrow as pa
import pytest

import feeds
from feeds import DataError, FeedWarning
from tests.parquet_files import ids, write

pytestmark = pytest.mark.filterwarnings("error::feeds.FeedWarning")


def lines(*entries, head=""):
    return (head + "\n".join(map(json.dumps, entries))).encode()


def added(path, **more):
    return {"add": {"path": path, **more}}


DELTA = {
    "t/p=1/old.parquet": 1,
    "t/p=1/new 1.parquet": 2,
    "t/p=2/holed.parquet": 3,
    "t/_delta_log/00000000000000000000.json": lines(
        added("p=1/old.parquet"), added("p=2/holed.parquet")
    ),
    "t/_delta_log/00000000000000000001.json": lines(
        added("p=1/new%201.parquet"),
        added("p=2/holed.parquet", deletionVector={"cardinality": 1}),
        {"remove": {"path": "p=1/old.parquet"}},
        {"remove": {"path": "p=2/holed.parquet"}},
    ),
}


def test_delta_files_listed_by_hand_must_all_be_live(place):
    read = place(DELTA)
    assert ids(read("t/p=1/new 1.parquet")) == [2]
    with pytest.raises(
        DataError, match=r"/t/ is a Delta .*p=1/old\.parquet is not one of its live"
    ):
        read("t/p=1/old.parquet", "t/p=1/new 1.parquet")
    with pytest.raises(DataError, match=r"some rows of p=2/holed\.parquet were deleted"):
        read("t/p=2/holed.parquet")
    with pytest.warns(FeedWarning, match=r"are version 0 of .*read_delta\(uri, version=0\)"):
        assert ids(read("t/p=1/old.parquet", "t/p=2/holed.parquet")) == [1, 3]


@pytest.mark.parametrize("has_sidecar", [False, True])
def test_a_checkpoint_stands_for_the_commits_before_it(tmp_path, has_sidecar):
    a, b, c, d = (write(tmp_path / "Xq" / f"{n}.parquet", {"id": [n]}) for n in range(4))
    log, live = tmp_path / "_delta_log", [{"path": "Xq/1.parquet"}, {"path": "Xq/2.parquet"}, None]
    actions = pa.table({"add": live, "remove": [None, None, {"path": "Xq/0.parquet"}]})
    if has_sidecar:
        write(log / "_sidecars" / "s.parquet", actions)
        write(log / "010.checkpoint.80a0.json", lines({"sidecar": {"path": "s.parquet"}}))
    else:
        write(log / "010.checkpoint.parquet", actions)
    write(log / "009.json", lines(added("Xq/0.parquet")))
    write(log / "011.json", lines({"remove": {"path": "Xq/1.parquet"}}, added("Xq/3.parquet")))
    assert ids(feeds.read_parquet([c, d])) == [2, 3]
    for dead in (a, b):
        with pytest.raises(DataError, match=f"{dead.name} is not one of its live files"):
            feeds.read_parquet([c, d, dead])
    with pytest.warns(FeedWarning, match="are version 10 of"):
        assert ids(feeds.read_parquet([b, c])) == [1, 2]


def test_a_snapshot_keeps_files_that_were_live_when_it_was_made(tmp_path):
    file, snapshot = write(tmp_path / "t" / "a.parquet", {"id": [1]}), tmp_path / "s.json"
    for version, action in enumerate(["add", "remove"]):
        write(tmp_path / f"t/_delta_log/{version}.json", lines({action: {"path": "a.parquet"}}))
        assert ids(feeds.read_parquet(file, snapshot=snapshot)) == [1]


@pytest.mark.parametrize("log", ["_delta_log/0.json", ".hoodie/x", "metadata/v1.metadata.json"])
@pytest.mark.parametrize("target", ["t", "t/data/p=1", "t/data/p=1/a.parquet"])
def test_a_link_into_a_table_is_refused_for_reading_and_writing(tmp_path, log, target):
    write(tmp_path / "t/data/p=1/a.parquet", {"id": [1]})
    write(tmp_path / "t" / log, b"{}")
    (tmp_path / "mine").mkdir()
    (link := tmp_path / "mine" / "link").symlink_to(tmp_path / target)
    for path in (link, link.parent, link.parent / "*"):
        with pytest.raises(DataError, match=r"is an? \w+( Lake)? table, whose files include"):
            feeds.read_parquet(path)
    if link.is_dir():
        with pytest.raises(DataError, match="Write to another folder"):
            feeds.from_columns({"id": [1]}).write_parquet(link, overwrite=True, local=True)


def test_iceberg_files_listed_by_hand_are_refused_or_warned_of(tmp_path):
    files = [write(tmp_path / "data" / f"{n}.parquet", {"id": [n]}) for n in range(2)]

    def commit(version, deletes):
        totals = {"total-data-files": "1", "total-delete-files": str(deletes)}
        table = {"current-snapshot-id": 7, "snapshots": [{"snapshot-id": 7, "summary": totals}]}
        write(tmp_path / "metadata" / f"v{version}.metadata.json", lines(table))

    commit(9, deletes=0)
    with pytest.warns(FeedWarning, match="Iceberg table.*may hold some"):
        assert ids(feeds.read_parquet(files[1])) == [1]
    with pytest.raises(DataError, match=r"1 live file\(s\), not 2"):
        feeds.read_parquet(files)
    commit(10, deletes=1)
    with pytest.raises(DataError, match="files of deletes"):
        feeds.read_parquet(files[1])


def test_hudi_is_found_above_partitions_of_any_name(tmp_path):
    folder = tmp_path / "americas" / "brazil"
    files = [write(folder / f"a1-0_0-2-3_2024010{n}.parquet", {"id": [n]}) for n in (1, 2)]
    write(tmp_path / ".hoodie" / "hoodie.properties", b"")
    with pytest.raises(DataError, match="Hudi table"):
        feeds.read_parquet(folder)
    with pytest.raises(DataError, match=r"20240102\.parquet replaces .*20240101\.parquet"):
        feeds.read_parquet(files)
    with pytest.warns(FeedWarning, match="Hudi table.*may hold some"):
        assert ids(feeds.read_parquet(files[1])) == [2]


def batch(*names, action="add"):
    return lines(
        *({"path": f"hdfs://host/first/{n}", "action": action} for n in names), head="v1\n"
    )


def test_a_spark_stream_gives_the_files_that_its_log_lists(place):
    read = place(
        {
            "s/p=a b/1.parquet": 1,
            "s/p=a b/2.parquet": 2,
            "s/p=a b/expired.parquet": 8,
            "s/p=c/1.parquet": 9,
            "s/p=c/3.parquet": 3,
            "s/_spark_metadata/8": batch("p=a%20b/expired.parquet"),
            "s/_spark_metadata/9.compact": batch("p=a%20b/1.parquet", "p=a%20b/2.parquet"),
            "s/_spark_metadata/10": batch("p=c/3.parquet"),
            "s/_spark_metadata/.11.tmp": batch("p=c/1.parquet"),
        }
    )
    for paths, expected in [
        ([""], [1, 2, 3]),
        (["s/*/*.parquet"], [1, 2, 3]),
        (["s/p=c"], [3]),
        (["s/p=c/1.parquet", "s/p=c/3.parquet"], [3]),
    ]:
        with pytest.warns(FeedWarning, match=r"Left out \d file.*_spark_metadata"):
            assert ids(read(*paths)) == expected
    assert ids(read("s/p=c/3.parquet")) == [3]
    with pytest.raises(DataError, match="nothing to read but 1 file"):
        read("s/p=c/1.parquet")


def test_a_damaged_stream_log_is_an_error_and_a_stream_is_not_written_to(tmp_path):
    write(tmp_path / "a.parquet", {"id": [1]})
    write(tmp_path / "_spark_metadata" / "0", batch("a.parquet")[:-4])
    with pytest.raises(DataError, match="_spark_metadata/0 is damaged"):
        feeds.read_parquet(tmp_path)
    with pytest.raises(DataError, match="Spark stream"):
        feeds.from_columns({"id": [1]}).write_parquet(tmp_path, overwrite=True, local=True)


def test_what_databricks_overwrote_or_never_committed_is_left_out(place):
    old, new, failed = (f"part-00000-tid-{n}-ab-1-c000.snappy.parquet" for n in (11, 22, 33))
    marks = dict.fromkeys(["_started_11", "_started_22", "_started_33"], b"")
    marks["_committed_11"] = lines({"added": [old], "removed": []})
    marks["_committed_22"] = lines({"added": [new], "removed": [old]})
    with pytest.warns(FeedWarning, match="Left out 2 file"):
        assert ids(place({old: 1, new: 2, failed: 3, **marks})("part-*")) == [2]


def test_a_stray_part_listed_by_hand_is_warned_of(tmp_path):
    feeds.from_columns({"id": [1]}).write_parquet(tmp_path, local=True)
    assert ids(feeds.read_parquet(tmp_path.glob("*.parquet"))) == [1]
    write(tmp_path / "part-00000-000-0123456789ab.feeds.parquet", {"id": [1]})
    with pytest.warns(FeedWarning, match="left over from a write"):
        feeds.read_parquet(tmp_path.glob("*.parquet"))
