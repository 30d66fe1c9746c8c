import datetime
import decimal
import math
import operator
import pickle

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import feeds
from feeds import RecipeError, StateError
from tests.parquet_files import epoch, source_of, stored, write

x, p, number = pc.field("x"), pc.field("p"), pc.field("id")


def chunks(feed):
    return len(source_of(feed).manifest.rows)


def test_row_groups_are_pruned_and_every_row_left_out_is_counted(tmp_path):
    write(tmp_path / "a.parquet", {"id": range(100), "x": range(100)}, row_group_size=10)
    feed = feeds.read_parquet(tmp_path, columns="id", filter=(x >= 35) & (x < 52))
    values, stats = epoch(feed)
    assert (values, stats["dropped"]) == (list(range(35, 52)), {"filter=": 83})
    assert (chunks(feed), feed.count(local=True), list(feed.schema)) == (3, 17, ["id"])
    assert stored(pickle.loads(pickle.dumps(feed))) == {"id": values}


@pytest.mark.parametrize(
    "values",
    [
        pa.array(list("abcd")),
        pa.array(list("abcé")).dictionary_encode(),
        pa.array([b"a", b"b", b"\x80", b"\xff"]),
        pa.array([0, 1, 2**63, 2**64 - 1], pa.uint64()),
        pa.array([-1.5, 0, 0.1, 7], pa.float32()),
        pa.array([decimal.Decimal(n) / 4 for n in (-2, -1, 1, 2)], pa.decimal128(5, 2)),
        pa.array([datetime.date(2020, 1, day) for day in (1, 2, 3, 4)]),
        *(pa.array([1, 2, 3, 4], pa.timestamp(unit, "UTC")) for unit in ("s", "ms", "us", "ns")),
    ],
    ids=lambda values: str(values.type),
)
def test_statistics_of_each_type_prune(tmp_path, values):
    write(tmp_path / "a.parquet", {"id": range(4), "x": values}, row_group_size=1)
    third = values[2].value if pa.types.is_dictionary(values.type) else values[2]
    feed = feeds.read_parquet(tmp_path, filter=x >= third)
    assert (stored(feed)["id"], chunks(feed)) == ([2, 3], 2)


COMPARISONS = [operator.lt, operator.le, operator.eq, operator.ne, operator.ge, operator.gt]
fields = st.sampled_from([x, pc.field("n"), p])
conditions = st.recursive(
    st.builds(operator.call, st.sampled_from(COMPARISONS), fields, st.sampled_from([0, 1, 1.5, 2]))
    | st.builds(lambda f, some: f.isin(some), fields, st.sampled_from([[1], [0, 2], [1, None]]))
    | fields.map(lambda f: f.is_null())
    | fields.map(lambda f: f.is_valid())
    | st.sampled_from([x.is_nan(), x.is_null(nan_is_null=True), x + pc.field("n") > p]),
    lambda inner: (
        inner.map(operator.invert)
        | st.builds(operator.call, st.sampled_from([operator.and_, operator.or_]), inner, inner)
    ),
    max_leaves=3,
)
FLOATS = [0.0, -0.0, 1.0, 2.0, math.nan, None]
GRID = [(a, b) for a in FLOATS for b in FLOATS]


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """Row groups of two rows with every pair of zero, NaN, null and numbers; and their table."""
    folder, tables = tmp_path_factory.mktemp("awkward"), []
    for index, key in enumerate([1, None]):
        floats = [value for pair in GRID for value in pair]
        whole = [[0, 1, 2, None, None][i * i % 7 % 5] for i in range(len(floats))]
        ids = range(100 * index, 100 * index + len(floats))
        table = pa.table(
            {"id": ids, "x": pa.array(floats, "float32"), "n": pa.array(whole, "int8")}
        )
        name = "__HIVE_DEFAULT_PARTITION__" if key is None else key
        write(folder / f"p={name}" / "a.parquet", table, row_group_size=2)
        tables.append(table.append_column("p", pa.array([key] * len(table), pa.int64())))
    return folder, pa.concat_tables(tables)


@settings(max_examples=40)
@given(conditions)
@example(x != 1)
@example(~(x < 5))
@example(x.is_null(nan_is_null=True))
@example(x.isin([0.0]))
@example(x.isin([-0.0]))
@example(x.isin([math.nan]))
@example(~x.isin([1.0]))
@example(pc.field("n").is_null() | (p == 2))
def test_pruning_never_changes_the_rows(awkward, condition):
    folder, table = awkward
    found = stored(feeds.read_parquet(folder, filter=condition), ["id"]).get("id", [])
    assert found == table.filter(condition)["id"].to_pylist()


def test_folders_are_pruned_before_any_footer_is_read(gcs, tmp_path):
    for key in range(4):
        write(tmp_path / f"p={key}" / "a.parquet", {"id": [key, 10 + key]} if key % 2 else b"bad")
    url = gcs.upload(tmp_path)
    gcs.traffic()
    feed = feeds.read_parquet(url, filter=p.isin([1, 3]), storage_options=gcs.options)
    assert sorted(name.split("/")[2] for name in gcs.traffic().downloads) == ["p=1", "p=3"]
    values, stats = epoch(feed)
    assert (values, stats["dropped"]) == ([1, 11, 3, 13], {"files that filter= ruled out": 2})
    assert len(feed.batch(2).loader(local=True)) == 2
    mixed = feeds.read_parquet(tmp_path, filter=(p == 1) & (number > 5))
    assert stored(mixed) == {"id": [11], "p": [1]}


