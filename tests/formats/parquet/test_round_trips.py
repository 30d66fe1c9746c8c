"""Other libraries' types, from their files to batches and back through write_parquet."""

import json
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import feeds
from feeds import FeedWarning, Field
from tests.parquet_files import stored, write
from tests.reading import rows

pytestmark = pytest.mark.filterwarnings("error::feeds.FeedWarning")
IDS = [1234567890123456789, 1234567890123456790, 1234567890123456791]
COUNTS = pa.map_(pa.string(), pa.int64())
VECTOR = pa.struct(
    {
        "type": "int8",
        "size": "int32",
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)
VECTORS = pa.array(
    [{"type": 1, "values": [1, 2, 3, 4]}, {"type": 0, "size": 4, "indices": [3], "values": [9]}],
    VECTOR,
)


def opened(folder, *files, **options):
    for number, columns in enumerate(files):
        write(folder / "in" / f"{number}.parquet", columns)
    return feeds.read_parquet(folder / "in", **options)


def rewritten(feed, folder):
    feed.write_parquet(folder / "out", overwrite=True, local=True)
    return feeds.read_parquet(folder / "out")


def decimals(values, digits=38, scale=0):
    return pa.array(
        [None if v is None else Decimal(v) for v in values], pa.decimal128(digits, scale)
    )


@pytest.mark.parametrize(
    "values",
    [
        decimals([*IDS, None]),
        decimals(["0.123456789012345678901"], scale=21),
        pa.array([1, None], pa.timestamp("ns", "Asia/Tokyo")),
        pa.array([[1, None], None, []], pa.list_(pa.date32())),
        pa.array([1], pa.time64("us")),
        pa.array([1], pa.duration("s")),
        pa.array([[("a", 1), ("b", None)], [], None], COUNTS),
        pa.array(
            [{"bytes": b"x", "in": {"m": [("a", 1)]}}],
            pa.struct({"bytes": "binary", "in": pa.struct({"m": COUNTS})}),
        ),
        pa.array([[{"role": "user", "n": 1}], []]),
    ],
    ids=lambda values: str(values.type),
)
def test_other_readers_find_what_was_read(tmp_path, values):
    feed = opened(tmp_path, {"x": values, "x y.z": range(len(values))})
    assert rewritten(feed, tmp_path).schema == feed.schema
    table = pq.read_table(tmp_path / "out")
    assert table.column_names == ["x", "x y.z"]
    assert table["x"].cast(values.type).equals(pa.chunked_array([values]))
    assert pa.types.is_nested(values.type) or table["x"].type == values.type


@pytest.mark.parametrize(
    "values",
    [
        pa.array([5], pa.timestamp("s", "CET")),
        pa.array([[5]], pa.list_(pa.time32("s"))),
        pa.array([86_400_000], pa.date64()),
        pa.array([{"t": 5}], pa.struct({"t": pa.timestamp("s")})),
    ],
    ids=lambda values: str(values.type),
)
def test_units_that_parquet_lacks_come_back(tmp_path, values):
    feed = feeds.from_columns(pa.table({"x": values}))
    back = rewritten(feed, tmp_path)
    assert (repr(back.schema), stored(back)) == (repr(feed.schema), stored(feed))


def test_times_of_files_in_two_units_take_the_finer_and_keep_their_zone(tmp_path):
    hours = [
        pa.array([n], pa.timestamp(u, "Asia/Tokyo")) for n, u in [(0, "us"), (3600 * 10**9, "ns")]
    ]
    feed = opened(tmp_path, *({"t": values} for values in hours))
    assert feed.schema["t"].logical == pa.timestamp("ns", "Asia/Tokyo")
    assert rows(rewritten(feed, tmp_path), "t") == [0, 3600 * 10**9]
    hour = feed.map(lambda table: pa.table({"h": pc.hour(table["t"])}), format="pyarrow")
    assert rows(hour, "h") == [9, 10]


@pytest.mark.parametrize(
    "other", [decimals([7], 5, 0), decimals(["7.00"], 38, 2), [7]], ids=range(3)
)
def test_decimal_ids_stay_exact_beside_other_scales_and_integers(tmp_path, other):
    feed = opened(tmp_path, {"id": decimals(IDS)}, {"id": other})
    for one in (feed, rewritten(feed, tmp_path)):
        assert rows(one.cast({"id": "int64"}), "id") == [*IDS, 7]
    exact = feeds.read_parquet(tmp_path / "in", filter=pc.field("id") == IDS[1])
    assert rows(exact.cast({"id": "int64"}), "id") == [IDS[1]]


@pytest.mark.parametrize("other", [decimals([7]), [0.5]], ids=range(2))
def test_decimals_that_are_rounded_are_warned_of(tmp_path, other):
    with pytest.warns(FeedWarning, match="column 'id' holds decimals with more digits"):
        rows(opened(tmp_path, {"id": decimals(IDS)}, {"id": other}), "id")


def test_a_map_is_aligned_lists_and_either_can_be_read_alone(place):
    maps = pa.array([[("a", 1), ("b", 2)], []], COUNTS)
    read = place({"a.parquet": {"m": maps, "id": [0, 1]}})
    assert stored(read(columns="m")) == {"m.key": [["a", "b"], []], "m.value": [[1, 2], []]}
    assert stored(read(), ["m.key"]) == {"m.key": [["a", "b"], []]}
    assert stored(read(columns="m.value")) == {"m.value": [[1, 2], []]}


@pytest.mark.parametrize(
    ("other", "last"),
    [({"v": VECTORS[:1]}, [1, 2, 3, 4]), ({"v": [[5.0]]}, [5]), ({"id": [1]}, [])],
    ids=range(3),
)
def test_spark_vectors_are_one_column(tmp_path, other, last):
    feed = opened(tmp_path, {"v": VECTORS}, other, columns="v")
    expected = {"v": [[1, 2, 3, 4], [0, 0, 0, 9], last]}
    assert stored(feed, ["v"]) == stored(rewritten(feed.select("v"), tmp_path)) == expected


@pytest.mark.filterwarnings("error::feeds.FeedWarning")
def test_a_spark_vector_keeps_its_fields(tmp_path):
    write(tmp_path / "dense.parquet", {"v": VECTORS[:1]})
    write(tmp_path / "sparse.parquet", {"v": VECTORS[1:]})
    dense = feeds.read_parquet(tmp_path / "dense.parquet")
    assert list(dense.schema) == ["v", "v.type", "v.size", "v.indices", "v.values"]
    batch = dense.pad(["v", "v.values"], 4).batch(1).peek()
    assert batch["v"].tolist() == batch["v.values"].tolist() == [[1, 2, 3, 4]]
    assert stored(rewritten(dense, tmp_path))["v.values"] == [[1, 2, 3, 4]]
    sparse = feeds.read_parquet(tmp_path / "sparse.parquet", filter=pc.field("v", "size") == 4)
    assert stored(sparse, ["v.indices", "v.values"]) == {"v.indices": [[3]], "v.values": [[9]]}
    alone = feeds.read_parquet(tmp_path / "sparse.parquet", columns="v.values")
    with pytest.warns(FeedWarning, match="'v.values' lacks the zeros.*Use column 'v'"):
        assert stored(alone) == {"v.values": [[9]]}


def test_hugging_face_arrays_keep_their_shape(tmp_path):
    tags = {
        "ARROW:extension:name": "datasets.features.features.Array2DExtensionType",
        "ARROW:extension:metadata": json.dumps([[2, 3], "int32"]),
    }
    field, values = (
        pa.field("x", pa.list_(pa.list_(pa.int32())), metadata=tags),
        [[[1, 2, 3], [4, 5, 6]]],
    )
    feed = opened(tmp_path, pa.table([values], pa.schema([field])))
    for one in (feed, rewritten(feed, tmp_path)):
        assert (one.schema["x"], one.peek()["x"].tolist()) == (Field("int32", (2, 3)), values)


def test_bfloat16_comes_back_and_can_be_filtered_or_widened(tmp_path):
    back = rewritten(feeds.from_columns({"x": [0.5, 3.0]}).cast({"x": "bfloat16"}), tmp_path)
    assert (back.schema["x"].dtype, stored(back)) == ("bfloat16", {"x": [0.5, 3]})
    assert stored(feeds.read_parquet(tmp_path / "out", filter=pc.field("x") > 1)) == {"x": [3]}
    write(tmp_path / "z.parquet", {"x": [0.1]})
    assert stored(feeds.read_parquet(tmp_path)) == {"x": [0.5, 3, 0.1]}


def test_a_struct_is_selected_by_name_and_written_whole_even_with_no_rows(tmp_path):
    images = [{"bytes": b"x", "path": "a.png"}]
    feed = opened(tmp_path, {"image": images, "label": [1]}).select("image")
    for one in (feed, feed.map(lambda columns: columns)):
        rewritten(one, tmp_path)
        assert pq.read_table(tmp_path / "out").to_pydict() == {"image": images}
    rewritten(feed.filter(lambda columns: [False]), tmp_path)
    assert pq.read_table(tmp_path / "out").to_pydict() == {"image": []}


def test_all_but_floats_get_a_dictionary(tmp_path):
    maps = pa.array([[("a", 0.5)]], pa.map_(pa.string(), pa.float32()))
    structs = pa.StructArray.from_arrays([[[1]], [0.5]], ["l", "f"])
    rewritten(opened(tmp_path, {"m": maps, "s": structs}), tmp_path)
    group = pq.read_metadata(next((tmp_path / "out").glob("*.parquet"))).row_group(0)
    assert [group.column(n).has_dictionary_page for n in range(4)] == [True, False, True, False]
