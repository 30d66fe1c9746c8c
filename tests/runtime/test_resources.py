"""CPUs, memory and clean-up, on real Ray."""

import contextlib
import gc
import sys
import time
import types
import uuid
from itertools import islice

import numpy as np
import pytest
import ray
from ray.util.placement_group import placement_group, remove_placement_group

import feeds
from feeds.stages.functions import FEW_ROWS
from tests.reading import batches, write_parts
from tests.runtime.watching import MB, dealers, eventually, store, unreclaimable_bytes

pytestmark = pytest.mark.usefixtures("ray_cluster")


def ids(count):
    return feeds.from_columns({"id": np.arange(count)})


def bulky(log):
    """4 pools that each grow to 250 MB. Every call leaves a file in `log`, a byte for each row."""

    def grow(columns):
        (log / uuid.uuid4().hex).write_bytes(bytes(len(columns["id"])))
        return columns | {"bulk": np.zeros((len(columns["id"]), 50_000), np.uint8)}

    return ids(20_000).shuffle(window=5000).map(grow).batch(100)


@contextlib.contextmanager
def only_cpus(count):
    group = placement_group([{"CPU": ray.cluster_resources()["CPU"] - count}])
    ray.get(group.ready(), timeout=60)
    try:
        yield
    finally:
        remove_placement_group(group)


def until_still(measure):
    before, now = None, measure()
    while now != before:
        time.sleep(2)
        before, now = now, measure()
    return now


def test_a_job_that_leaves_no_cpu_is_told_so():
    with (
        only_cpus(0),
        pytest.warns(feeds.FeedWarning, match="waiting for a CPU"),
        pytest.raises(
            feeds.FeedError, match=r"No read task got a CPU in 7 s.*0 of the cluster's 4"
        ),
    ):
        next(iter(ids(10).batch(2).loader(timeout=7)))


def test_a_task_that_fits_no_node_is_told_so():
    with pytest.raises(feeds.FeedError, match="No node can run a task with num_cpus=99"):
        next(iter(ids(10).map(dict, num_cpus=99).batch(2).loader(timeout=0.5)))


DOUBLING = "def double(columns):\n    return {'id': 2 * columns['id']}\n"


def module_only_here(name, monkeypatch):
    module = types.ModuleType(name)
    exec(DOUBLING, vars(module))
    monkeypatch.setitem(sys.modules, name, module)
    return module


def test_a_spawned_process_can_use_its_main_script(monkeypatch):
    feed = ids(3).map(module_only_here("__mp_main__", monkeypatch).double)
    with feed.batch(3).loader() as loader:
        assert batches(loader) == [{"id": [0, 2, 4]}]


def test_code_that_workers_lack_is_named(monkeypatch):
    feed = ids(3).flat_map(module_only_here("unshipped", monkeypatch).double)
    for use in (lambda: batches(feed.batch(3).loader()), feed.count):
        with pytest.raises(feeds.RecipeError, match="cannot import: No module named 'unshipped'"):
            use()


def test_on_one_cpu_a_paused_feed_piles_nothing_up_and_lets_others_run(tmp_path):
    spilled = store().spilled_bytes_total
    mixed = feeds.mix({"a": ids(600).shuffle(window=90), "b": ids(70)}, weights={"a": 1, "b": 1})
    with only_cpus(1):
        # The limits below are those of a rank whose prefetch ends inside the first pool.
        training, stopped = bulky(tmp_path).shards(2, prefetch_bytes=64 * MB)
        seen = [i for batch in islice(training, 2) for i in batch["id"].tolist()]
        with mixed.batch(100).loader() as validation:
            assert batches(validation) == batches(mixed.batch(100).loader(local=True))
        grown = until_still(lambda: sum(call.stat().st_size for call in tmp_path.iterdir()))
        assert grown < 20_000 / 2
        most = 0
        for batch in training:
            seen += batch["id"].tolist()
            # Not the bytes used: those include released blocks, which Ray deletes when it likes.
            most = max(most, store().object_store_bytes_primary_copy)
        most = max(most, unreclaimable_bytes())  # with those that only the rank holds
        training.close()
        stopped.close()
    assert len(set(seen)) == 10_000
    assert most < 600 * MB  # of 1,000 that pass through
    assert store().spilled_bytes_total == spilled


def test_a_rank_that_only_prefetches_makes_no_other_read_again(tmp_path):
    def grow(columns):
        if len(columns["id"]) > FEW_ROWS:  # or it is the trial that sizes a window's slices
            (tmp_path / f"{columns['id'][0]}-{uuid.uuid4().hex}").touch()
        return columns | {"bulk": np.zeros((len(columns["id"]), 50_000), np.uint8)}

    def first_ids_of_calls():
        return [path.name.split("-")[0] for path in tmp_path.iterdir()]

    feed = ids(20_000).shuffle(window=100).map(grow).batch(10)
    early, late = feed.shards(2, prefetch_bytes=60 * MB)
    with early, late:
        next(iter(early))
        until_still(first_ids_of_calls)
        next(iter(late))
        calls = until_still(first_ids_of_calls)
    assert len(calls) * 100 * 50_000 > 120 * MB  # more than the 64 MiB that any read keeps
    assert len(calls) == len(set(calls))


@pytest.mark.parametrize("is_sliced", [False, True])
def test_a_jump_leaves_nothing_of_the_earlier_read_in_the_store(is_sliced):
    def widen(columns):
        return {"x": np.zeros((len(columns["id"]), 1000), np.uint8)}

    def held():
        until_still(lambda: store().object_store_bytes_primary_copy // MB)
        return unreclaimable_bytes() // MB

    feed = ids(40_000).map(widen).shuffle()
    feed = feed.map(lambda columns: {"x": columns["x"][:, :1]}) if is_sliced else feed
    with feed.batch(100).loader(prefetch=1, pools_ahead=1) as loader:
        sizes = []
        for epoch in range(0, 140, 10):
            loader.set_epoch(epoch)
            next(iter(loader))
            sizes += [held()] if epoch in (10, 130) else []
    # A round has 40. Timing decides if up to three are read ahead; a leak would add twelve.
    assert sizes[1] < sizes[0] + 150


def test_no_task_or_actor_outlives_its_loader(tmp_path):
    gc.collect()
    assert eventually(lambda: not dealers())
    closed, dropped = bulky(tmp_path).loader(), ids(100).batch(2).shards(2)
    for loader in (closed, *dropped):
        next(iter(loader))
    assert len(dealers()) == 2
    closed.close()
    del loader, dropped
    assert eventually(lambda: not dealers())
    assert eventually(lambda: ray.available_resources().get("CPU") == 4)
    assert eventually(lambda: unreclaimable_bytes() < MB), store()


def test_an_epochs_rounds_leave_the_store_while_the_next_window_is_awaited(tmp_path):
    def widen(columns, rng):
        for last in columns["id"][columns["id"] % 1000 == 999]:  # of a file
            while (tmp_path / str(last)).exists():  # so that the second epoch never comes
                time.sleep(0.05)
            (tmp_path / str(last)).touch()
        return {"x": np.zeros((len(columns["id"]), 2000), np.uint8)}

    def held():
        return unreclaimable_bytes() // MB

    path = write_parts(tmp_path / "data", id=np.arange(32_000).reshape(32, -1).tolist())
    before = held()
    with feeds.read_parquet(path).random_map(widen).shuffle().batch(100).loader() as loader:
        assert loader._layout.pools > 1
        assert sum(1 for _ in loader) == 320
        assert eventually(lambda: held() < before + 20)  # the epoch has 61
