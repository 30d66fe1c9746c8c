"""read_delta and read_iceberg, on tables that their own libraries wrote."""

import datetime
import json
import sys

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from deltalake import DeltaTable, write_deltalake
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.table import DataScan
from pyiceberg.types import LongType, StringType

import feeds
from feeds import DataError, RecipeError
from feeds.cli.targets import open_target
from tests.parquet_files import epoch, source_of, stored, write

DAY = datetime.date(1970, 1, 3)
FIRST = pa.table({"id": [1, 2, 3], "place": ["a b/%20é", "007", None], "day": [DAY] * 3})


def by_id(feed):
    columns = stored(feed)
    return sorted(zip(*columns.values(), strict=True))


@pytest.fixture(scope="module")
def delta(tmp_path_factory):
    folder = tmp_path_factory.mktemp("delta")
    write_deltalake(folder, FIRST, partition_by=["place", "day"])
    more = pa.table({"id": [4, 5], "place": ["007"] * 2, "day": [DAY] * 2, "note": ["x", "y"]})
    write_deltalake(folder, more, mode="append", schema_mode="merge")
    DeltaTable(folder).delete("id = 2 or id = 5")
    return folder


@pytest.fixture
def iceberg(tmp_path):
    catalog = SqlCatalog("own", uri="sqlite:///:memory:", warehouse=tmp_path.as_uri())
    catalog.create_namespace("n")
    return lambda schema: catalog.create_table("n.t", schema)


def test_a_delta_table_after_an_append_a_new_column_and_a_delete(delta):
    feed = feeds.read_delta(delta)
    assert list(feed.schema) == ["id", "place", "day", "note"]
    assert by_id(feed) == [(1, "a b/%20é", 2, None), (3, None, 2, None), (4, "007", 2, "x")]
    assert "version=2" in repr(feed)
    assert by_id(open_target(str(delta), ["version=0", "columns=id"])) == [(1,), (2,), (3,)]
    with pytest.raises(DataError, match="Cannot open the table"):
        feeds.read_delta(delta, version=9)
    with pytest.raises(DataError, match=r"feeds\.read_delta"):
        feeds.read_parquet(delta)


def test_filters_rule_out_files_and_row_groups(delta):
    feed = feeds.read_delta(delta, columns="id", filter=pc.field("place") == "007")
    ids, stats = epoch(feed)
    assert (ids, stats["dropped"]["files that filter= ruled out"]) == ([4], 2)
    feed = feeds.read_delta(delta, filter=[("id", "=", 3)])
    assert (stored(feed)["id"], len(source_of(feed).chunks())) == ([3], 1)


def log(folder, version, *actions):
    text = "\n".join(map(json.dumps, actions))
    write(folder / "_delta_log" / f"{version:020}.json", text.encode())


def test_renamed_delta_columns_and_deletion_vectors(tmp_path):
    """deltalake writes neither, so the log is as Delta's protocol gives it."""

    def metadata(**names):
        def field(name, number):
            marks = {"id": number, "physicalName": f"col-{number}"}
            marks = {f"delta.columnMapping.{key}": value for key, value in marks.items()}
            return {"name": name, "type": "long", "nullable": True, "metadata": marks}

        schema = {"type": "struct", "fields": [field(*pair) for pair in names.items()]}
        return {
            "metaData": {
                **{"id": "t", "format": {"provider": "parquet", "options": {}}},
                **{"schemaString": json.dumps(schema), "partitionColumns": [list(names)[-1]]},
                "configuration": {"delta.columnMapping.mode": "name"},
            }
        }

    size = write(tmp_path / "a.parquet", {"col-1": [1, 2], "col-2": [3, 4]}).stat().st_size
    file = {"path": "a.parquet", "size": size, "modificationTime": 0, "dataChange": True}
    file |= {"partitionValues": {"col-3": "7"}, "stats": '{"numRecords": 30}'}
    features = dict.fromkeys(
        ["readerFeatures", "writerFeatures"], ("columnMapping", "deletionVectors")
    )
    protocol = {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}}
    log(tmp_path, 0, protocol, metadata(a=1, b=2, key=3), {"add": file})
    log(tmp_path, 1, metadata(b=1, a=4, part=3))
    vector = {"storageType": "i", "sizeInBytes": 44, "cardinality": 6}
    vector["pathOrInlineDv"] = "^Bg9^0rr910000000000iXQKl0rr91000f55c8Xg0@@D72lkbi5=-{L"
    log(tmp_path, 2, {"remove": file}, {"add": file | {"deletionVector": vector}})
    assert stored(feeds.read_delta(tmp_path, version=0)) == {
        "a": [1, 2],
        "b": [3, 4],
        "key": [7, 7],
    }
    renamed = feeds.read_delta(tmp_path, version=1, filter=pc.field("b") == 2)
    assert stored(renamed) == {"b": [2], "a": [None], "part": [7]}
    with pytest.raises(DataError, match="has deletion vectors"):
        feeds.read_delta(tmp_path)


