"""`Loader.skip` lands where taking the steps would, for less work."""

from itertools import chain, islice, repeat

import numpy as np
import pytest

import feeds
from tests.loader.test_steps import ids, not_thirds
from tests.reading import batches, local_ranks, write_parts


def jitter(columns, rng):
    return columns | {"noise": rng.integers(1000, size=len(columns["id"]))}


def texts(count):
    return feeds.from_columns(
        {"id": np.arange(count), "x": [[n] * (n % 7 + 1) for n in range(count)]}
    )


def taken(loader, count):
    return batches(islice(chain.from_iterable(repeat(loader)), count))


FEEDS = {
    "plain": lambda: ids(300).shuffle(window=70).batch(8),
    "drawn": lambda: ids(300).shuffle(window=200).random_map(jitter).batch(8, tail="drop"),
    "filtered": lambda: ids(400).shuffle().filter(not_thirds).random_map(jitter).batch(8),
    "filtered early": lambda: ids(400).filter(not_thirds).shuffle(window=90).batch(8, tail="pad"),
    "taken": lambda: ids(400).shuffle().take(290).random_map(jitter).batch(8),
    "packed": lambda: texts(300).shuffle().pack("x", 4).batch(8),
    "bucketed": lambda: texts(300).shuffle().batch(8, bucket="x"),
    "mixed": lambda: feeds.mix({"a": ids(100), "b": ids(200)}).shuffle().batch(8),
    "steps": lambda: ids(300).shuffle(window=70).batch(8).repeat(steps=100),
    "filtered steps": lambda: ids(400).shuffle().filter(not_thirds).batch(8).repeat(steps=100),
}


@pytest.mark.parametrize("name", FEEDS)
def test_the_same_batches_follow(name):
    feed = FEEDS[name]()
    whole, loader, resumed = (local_ranks(feed, 2)[1] for _ in range(3))
    expected, done = taken(whole, 90), 0
    for count in (0, 3, 12, 1, 17, 45):
        loader.skip(count)
        resumed.load_state_dict(loader.state_dict())
        done += count + 1
        assert taken(loader, 1) == taken(resumed, 1) == expected[done - 1 : done]
    assert loader.stats()["steps"] == 6


def test_known_windows_are_not_read(tmp_path):
    folder = write_parts(tmp_path, id=np.arange(400).reshape(40, 10).tolist())
    feed = feeds.read_parquet(folder).shuffle(window=100).batch(10)
    expected = batches(feed.loader(local=True))
    loader = feed.loader(local=True)
    (folder / f"part-{expected[0]['id'][0] // 10}.parquet").write_bytes(b"")
    loader.skip(25)
    assert batches(islice(loader, 1)) == expected[25:26]


@pytest.mark.parametrize("is_filtered", [False, True])
def test_a_costly_function_runs_on_few_skipped_rows(is_filtered):
    seen = []

    def costly(columns):
        seen.append(len(columns["id"]))
        return columns

    feed = ids(30_000).shuffle()
    feed = feed.filter(not_thirds) if is_filtered else feed
    feed.map(costly).batch(100).loader(local=True).skip(150)
    assert sum(seen) < 100


def test_a_loop_ends_if_its_end_is_skipped():
    for feed in (ids(10).batch(2), ids(10).batch(2).repeat(steps=5)):
        loader, seen = feed.loader(local=True), []
        for batch in loader:
            seen.append(int(batch["id"][0]))
            loader.skip(2)
        assert (seen, batches(islice(loader, 1))) == ([0, 6], [{"id": [2, 3]}])
    loader = ids(10).batch(2).repeat(steps=5).loader(local=True)
    loader.skip(5)
    assert batches(loader) == []
    with pytest.raises(feeds.RecipeError, match="skip's steps"):
        loader.skip(-1)


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.slow
def test_on_ray():
    feed = FEEDS["filtered"]().repeat(steps=60)
    expected = batches(feed.loader(local=True))
    with feed.loader() as loader:
        assert taken(loader, 2) == expected[:2]
        loader.skip(40)
        assert batches(loader) == expected[42:]
