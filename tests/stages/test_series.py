"""Series in time: gaps, several keys, a file a day, and forecast splits."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feeds
from tests.reading import local_ranks, rows, steps, write_parts
from tests.stages.cutting import cuts, stored

pytestmark = pytest.mark.filterwarnings("ignore:.*have fewer")
KEYS = ["site", "sensor"]
LAYOUTS = {"grouped": [*KEYS, "t"], "by day": ["day", *KEYS, "t"], "by time": ["t", *KEYS]}


def readings(spans, holes=(), layout="grouped"):
    """A series for each (first, length). `x` tells every row from every other."""
    parts = [
        pd.DataFrame({"site": "ab"[n % 2], "sensor": n // 2, "t": np.arange(first, first + length)})
        for n, (first, length) in enumerate(spans)
    ]
    frame = pd.concat(parts, ignore_index=True)
    frame = frame.assign(x=frame.index, day=frame.t // 5).drop(list(holes), errors="ignore")
    return frame.sort_values(LAYOUTS[layout], ignore_index=True)


def windows_of(frame, span, stride=1):
    """For each series, its windows as lists of x."""
    found = []
    for _, series in frame.groupby(KEYS):
        runs = np.split(series.x.to_numpy(), np.flatnonzero(np.diff(series.t) != 1) + 1)
        starts = [(run, n) for run in runs for n in range(0, len(run) - span + 1, stride)]
        found.append([run[n : n + span].tolist() for run, n in starts])
    return found


def made(feed):
    if not feed.count(local=True):
        return []
    (batch,) = feed.batch(10_000).loader(local=True)
    parts = [batch[name].numpy() for name in ("x", "x_future") if name in batch]
    return sorted(np.concatenate(parts, axis=1).tolist())


def table(frame):
    return pa.Table.from_pandas(frame, preserve_index=False)


def daily(folder, frame):
    for day, of_day in frame.groupby("day"):
        of_day.to_parquet(folder / f"day-{day:03}.parquet", index=False)
    return feeds.read_parquet(folder)


frames = st.builds(
    readings,
    st.lists(st.tuples(st.integers(0, 6), st.integers(5, 22)), min_size=1, max_size=4),
    st.sets(st.integers(1, 60), max_size=3),
    st.sampled_from(list(LAYOUTS)),
)
shapes = {"size": st.integers(1, 4), "stride": st.integers(1, 4), "horizon": st.integers(1, 3)}


@settings(max_examples=30, derandomize=True)
@given(frame=frames, cut=cuts, **shapes)
def test_windows_are_those_of_pandas_however_the_series_are_stored(
    frame, cut, size, stride, horizon
):
    expected = sorted(w for series in windows_of(frame, size + horizon, stride) for w in series)
    with stored(table(frame), cut) as feed:
        options = {"stride": stride, "horizon": horizon, "by": KEYS, "time": "t", "every": 1}
        assert made(feed.rolling("x", size, **options).shuffle()) == expected


@settings(max_examples=50, derandomize=True)
@given(
    frame=frames,
    cut=cuts,
    at=st.none() | st.integers(6, 14),
    share_context=st.booleans(),
    **shapes,
)
def test_no_test_target_is_trained_on_and_no_window_is_lost_without_need(
    frame, cut, at, share_context, size, stride, horizon
):
    share_context = share_context or at is None
    series, time = (
        windows_of(frame, size + horizon, stride),
        dict(zip(frame.x, frame.t, strict=True)),
    )
    every = [window for windows in series for window in windows]
    if at is None:
        test = [window for windows in series for window in windows[-2:]]
        held = {x for window in test for x in window[size:]}
        train = [window for window in every if window not in test and held.isdisjoint(window)]
        how = {"test_size": 2, "shuffle": False, "within": KEYS}
    else:
        test = [window for window in every if time[window[size * share_context]] >= at]
        train = [window for window in every if time[window[-1]] < at]
        how = {"at": {"t": at}}
    with stored(table(frame), cut) as feed:
        feed = feed.rolling("x", size, stride=stride, horizon=horizon, by=KEYS, time="t", every=1)
        sides = feed.train_test_split(**how, share_context=share_context)
        if every and not (train and test):
            with pytest.raises(feeds.DataError, match=f"{len(train)} of.* {len(test)} for testing"):
                made(sides[0])
            return
        trained, tested = map(made, sides)
    assert (trained, tested) == (sorted(train), sorted(test))
    assert {x for w in trained for x in w}.isdisjoint(x for w in tested for x in w[size:])


@settings(max_examples=10, derandomize=True)
@given(frame=frames, cut=cuts)
def test_the_last_rows_of_each_series_are_found_wherever_they_are_stored(frame, cut):
    last = frame.groupby(KEYS).tail(1)
    with stored(table(frame), cut) as feed:
        train, test = feed.train_test_split(1, shuffle=False, within=KEYS)
        assert rows(test, "x") == last.x.tolist()
        expected = sorted(w for series in windows_of(frame.drop(last.index), 2) for w in series)
        assert made(train.rolling("x", 2, by=KEYS, time="t", every=1)) == expected


@pytest.mark.parametrize(
    ("how", "counts"),
    [({"test_size": 0.2, "shuffle": False}, (102, 28)), ({"at": {"t": 160}}, (101, 29))],
)
def test_200_steps_with_windows_of_48_and_12_lose_only_those_that_straddle_the_cut(how, counts):
    feed = feeds.from_columns({"x": np.arange(200), "t": np.arange(200)})
    sides = feed.rolling("x", 48, horizon=12).shuffle().train_test_split(**how, share_context=True)
    train, test = map(made, sides)
    assert (len(train), len(test)) == counts
    assert train[-1][-1] + 1 == test[0][48]
    loader = sides[1].batch(64).loader(local=True)
    list(loader)
    assert loader.stats()["dropped"] == {"split": counts[0], "split_gap": 11}


def test_a_side_can_be_split_again_for_validation():
    feed = feeds.from_columns({"x": np.arange(9)}).rolling("x", 2, horizon=1)
    rest, test = feed.train_test_split(at={"x": 7}, share_context=True)
    train, valid = rest.train_test_split(at={"x": 5}, share_context=True)
    targets = [[window[-1] for window in made(side)] for side in (train, valid, test)]
    assert targets == [[2, 3, 4], [5, 6], [7, 8]]


def test_the_last_windows_of_interleaved_series_need_within(tmp_path):
    feed = daily(tmp_path, readings([(0, 20)] * 2)).rolling("x", 3, horizon=1, by=KEYS, time="t")
    for share_context in (False, True):
        with pytest.raises(feeds.DataError, match=r"within=\['site', 'sensor'\]"):
            made(feed.train_test_split(4, shuffle=False, share_context=share_context)[0])
    train, test = map(made, feed.train_test_split(2, shuffle=False, within=KEYS))
    assert [window[0] for window in test] == [15, 16, 35, 36]
    assert [window[-1] for window in train] == [*range(3, 15), *range(23, 35)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("is_test", [False, True])
def test_a_forecast_feed_resumes_at_another_world_size(tmp_path, layout, is_test):
    frame = readings([(0, 40)] * 3, holes=[9, 70], layout=layout)
    frame.to_parquet(tmp_path / "all.parquet", row_group_size=15)

    def feed():
        source = feeds.read_parquet(tmp_path)
        scaler = source.fit_scaler("t", by=KEYS, local=True)
        windows = source.rolling("x", 4, horizon=2, by=KEYS, time="t", every=1)
        side = windows.train_test_split(at={"day": 5}, share_context=True)[is_test]
        return side.map(scaler).shuffle(window=45).batch(global_size=6)

    def flat(taken):
        return [sorted(window for rank in step for window in rank) for step in taken]

    whole = flat(steps(local_ranks(feed(), 1), "x"))
    before = local_ranks(feed(), 2)
    for loops in [[iter(loader) for loader in before]] * 2:
        for loop in loops:
            next(loop)
    after = local_ranks(feed(), 3)
    for loader in after:
        loader.load_state_dict(before[0].state_dict())
    assert len(whole) > 4
    assert flat(steps(after, "x")) == whole[2:]


def test_a_file_a_day_gives_the_same_on_ray(ray_cluster, tmp_path):
    frame = readings([(0, 30)] * 3, holes=[40], layout="by day")
    feed = daily(tmp_path, frame).rolling("x", 8, by=KEYS, time="t", every=1).shuffle()
    with feed.batch(64).loader() as loader:
        found = [window for batch in loader for window in batch["x"].tolist()]
    assert found == rows(feed, "x")
    assert sorted(found) == sorted(w for series in windows_of(frame, 8) for w in series)


def test_a_state_knows_the_arguments_that_choose_windows_and_what_makes_their_columns():
    source = feeds.from_columns(table(readings([(0, 30)] * 2)))

    def loader(source=source, at=20, share_context=True, **changed):
        options = {"horizon": 1, "by": KEYS, "time": "t", "every": 1} | changed
        windows = source.rolling("x", 2, **options)
        sides = windows.train_test_split(at={"t": at}, share_context=share_context)
        return sides[0].batch(2).loader(local=True)

    state = loader().state_dict()
    loader().load_state_dict(state)
    for change in [
        {"at": 21},
        {"share_context": False},
        {"every": None},
        {"by": "site"},
        {"source": source.cast({"t": "float32"})},
        {"source": source.cast({"sensor": "bool"})},
    ]:
        with pytest.raises(feeds.StateError, match="another recipe"):
            loader(**change).load_state_dict(state)


@pytest.mark.parametrize("times", [[[0, 2, 1], [3]], [[0, 1, 2], [1]]])
def test_rows_out_of_time_order_are_refused(tmp_path, times):
    days = [pa.array(part, pa.int32()).cast(pa.date32()) for part in times]
    write_parts(tmp_path, t=days, x=times, by=[["a"] * 3, ["a"]])
    feed = feeds.read_parquet(tmp_path)
    told = r"'t' in .*part-\d.* series 'a' go back from 1970-01-03 to 1970-01-02\. Sort"
    with pytest.raises(feeds.DataError, match=told):
        feed.rolling("x", 2, by="by", time="t").peek()
    with pytest.raises(feeds.DataError, match="go back to before 2"):
        feed.rolling("x", 2).train_test_split(at={"x": 2})[0].peek()


@pytest.mark.parametrize(
    ("kind", "step", "every"),
    [
        (pa.timestamp("s"), 3600, "1h"),
        (pa.timestamp("ns", "Europe/Oslo"), 900 * 10**9, datetime.timedelta(minutes=15)),
        (pa.timestamp("ms"), 20, np.timedelta64(20, "ms")),
        (pa.duration("us"), 10**6, pd.Timedelta(seconds=1)),
        (pa.date64(), 86_400_000, "1d"),
        (pa.uint8(), 40, 40),
        (pa.float32(), 0.1, 0.1),
    ],
    ids=str,
)
def test_a_gap_ends_a_window_in_any_unit(kind, step, every):
    times = pa.array(np.array([0, 1, 2, 4, 5, 6]) * step).cast(kind)
    feed = feeds.from_columns(pa.table({"t": times, "x": range(6)}))
    assert made(feed.rolling("x", 3, time="t", every=every)) == [[0, 1, 2], [3, 4, 5]]
    assert len(made(feed.rolling("x", 3, time="t"))) == 4


@pytest.mark.parametrize(
    "at",
    [
        {"day": "2024-01-03"},
        {"day": datetime.datetime(2024, 1, 2, 12)},
        {"local": datetime.date(2024, 1, 3)},
        {"local": np.datetime64("2024-01-02T00:30")},
        {"local": "2024-01-02T23:00Z"},
        {"text": "2024-01-03"},
        {"x": 1.5},
    ],
    ids=str,
)
def test_rows_are_cut_at_a_value(at):
    days = pd.date_range("2024-01-01", periods=4, tz="Europe/Oslo")
    columns = {"day": days.date, "local": days, "text": days.strftime("%F"), "x": range(4)}
    sides = feeds.from_columns(table(pd.DataFrame(columns)[::-1])).train_test_split(at=at)
    assert [rows(side, "x") for side in sides] == [[1, 0], [3, 2]]


def test_the_user_is_told_of_a_wrong_step_and_of_chunks_that_hold_few_steps(tmp_path, monkeypatch):
    monkeypatch.setattr("feeds.stages.rolling.FEW_ROWS", 100)
    feed = daily(tmp_path, readings([(0, 300)] * 2))
    with pytest.warns(feeds.FeedWarning, match="600 of 600 stretches.*every="):
        assert not made(feed.rolling("x", 2, by=KEYS, time="t", every=2))
    with pytest.warns(feeds.FeedWarning, match="reads each row 9 times.*sort"):
        feeds.read_parquet(tmp_path).rolling("x", 56, by=KEYS, time="t").count(local=True)


def test_bad_arguments_are_refused():
    days = pa.array([0, 1, None], pa.int32()).cast(pa.date32())
    feed = feeds.from_columns(pa.table({"x": [1, 2, 3], "day": days, "name": list("abc")}))
    windows = feed.rolling("x", 1, horizon=1)
    for told, call in {
        "needs time=": lambda: feed.rolling("x", 2, every=1),
        "step above 0": lambda: feed.rolling("x", 2, time="day", every="1 month"),
        "has no unit": lambda: feed.rolling("x", 2, time="x", every="1h"),
        "cannot hold such a step": lambda: feed.rolling("x", 2, time="day", every="1h"),
        "one time or number": lambda: feed.rolling("x", 2, time="name"),
        "share between": lambda: feed.train_test_split(),
        "takes no test_size": lambda: feed.train_test_split(0.2, at={"x": 2}),
        "at is one column": lambda: feed.train_test_split(at={"x": 2, "day": 1}),
        "value of that kind": lambda: feed.train_test_split(at={"day": "soon"}),
        "after rolling": lambda: feed.train_test_split(at={"x": 2}, share_context=True),
        "needs shuffle=False": lambda: windows.train_test_split(0.5, share_context=True),
        "before take": lambda: windows.take(1).train_test_split(at={"x": 2}),
        "before mix": lambda: feeds.mix({"a": windows}).train_test_split(at={"day": 2}),
    }.items():
        with pytest.raises(feeds.RecipeError, match=told):
            call()
    for bad in (feed.rolling("x", 2, time="day"), feed.train_test_split(at={"day": 1})[0]):
        with pytest.raises(feeds.DataError, match=r"'day'.* has nulls"):
            bad.peek()