def test_a_files_own_column_wins_in_a_filter_too(tmp_path):
    write(tmp_path / "p=1" / "a.parquet", {"id": [0, 1], "p": [1, 2]})
    write(tmp_path / "p=2" / "a.parquet", {"id": [2, 3], "p": [2, 3]})
    assert stored(feeds.read_parquet(tmp_path, filter=p == 2))["id"] == [1, 2]
    assert stored(feeds.read_parquet(tmp_path, filter=p == 3))["id"] == [3]


@pytest.mark.parametrize("condition", [p == 9, number > 9, number * 2 == 3, pc.scalar(False)])
def test_a_filter_that_keeps_nothing_counts_zero_and_is_an_error_to_load(tmp_path, condition):
    write(tmp_path / "p=1" / "a.parquet", {"id": [0, 1]})
    feed = feeds.read_parquet(tmp_path, filter=condition)
    assert (feed.count(local=True), list(feed.schema)) == (0, ["id", "p"])
    with pytest.raises(feeds.FeedError, match="no rows"):
        epoch(feed.repeat())


def test_a_filter_sees_the_columns_as_they_are_over_all_files(tmp_path):
    write(tmp_path / "a.parquet", {"id": [0], "t": pa.array([2], pa.timestamp("ms"))})
    write(tmp_path / "b.parquet", {"id": [1], "t": pa.array([2], pa.timestamp("us")), "x": [5]})
    late = pc.field("t") > pa.scalar(1000, pa.timestamp("us"))
    for condition, expected in [(late, [0]), (x == 5, [1]), (x.is_null(), [0])]:
        assert stored(feeds.read_parquet(tmp_path, filter=condition))["id"] == expected


def test_rows_with_nulls_can_be_filtered_out(tmp_path):
    write(tmp_path / "a.parquet", {"id": [1, None, 3]})
    assert epoch(feeds.read_parquet(tmp_path, filter=number.is_valid()))[0] == [1, 3]


def test_struct_fields_lists_and_the_list_form_can_be_filtered_on(tmp_path):
    write(tmp_path / "a.parquet", {"id": [0, 1], "s": [{"a": 1}, {"a": 2}], "l": [[], [7]]})
    has_items = pc.list_value_length(pc.field("l")) > 0
    for condition in (
        pc.field("s", "a") == 2,
        pc.field("s.a") == 2,
        has_items,
        [("id", "in", [1])],
    ):
        assert stored(feeds.read_parquet(tmp_path, filter=condition))["id"] == [1]


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        (pc.field("lable") == 1, "column 'lable'.*Did you mean 'label'"),
        (pc.field("s", "b") == 1, r"column 's\.b'"),
        (pc.field("label") == "cat", "cannot apply filter.*int64, string"),
        (pc.field("s").is_null() | (pc.field("s", "a") == 1), "tests the struct 's'"),
        (pc.field("label") + 1, "not true or false"),
    ],
)
def test_a_bad_filter_is_refused_at_opening(tmp_path, condition, message):
    write(tmp_path / "a.parquet", {"label": [1], "s": [{"a": 1}]})
    with pytest.raises(RecipeError, match=message):
        feeds.read_parquet(tmp_path, filter=condition)


def test_a_state_knows_its_filter_whatever_the_order_of_a_set(tmp_path):
    write(tmp_path / "a.parquet", {"id": range(100)})

    def loader(values):
        return feeds.read_parquet(tmp_path, filter=number.isin(values)).batch(4).loader(local=True)

    values = list(range(50))
    state = loader(values).state_dict()
    loader(values[::-1]).load_state_dict(state)
    with pytest.raises(StateError, match="another recipe"):
        loader([*values[:25], 77, *values[26:]]).load_state_dict(state)


@pytest.mark.parametrize("nothing", [[], (), [[]]])
def test_no_conditions_keep_every_row(tmp_path, nothing):
    feed = feeds.read_parquet(write(tmp_path / "a.parquet", {"id": [1, 2]}), filter=nothing)
    assert (stored(feed), source_of(feed).selection) == ({"id": [1, 2]}, "")


def test_a_column_is_found_whatever_its_name_is_part_of(tmp_path):
    write(tmp_path / "a.parquet", {"id": [0, 1], "a": [[1], [2]], "s": [{"a": 1}, {"a": 2}]})
    both = (pc.field("s", "a") > 0) & (pc.field("s.a") > 1)
    for condition in (both, pc.struct_field(pc.field("s"), "a") == 2):
        assert stored(feeds.read_parquet(tmp_path, columns="id", filter=condition)) == {"id": [1]}


@pytest.mark.parametrize("digits", [(5, 2), (38, 0), (30, 20)])
def test_decimals_are_compared_with_integers(tmp_path, digits):
    values = pa.array(map(decimal.Decimal, [4, 5, 6]), pa.decimal128(*digits))
    write(tmp_path / "a.parquet", {"id": range(3), "x": values}, row_group_size=1)
    feed = feeds.read_parquet(tmp_path, filter=(x >= 5) & (number / 2 == 0))
    assert (stored(feed)["id"], chunks(feed)) == ([1], 2)


def test_a_state_tells_apart_filters_that_pyarrow_prints_alike(tmp_path):
    write(tmp_path / "a.parquet", {"id": range(100)})

    def loader(two):
        return feeds.read_parquet(tmp_path, filter=number / two != 1).batch(4).loader(local=True)

    assert str(number / 2) == str(number / 2.0)
    with pytest.raises(StateError, match="another recipe"):
        loader(2.0).load_state_dict(loader(2).state_dict())
