"""The guarantees, on real Ray."""

import json
import os
import threading
import time
from itertools import islice

import numpy as np
import pytest
import ray

import feeds
from tests.reading import batches, local_ranks, rows, steps, write_parts

pytestmark = pytest.mark.usefixtures("ray_cluster")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """203 ids in 21 chunks."""
    folder = tmp_path_factory.mktemp("ids")
    return feeds.read_parquet(write_parts(folder, 10, id=np.array_split(np.arange(203), 3)))


def merged(step):
    return sorted(row for own in step for row in own)


def close(loaders):
    for loader in loaders:
        loader.close()


@pytest.mark.parametrize("is_filtered", [False, True])
@pytest.mark.parametrize(
    "ranks", [1, 8, *(pytest.param(ranks, marks=pytest.mark.slow) for ranks in (2, 3))]
)
def test_every_id_comes_once_in_one_order(stored, ranks, is_filtered):
    def with_call_size(columns):
        return columns | {"call": np.full(len(columns["id"]), columns["id"].sum())}

    feed = stored.filter(lambda c: c["id"] % 5 > 0) if is_filtered else stored
    feed = feed.shuffle(seed=1, window=40).map(with_call_size).batch(global_size=21, tail="pad")
    loaders, alone = feed.shards(ranks, ranks_per_node=3), feed.loader(local=True)
    for _ in range(2):
        together = list(zip(*loaders, strict=True))
        ids = [
            i for step in together for batch in step for i in batch["id"][batch["valid"]].tolist()
        ]
        assert sorted(ids) == [i for i in range(203) if i % 5 or not is_filtered]
        for step, expected in zip(together, alone, strict=True):
            for name in ("id", "call"):
                assert merged(b[name].tolist() for b in step) == sorted(expected[name].tolist())
    assert loaders[-1].stats()["dropped"] == ({"filter": 82} if is_filtered else {})
    close(loaders)


def test_fewer_chunks_than_ranks_in_other_processes(tmp_path):
    @ray.remote(num_cpus=0)
    def read(loaders):
        found = steps(loaders)
        close(loaders)
        return found

    feed = feeds.read_parquet(write_parts(tmp_path, id=[range(20), range(20, 43)])).shuffle()
    shards = feed.batch(2).shards(8)
    first, second = ray.get([read.remote(shards[:4]), read.remote(shards[4:])])
    together = [a + b for a, b in zip(first, second, strict=True)]
    assert together == steps(local_ranks(feed.batch(2), 8))
    assert merged(map(merged, together)) == list(range(43))


def test_resuming_at_every_step_on_another_world_size_gives_the_rest(stored):
    feed = stored.filter(lambda c: c["id"] % 7 > 0).shuffle(window=40).batch(global_size=21)
    two, three = feed.shards(2), feed.shards(3)
    states, whole = [two[0].state_dict()], []
    for step in zip(*two, strict=True):
        whole.append(merged(batch["id"].tolist() for batch in step))
        assert two[0].state_dict() == two[1].state_dict()
        states.append(two[0].state_dict())
    next_epoch = list(map(merged, steps(two)))
    close(two)
    for done, state in enumerate(states):
        assert len(json.dumps(state)) < 1024
        for loader in three:
            loader.load_state_dict(state)
        assert list(map(merged, steps(three))) == (whole[done:] or next_epoch)
    close(three)


def test_a_rank_that_stops_or_never_starts_blocks_nobody(monkeypatch):
    values = np.arange(4096)
    feed = feeds.from_columns({"id": values}).map(
        lambda c: c | {"bulk": np.zeros((len(c["id"]), 40_000), np.uint8)}
    )
    runner, stopper, sleeper = loaders = feed.batch(32).shards(3, prefetch=1)
    first = next(iter(stopper))
    assert [i for b in runner for i in b["id"].tolist()] == values[0::3].tolist()
    assert [i for b in [first, *stopper] for i in b["id"].tolist()] == values[1::3].tolist()
    assert [i for b in sleeper for i in b["id"].tolist()] == values[2::3].tolist()
    close(loaders)


def test_a_snapshot_ignores_new_files_and_refuses_changed_ones(tmp_path):
    feed = feeds.read_parquet(write_parts(tmp_path, id=[range(300), range(300, 600)]))
    write_parts(tmp_path / "later", id=[[-1]])
    with feed.batch(600).loader() as loader:
        assert batches(loader) == [{"id": list(range(600))}]
        write_parts(tmp_path, id=[[7]])
        loader.set_epoch(99)
        with pytest.raises(feeds.DataError, match=r"part-0\.parquet"):
            batches(loader)


def test_batches_are_writable_and_outlive_the_loader(stored):
    with stored.batch(100).loader(as_tuple="id") as loader:
        first = [ids for (ids,) in loader]
        first[0].zero_()
        second = [ids for (ids,) in loader]
    assert all(ids.is_contiguous() for ids in first)
    assert second[0].tolist() == list(range(100))
    assert first[1].tolist() == list(range(100, 200))


def test_an_error_in_a_task_reaches_every_rank(stored):
    def parse(columns):
        raise ValueError(f"cannot parse {columns['id'][0]}")

    for loader in stored.map(parse).batch(4).shards(2):
        with pytest.raises(feeds.DataError, match=r"(?s)map\(parse\).*cannot parse 0.*part-0"):
            next(iter(loader))


def test_the_order_survives_the_death_of_a_worker_and_of_the_dealer(stored, tmp_path):
    def dies_once(columns):
        if 150 in columns["id"] and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return columns

    shuffled = stored.shuffle(window=40)
    expected = batches(shuffled.batch(10).repeat(3).loader(local=True))
    with shuffled.map(dies_once).batch(10).repeat(3).loader(prefetch=1) as loader:
        seen = batches(islice(loader, 25))
        ray.kill(loader._running.server.links[0].dealer)
        assert seen + batches(loader) == expected
    assert (tmp_path / "died").exists()


def test_passes_and_to_ray_agree_with_the_loader(stored):
    feed = stored.filter(lambda c: c["id"] % 2 == 0).train_test_split(0.25)[0].shuffle(window=40)
    with feed.batch(10).loader() as loader:  # the dealer makes the counting pass
        assert len(loader) == 8
        order = [i for batch in loader for i in batch["id"].tolist()]
    assert feed.count() == len(order) == 76
    assert order == rows(feed, "id")
    shaped = feed.stack("x", "id").to_ray().take_batch(100)
    assert shaped["x"].shape == (76, 1)
    assert shaped["x"][:, 0].tolist() == order
    with pytest.raises(feeds.DataError, match="raised ZeroDivisionError"):
        stored.filter(lambda c: 1 // 0).count()


def test_a_feed_that_cannot_be_pickled_says_what_to_do(stored):
    lock = threading.Lock()
    with pytest.raises(feeds.RecipeError, match="Pass map a class"):
        stored.map(lambda columns: lock and columns).batch(4).loader()


def test_stages_run_in_several_processes(stored):
    def slow_pid(columns):
        time.sleep(0.3)
        return {"pid": np.full(len(columns["id"]), os.getpid())}

    with stored.shuffle(window=40).map(slow_pid).batch(203).repeat(3).loader() as loader:
        pids = {pid for batch in loader for pid in batch["pid"].tolist()}
    assert len(pids - {os.getpid()}) > 1
