"""A first window that is read twice gives the same batches as one that is read once."""

import tracemalloc
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest

import feeds
from feeds.order import layout
from feeds.planner import opening, plan
from feeds.planner.runner import HERE
from feeds.tasks.rounds import Key
from tests.reading import batches, local_ranks, steps, write_parts

FILES, ROWS = 12, 250


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    ids = np.arange(FILES * ROWS).reshape(FILES, ROWS)
    return write_parts(
        tmp_path_factory.mktemp("rows"),
        id=list(ids),
        a=list(ids.astype(np.int32) % 7),
        b=list(ids / 8),
        gaps=[pa.array(own, mask=own % 97 == 0) for own in ids],
        name=[[f"row {n}" for n in own] for own in ids],
        tokens=[[list(range(n % 5)) for n in own] for own in ids],
    )


@pytest.fixture
def open_early(monkeypatch):
    monkeypatch.setattr(layout, "POOL_ROWS", 700)
    monkeypatch.setattr(plan, "ROUND_BYTES", 80_000)
    return lambda: monkeypatch.setattr(opening, "MIN_BYTES", 0)


def has_opening(feed, key=Key(0, 0)):  # noqa: B008
    planned = plan.Plan(feed._recipe, feed._recipe.default_layout(), HERE)
    windows = opening.with_opening(planned.windows_from(key), planned, planned.work())
    return next(windows)[0].is_opening


RECIPES = {
    "plain": lambda f: f.shuffle(),
    "stacked": lambda f: f.stack("x", ["a", "b"], dtype="float64").shuffle(seed=3),
    "widened": lambda f: f.stack("x", ["a"], dtype="int64").shuffle().cast({"b": "float32"}),
    "padded": lambda f: f.shuffle().pad("tokens", 6),
    "padded to the batch": lambda f: f.shuffle().pad("tokens"),
    "several windows": lambda f: f.shuffle(window=1500),
    "taken": lambda f: f.take(2600).with_row_ids().shuffle(),
    "split": lambda f: f.train_test_split(0.2)[0].shuffle(),
}


@pytest.mark.parametrize("name", RECIPES)
def test_the_batches_and_states_are_the_same(folder, open_early, monkeypatch, name):
    monkeypatch.setattr(plan, "SLICED_ROUND_BYTES", 80_000)
    feed = RECIPES[name](feeds.read_parquet(folder).fill_null({"gaps": -1})).batch(64)

    def read():
        with feed.loader(local=True) as loader:
            seen = [(batches([one]), loader.state_dict()) for _ in range(2) for one in loader]
            return seen, loader.stats()["dropped"]

    expected = read()
    assert not has_opening(feed)
    open_early()
    assert has_opening(feed)
    assert read() == expected


@pytest.mark.parametrize("done", [0, 1, 2, 9])
@pytest.mark.parametrize("per_node", [1, 3])
def test_ranks_resume_inside_it_and_after_it(folder, open_early, done, per_node):
    feed = feeds.read_parquet(folder).select(["id"]).shuffle().batch(global_size=100)
    expected = [sorted(step[0]) for step in steps([feed.loader(local=True)])]
    open_early()
    with feed.loader(local=True) as first:
        list(islice(first, done))
        ranks = local_ranks(feed, 3, ranks_per_node=per_node)
        for loader in ranks:
            loader.load_state_dict(first.state_dict())
    assert [sorted(np.concatenate(step)) for step in steps(ranks)] == expected[done:]


def test_rows_too_few_for_an_opening_all_come(tmp_path, open_early, monkeypatch):
    monkeypatch.setattr(layout, "POOL_ROWS", 3)
    feed = feeds.read_parquet(write_parts(tmp_path, 1, id=[range(12)])).shuffle().batch(5)
    expected = batches(feed.loader(local=True))
    open_early()
    assert has_opening(feed)
    assert batches(feed.loader(local=True)) == expected


def test_only_a_first_window_that_is_quick_to_read_has_one(folder, open_early, gcs, tmp_path):
    open_early()
    local = feeds.read_parquet(folder).select(["id", "b"])
    assert has_opening(local.shuffle())
    assert not has_opening(local.shuffle(), Key(1, 0))
    assert not has_opening(local.shuffle(window=1500), Key(0, 1))
    others = [
        local,
        local.map(lambda columns: columns).shuffle(),
        local.shuffle().map(lambda columns: columns),
        local.cache(tmp_path).shuffle(),
        local.rolling("b", 4).shuffle(),
        feeds.read_parquet(gcs.upload(folder), storage_options=gcs.options).shuffle(),
        feeds.mix({"one": local, "other": local}).shuffle(),
    ]
    assert [feed for feed in others if has_opening(feed)] == []


def test_its_task_keeps_only_its_own_rows(tmp_path, open_early, monkeypatch):
    monkeypatch.setattr(layout, "POOL_ROWS", 40_000)
    open_early()
    ids = list(np.arange(80_000).reshape(40, -1))
    feed = feeds.read_parquet(write_parts(tmp_path, **{f"c{n}": ids for n in range(16)}))
    recipe = feed.stack("x", list(feed.schema)).shuffle()._recipe
    planned = plan.Plan(recipe, recipe.default_layout(), HERE)
    work = planned.work()
    pool = next(opening.with_opening(planned.windows(0), planned, work))[0]
    list(work.of_pool(pool))  # loads what it needs
    monkeypatch.setattr("feeds.columns.memory.POOLED_BYTES", 2**62)  # which is not traced
    monkeypatch.setattr("feeds.columns.memory.HEAP_BYTES", 0)
    tracemalloc.start()
    (one,) = work.of_pool(pool)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(one.blocks[0]) == pool.rows // opening.SHARE
    assert peak < pool.rows * 16 * 8 / 2
