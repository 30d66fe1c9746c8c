"""Functions with `num_gpus` or `concurrency`, on real Ray with logical GPUs."""

import os
import uuid
from itertools import islice

import numpy as np
import pytest
import ray
from ray.util.placement_group import placement_group, remove_placement_group

import feeds
from tests.reading import batches, rows, write_parts
from tests.runtime.watching import eventually

SCHEMA = {"id": "int64", "gpus": "int64"}


class Model:
    """Leaves a file in `log` each time that it is built."""

    def __init__(self, log):
        (log / uuid.uuid4().hex).touch()

    def __call__(self, columns):
        gpus = len(ray.get_gpu_ids()) if ray.is_initialized() else 0
        return {"id": columns["id"], "gpus": np.full(len(columns["id"]), gpus)}


def gpus_of_reader(columns):
    assert not ray.get_gpu_ids()
    return columns


@pytest.fixture
def log(tmp_path):
    (tmp_path / "log").mkdir()
    return tmp_path / "log"


@pytest.fixture
def stored(tmp_path):
    return feeds.read_parquet(write_parts(tmp_path / "ids", 100, id=[list(range(1200))]))


def free_gpus():
    return ray.available_resources().get("GPU", 0)


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
def test_a_loader_builds_a_model_once_over_windows_and_epochs(stored, log):
    plain = stored.map(gpus_of_reader).shuffle(window=200)
    feed = plain.map(Model, args={"log": log}, schema=SCHEMA, num_gpus=1, concurrency=1)
    with feed.batch(100).repeat(2).loader() as loader:
        got = batches(loader)
        assert free_gpus() == 1
    assert [i for batch in got for i in batch["id"]] == rows(plain.repeat(2), "id")
    assert {count for batch in got for count in batch["gpus"]} == {1}
    assert len(os.listdir(log)) == 1
    assert eventually(lambda: free_gpus() == 2)


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize("asked", [{"num_gpus": 1}, {"concurrency": 2}])
def test_a_pass_builds_a_model_once_in_each_actor(stored, log, tmp_path, asked):
    plain = stored.map(gpus_of_reader).shuffle(window=300)
    plain.map(Model, args={"log": log}, schema=SCHEMA, **asked).write_parquet(tmp_path / "out")
    written = feeds.read_parquet(tmp_path / "out")
    assert rows(written, "id") == rows(plain, "id")
    assert set(rows(written, "gpus")) == {asked.get("num_gpus", 0)}
    assert 1 <= len(os.listdir(log)) <= 2
    assert eventually(lambda: free_gpus() == 2)


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
def test_counting_and_to_ray_use_actors(stored, log):
    even = stored.filter(lambda c: (c["id"] % 2 == 0) & bool(ray.get_gpu_ids()), num_gpus=2)
    assert even.count() == 600
    feed = stored.map(Model, args={"log": log}, schema=SCHEMA, num_gpus=2)
    assert feed.to_ray().take_all() == [{"id": n, "gpus": 2} for n in range(1200)]


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
def test_an_actor_that_dies_is_replaced_but_not_for_ever(stored, log):
    def dies_once(columns):
        if 700 in columns["id"] and not os.listdir(log):
            (log / "died").touch()
            os._exit(1)
        return columns

    with stored.map(dies_once, concurrency=1).batch(100).loader() as loader:
        assert [i for batch in batches(loader) for i in batch["id"]] == list(range(1200))
    with pytest.raises(feeds.FeedError, match="died on every try"):
        next(iter(stored.filter(lambda _: os._exit(1), concurrency=1).batch(2).loader()))


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
def test_a_wait_for_a_gpu_warns_and_ends(stored):
    group = placement_group([{"GPU": 2}])
    ray.get(group.ready(), timeout=60)
    try:
        with (
            pytest.warns(feeds.FeedWarning, match="waiting for a GPU"),
            pytest.raises(feeds.FeedError, match=r"got a GPU in 9 s.*0 of the cluster's 2 GPUs"),
        ):
            next(iter(stored.map(dict, num_gpus=1).batch(2).loader(timeout=9)))
    finally:
        remove_placement_group(group)
    assert eventually(lambda: free_gpus() == 2)


def test_a_declared_model_is_not_built_to_find_the_schema(stored, log):
    feed = stored.map(lambda c: c).map(Model, args={"log": log}, schema=SCHEMA, num_gpus=1)
    assert (list(feed.schema), os.listdir(log)) == (["id", "gpus"], [])


def test_without_ray_it_runs_here(stored, log):
    feed = stored.map(Model, args={"log": log}, schema=SCHEMA, num_gpus=1)
    with feed.batch(5).loader(local=True) as loader:
        assert batches(islice(loader, 1))[0]["id"] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "later",
    [
        lambda feed: feed.shuffle(),
        lambda feed: feed.take(5),
        lambda feed: feed.train_test_split(0.5),
        lambda feed: feeds.mix({"one": feed}),
    ],
)
def test_what_would_run_it_in_the_tasks_that_read_is_refused(stored, later):
    with pytest.raises(feeds.RecipeError, match=r"map\(dict\).*actors.*Call it"):
        later(stored.map(dict, num_gpus=1))