def test_an_iceberg_table_after_renames_and_a_delete(iceberg):
    first = FIRST.append_column(
        "s", pa.array([{"x": n} for n in range(3)], pa.struct({"x": pa.int32()}))
    )
    table = iceberg(first.schema)
    with table.update_spec() as spec:
        spec.add_identity("place")
    table.append(first)
    old = table.current_snapshot().snapshot_id
    with table.update_schema() as change:
        change.rename_column("id", "key").rename_column("s.x", "y").delete_column("day")
    with table.update_schema() as change:
        change.add_column("id", StringType()).update_column("s.y", LongType())
    more = [{"key": n, "place": "007", "s": {"y": 2**40}, "id": "new"} for n in (4, 5)]
    table.append(pa.Table.from_pylist(more, table.schema().as_arrow()))
    table.delete("key = 2 or key = 5")
    feed = feeds.read_iceberg(table)
    assert list(feed.schema) == ["key", "place", "s.y", "id"]
    assert by_id(feed) == [(1, "a b/%20é", 0, None), (3, None, 2, None), (4, "007", 2**40, "new")]
    assert by_id(open_target(table.metadata_location, [])) == by_id(feed)
    assert by_id(feeds.read_iceberg(table, snapshot_id=old, columns="id")) == [(1,), (2,), (3,)]
    for chosen in (pc.field("key") == 3, pc.field("place").is_null()):
        feed = feeds.read_iceberg(table, filter=chosen)
        assert (stored(feed)["key"], len(source_of(feed).chunks())) == ([3], 1)
    with pytest.raises(DataError, match=r"feeds\.read_iceberg"):
        feeds.read_parquet(table.location())


def test_imported_iceberg_files_and_delete_files(iceberg, tmp_path, monkeypatch):
    table = iceberg(pa.schema({"id": pa.int64()}))
    with pytest.raises(DataError, match="has no rows"):
        feeds.read_iceberg(table)
    table.add_files([write(tmp_path / "a.parquet", {"id": [1]}).as_uri()])
    with table.update_schema() as change:
        change.rename_column("id", "key")
    assert stored(feeds.read_iceberg(table)) == {"key": [1]}
    (task,) = table.scan().plan_files()
    task.delete_files = {task.file}  # pyiceberg writes none
    monkeypatch.setattr(DataScan, "plan_files", lambda scan: [task])
    with pytest.raises(DataError, match="has delete files"):
        feeds.read_iceberg(table)


@pytest.mark.parametrize(
    ("extra", "module"), [("delta", "deltalake"), ("iceberg", "pyiceberg.table")]
)
def test_a_missing_extra_is_named(monkeypatch, extra, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(RecipeError, match=rf"pip install 'ray-feeds\[{extra}\]'"):
        getattr(feeds, f"read_{extra}")("t")
