import numpy as np
import pyarrow as pa
import pytest
import tiledb
from hypothesis import given, settings
from hypothesis import strategies as st

import feeds
from feeds.columns.base import Dense
from feeds.columns.rows import concat
from feeds.columns.windows import Windows
from tests.reading import batches, rows, write_parts
from tests.stages.cutting import by_every_route, cuts, joined, stored

pytestmark = pytest.mark.filterwarnings("ignore:.*series have fewer")
groups = st.lists(st.integers(1, 14), min_size=1, max_size=4)


def windows(values, keys, size, stride, horizon):
    """Each window with its future, and how many rows are in none."""
    made = [
        group[start : start + size + horizon].tolist()
        for group in np.split(values, np.flatnonzero(np.diff(keys)) + 1)
        for start in range(0, len(group) - size - horizon + 1, stride)
    ]
    return made, len(values) - len({value for window in made for value in window})


def series(lengths):
    keys = np.repeat(np.arange(len(lengths))[::-1], lengths)
    return pa.table({"x": np.arange(len(keys)), "t": np.arange(len(keys)), "sensor": keys})


@given(
    lengths=groups,
    cut=cuts,
    size=st.integers(1, 6),
    stride=st.integers(1, 8),
    horizon=st.integers(0, 2),
    by=st.sampled_from([None, "sensor"]),
    filtered=st.booleans(),
)
def test_rolling_equals_plain_numpy(lengths, cut, size, stride, horizon, by, filtered):
    table = series(lengths)
    values, keys = table["x"].to_numpy(), table["sensor"].to_numpy() * bool(by)
    kept = values % 5 != 2 if filtered else values >= 0
    expected, unused = windows(values[kept], keys[kept], size, stride, horizon)
    with stored(table, cut) as feed:
        feed = feed.filter(lambda c: c["x"] % 5 != 2) if filtered else feed
        feed = feed.rolling("x", size, stride=stride, by=by, horizon=horizon)
        assert feed.count(local=True) == len(expected)
        if not expected:
            return
        made = joined(by_every_route(feed.batch(3)))
        loader = feed.shuffle().batch(3).loader(local=True)
        assert len(loader) == -(-len(expected) // 3)
        assert sorted(joined(batches(loader))["x"]) == made["x"]
    assert made["x"] == [window[:size] for window in expected]
    assert made.get("x_future") == ([window[size:] for window in expected] if horizon else None)
    assert made["t"] == [window[0] for window in expected]
    dropped = {"rolling": unused, "filter": int((~kept).sum())}
    assert loader.stats()["dropped"] == {reason: n for reason, n in dropped.items() if n}


def test_a_window_may_be_longer_than_a_file(tmp_path):
    write_parts(tmp_path, x=[[0], [1], [2], [3, 4], [5]], by=[["a"]] * 3 + [["a", "a"], ["b"]])
    feed = feeds.read_parquet(tmp_path).rolling("x", 4, by="by")
    assert rows(feed, "x") == [[0, 1, 2, 3], [1, 2, 3, 4]]


@pytest.mark.parametrize("filtered", [False, True])
def test_windows_cross_the_tiles_of_a_tiledb_array(tmp_path, filtered):
    values = np.arange(120, dtype=np.float32).reshape(60, 2)
    domain = tiledb.Domain(
        tiledb.Dim("time", (0, 59), tile=4, dtype=np.int64),
        tiledb.Dim("channel", (0, 1), tile=2, dtype=np.int64),
    )
    schema = tiledb.ArraySchema(domain=domain, attrs=[tiledb.Attr("x", dtype=np.float32)])
    tiledb.Array.create(uri := str(tmp_path / "series"), schema)
    for start, stop in [(0, 21), (26, 60)]:  # the hole parts the array into several chunks
        with tiledb.open(uri, "w") as array:
            array[start:stop, :] = values[start:stop]
    times = np.r_[0:21, 26:60]
    feed = feeds.read_tiledb(uri)
    if filtered:
        feed, times = feed.filter(lambda c: c["time"] % 7 > 0), times[times % 7 > 0]
    made = joined(by_every_route(feed.rolling("x", 9, stride=2, horizon=1).batch(5)))
    expected = np.array(windows(times, 0 * times, 9, 2, 1)[0])
    assert made["x"] == values[expected[:, :9]].tolist()
    assert made["x_future"] == values[expected[:, 9:]].tolist()
    assert made["time"] == expected[:, 0].tolist()


def test_too_few_rows_for_a_window_are_counted_in_the_error():
    with pytest.raises(feeds.DataError, match=r"no rows.*'rolling': 3"):
        feeds.from_columns({"x": [1, 2, 3]}).rolling("x", 4).peek()


def test_series_that_come_back_are_joined_with_a_warning_unless_their_order_is_checked(tmp_path):
    write_parts(tmp_path, x=[[0, 1], [2, 3]], by=[["a", "b"], ["b", "a"]])
    with pytest.warns(feeds.FeedWarning, match=r"not stored one after another.*time="):
        assert rows(feeds.read_parquet(tmp_path).rolling("x", 2, by="by"), "x") == [[0, 3], [1, 2]]


def test_nulls_are_an_error_until_they_are_filled():
    feed = feeds.from_columns({"x": [1, None, 3]})
    assert rows(feed.fill_null(0).rolling("x", 2), "x") == [[1, 0], [0, 3]]
    assert rows(feed.rolling("x", 2).fill_null(0), "x") == [[1, 0], [0, 3]]
    assert np.isnan(rows(feed.rolling("x", 2).cast({"x": "float32"}), "x")).sum() == 2
    with pytest.raises(feeds.DataError, match=r"'x'.*fill_null"):
        feed.rolling("x", 2).peek()


def test_values_that_no_window_holds_cannot_fail_a_cast():
    feed = feeds.from_columns({"x": [1, 2, 3, 999, 4, 5, 6], "by": [0, 0, 0, 1, 2, 2, 2]})
    feed = feed.rolling("x", 2, by="by").cast({"x": "int8"})
    assert rows(feed, "x") == [[1, 2], [2, 3], [4, 5], [5, 6]]


def test_windows_travel_as_one_series():
    steps = np.zeros((5000, 8), np.float32)
    shuffled = Windows(Dense(steps), np.random.default_rng(0).permutation(4000), 96)
    assert concat([shuffled, shuffled]).compact().nbytes < 3 * steps.nbytes
    assert shuffled.take(np.array([0, 1])).compact().series.nbytes <= 2 * 96 * 32


def test_bad_recipes_are_refused():
    feed = feeds.from_columns({"x": [1, 2], "text": ["a", "b"], "x_future": [1, 2]})
    with pytest.raises(feeds.RecipeError, match="numbers of one shape"):
        feed.rolling("text", 2)
    with pytest.raises(feeds.RecipeError, match="before shuffle"):
        feed.shuffle().rolling("x", 2)
    with pytest.raises(feeds.RecipeError, match="second column 'x_future'"):
        feed.rolling("x", 1, horizon=1)
    with pytest.raises(feeds.RecipeError, match="stride must be"):
        feed.rolling("x", 1, stride=0)
    with pytest.raises(feeds.RecipeError, match="'x' is both"):
        feed.rolling("x", 1, by="x")


def test_a_random_split_of_overlapping_windows_is_refused():
    feed = feeds.from_columns(series([10, 10]))
    with pytest.raises(feeds.RecipeError, match=r"overlap.*shuffle=False"):
        feed.rolling("x", 4).train_test_split(0.2)
    with pytest.raises(feeds.RecipeError, match="overlap"):
        feed.rolling("x", 4, stride=4, horizon=1).shuffle().train_test_split(0.2)
    train, test = feed.rolling("x", 4, stride=4).train_test_split(0.2)
    assert (train.count(local=True), test.count(local=True)) == (4, 1)


@settings(max_examples=25)
@given(
    lengths=st.lists(st.integers(20, 30), min_size=1, max_size=3),
    cut=cuts,
    size=st.integers(1, 5),
    stride=st.integers(1, 3),
    horizon=st.integers(0, 2),
    within=st.sampled_from([None, "sensor"]),
)
def test_a_split_by_position_shares_no_value(lengths, cut, size, stride, horizon, within):
    table = series(lengths)
    keys = table["sensor"].to_numpy() * bool(within)
    everything = windows(table["x"].to_numpy(), keys, size, stride, horizon)[0]
    runs = [[w for w in everything if keys[w[0]] == key] for key in dict.fromkeys(keys)]
    test = [window for run in runs for window in run[-2:]]
    train = [w for w in everything if not set(w) & {value for held in test for value in held}]
    with stored(table, cut) as feed:
        feed = feed.rolling("x", size, stride=stride, horizon=horizon, by=within)
        sides = feed.train_test_split(2, shuffle=False, within=within)
        assert [rows(side, "t") for side in sides] == [[w[0] for w in s] for s in (train, test)]


def test_the_windows_between_the_sides_are_counted():
    feed = feeds.from_columns({"x": np.arange(12)}).rolling("x", 3).shuffle()
    train, test = feed.train_test_split(0.2, shuffle=False)
    loader = train.batch(8).loader(local=True)
    assert max(batches(loader)[0]["x"]) == [5, 6, 7]
    assert sorted(rows(test, "x")) == [[8, 9, 10], [9, 10, 11]]
    assert loader.stats()["dropped"] == {"split": 2, "split_gap": 2}


def test_a_filter_after_rolling_may_keep_nothing_of_a_call():
    feed = feeds.from_columns({"x": np.arange(1000)}).rolling("x", 3)
    assert feed.filter(lambda c: c["x"][:, 0] % 400 < 100).count(local=True) == 300
