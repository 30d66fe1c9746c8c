"""Windows of several pools, on real Ray: failures in the middle of one, and passes over one."""

import os
import subprocess
import sys
import warnings
from itertools import islice

import numpy as np
import pytest
import ray

import feeds
from feeds.runtime.ray.ray_data import MAX_TASK_RETRIES
from tests.reading import local_ranks, plain, rows, steps, write_parts
from tests.runtime.watching import MB, dealers, eventually, store, unreclaimable_bytes

pytestmark = pytest.mark.usefixtures("ray_cluster")

COUNT = 8192


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """64 chunks."""
    return feeds.read_parquet(write_parts(tmp_path_factory.mktemp("ids"), 128, id=[range(COUNT)]))


def pooled(feed, window=1024):
    """A function before the shuffle makes each 256 rows of a window a pool."""
    feed = feed.filter(lambda c: c["id"] % 7 > 0).shuffle(seed=1, window=window)
    assert feed._recipe.default_layout().pools == min(window // 256, 16)
    return feed


def jitter(columns, rng):
    return {"id": columns["id"] * 1000 + rng.integers(0, 1000, len(columns["id"]))}


def together(loaders, count=None):
    """Each step's rows over all ranks."""
    taken = islice(zip(*loaders, strict=True), count)
    return [sorted(row for batch in step for row in plain(batch["id"])) for step in taken]


def close(loaders):
    for loader in loaders:
        loader.close()


def dying_once(marker, row):
    def dies(columns):
        if row in columns["id"] and len(columns["id"]) > 16 and not marker.exists():
            marker.touch()
            os._exit(1)
        return columns

    return dies


@pytest.mark.slow
def test_steps_are_the_same_whatever_dies_in_the_middle_of_a_window(stored, tmp_path):
    def feed(in_pool, in_slice):
        shuffled = pooled(stored.map(in_pool), 2048)
        return shuffled.map(in_slice).random_map(jitter).batch(global_size=100)

    def dies(columns):
        return columns

    expected = together([feed(dies, dies).loader(local=True)])
    victims = [expected[step][0] // 1000 for step in (25, 8)]
    mortal = feed(*(dying_once(tmp_path / str(n), row) for n, row in enumerate(victims)))

    @ray.remote(num_cpus=0)
    class Trainer:
        def take(self, loader, count):
            self.loader = loader
            return [plain(batch["id"]) for batch in islice(loader, count)]

    own, other = mortal.shards(2, prefetch=1, pools_ahead=1)
    trainer = Trainer.remote()
    theirs = trainer.take.remote(other, 11)
    mine = [plain(batch["id"]) for batch in islice(own, 11)]
    seen = [sorted(a + b) for a, b in zip(mine, ray.get(theirs), strict=True)]
    ray.kill(trainer)
    other.load_state_dict(own.state_dict())  # the trainer that takes its place
    seen += together([own, other], 17)
    ray.kill(own._running.server.links[0].dealer)
    seen += together([own, other], 17)
    three = mortal.shards(3)
    for loader in three:
        loader.load_state_dict(own.state_dict())
    close([own, other])
    seen += together(three)
    close(three)
    assert seen == expected
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]


@pytest.mark.slow
@pytest.mark.parametrize("is_sliced", [False, True], ids=["merged", "sliced"])
def test_one_of_several_dealers_may_die(stored, is_sliced):
    feed = pooled(stored, 2048)
    feed = (feed.random_map(jitter) if is_sliced else feed).batch(global_size=100)
    expected = steps(local_ranks(feed, 10, ranks_per_node=2))
    loaders = feed.shards(10, ranks_per_node=2, prefetch=1, pools_ahead=1)
    taken = zip(*loaders, strict=True)
    seen = list(islice(taken, 25))  # the second window is the second dealer's
    _, second = loaders[0]._running.server.links
    ray.kill(second.dealer)
    seen += taken
    close(loaders)
    assert [[plain(batch["id"]) for batch in step] for step in seen] == expected


def test_ranks_share_a_relay_and_go_on_without_it(stored):
    feed = pooled(stored).batch(global_size=96).repeat(2)
    expected = steps(local_ranks(feed, 8, ranks_per_node=2))
    loaders = feed.shards(8, ranks_per_node=2, prefetch=1, pools_ahead=1)
    for _ in range(2):  # the second time, the relays hold answers from before a jump
        for loader in loaders:
            loader.reset()
        taken = zip(*loaders, strict=True)
        seen = list(islice(taken, 35))
    relays = [loader._running.server._relay for loader in loaders]
    assert len({relay._actor_id for relay in relays}) == 4
    for relay in relays:
        assert ray.get(relay.__ray_call__.remote(lambda own: len(own._answers)))
    ray.kill(relays[0])
    del relay, relays
    seen += taken
    close(loaders)
    assert [[plain(batch["id"]) for batch in step] for step in seen] == expected
    assert eventually(lambda: not dealers())


@pytest.mark.slow
@pytest.mark.timeout(120)
@pytest.mark.parametrize(("use", "parts"), [("loader", 0), ("loader", 3), ("count", 0)])
def test_a_task_that_always_dies_ends_in_an_error(tmp_path, use, parts):
    class Crashing(feeds.Source):
        """It dies at once, or when a round has already gone out."""

        fingerprint, schema = "", {"id": "int64"}

        def chunks(self):
            return [feeds.Chunk(0, None, 64 * MB)]

        def read(self, key, columns):
            (tmp_path / str(os.getpid())).touch()
            yield from [{"id": np.zeros(12 * MB // 8, np.int64)}] * parts
            os._exit(1)

    feed = feeds.from_source(Crashing())
    with pytest.raises(feeds.FeedError, match=r"died on every try.*batch_size="):
        feed.count() if use == "count" else list(feed.batch(10**6).loader(pools_ahead=1))
    assert 2 <= len(list(tmp_path.iterdir())) <= 3 * (1 + MAX_TASK_RETRIES)


@pytest.mark.parametrize(
    "ranks_per_node", [pytest.param(4, marks=pytest.mark.slow), 2], ids=["one node", "two nodes"]
)
def test_a_rank_that_falls_behind_reads_again_and_gets_its_own_rows(tmp_path, ranks_per_node):
    def bulk(columns):
        if row in columns["id"] and len(columns["id"]) > 16:
            with (tmp_path / "reads").open("a") as reads:
                reads.write("x")
        return columns | {"bulk": np.zeros((len(columns["id"]), 12_000), np.uint8)}

    def feed(fn):
        stored = feeds.read_parquet(tmp_path / "ids")
        return stored.map(fn).shuffle(window=1024).batch(32).repeat(2)

    write_parts(tmp_path / "ids", 128, id=[range(COUNT)])
    expected = steps(local_ranks(feed(lambda c: c), 4, ranks_per_node=ranks_per_node))
    row = expected[30][0][0]
    loaders = feed(bulk).shards(4, ranks_per_node=ranks_per_node, prefetch=1, prefetch_bytes=MB)
    seen = [[plain(batch["id"]) for batch in islice(loader, 3)] for loader in loaders]
    fast = steps(loaders[:3])
    reads = (tmp_path / "reads").read_text()
    slow = steps(loaders[3:])
    assert len((tmp_path / "reads").read_text()) > len(reads)
    close(loaders)
    rest = [a + b for a, b in zip(fast, slow, strict=True)]
    assert [*map(list, zip(*seen, strict=True)), *rest] == expected


@pytest.mark.parametrize(
    "is_sliced", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["merged", "sliced"]
)
def test_passes_agree_with_the_loader_and_leave_nothing_behind(stored, tmp_path, is_sliced):
    feed = pooled(stored.take(2048).map(lambda c: c | {"bulk": np.ones((len(c["id"]), 200))}))
    feed = feed.random_map(jitter).filter(lambda c: c["id"] % 3 > 0) if is_sliced else feed
    order, before = rows(feed, "id"), unreclaimable_bytes()
    assert feed.count() == len(order)
    feed.write_parquet(tmp_path / "folder")
    assert rows(feeds.read_parquet(tmp_path / "folder"), "id") == order
    feed.write_tiledb(tmp_path / "array")
    assert rows(feeds.read_tiledb(tmp_path / "array"), "id") == order
    scaled = feed.fit_scaler("id")({"id": np.array(order)})["id"]
    np.testing.assert_allclose(scaled, (order - np.mean(order)) / np.std(order), atol=1e-3)
    assert feed.select("id").to_ray().take_batch(COUNT)["id"].tolist() == order
    assert eventually(lambda: unreclaimable_bytes() < before + MB), store()


def test_a_warning_from_many_tasks_reaches_the_user_once(stored):
    def huge(columns):
        return {"x": columns["id"] + 1e9}

    feed = pooled(stored).map(huge).cast({"x": "float16"}).map(lambda c: c)
    with warnings.catch_warnings(record=True) as caught, feed.batch(500).loader() as loader:
        warnings.simplefilter("always")
        assert sum(len(batch["x"]) for _ in range(2) for batch in loader) == 2 * 7021
    assert [one.category for one in caught if "float16" in str(one.message)] == [feeds.FeedWarning]


UNTOUCHED = """
import sys, warnings
import numpy as np, ray, ray.data
from ray.data._internal.execution import streaming_executor, streaming_executor_state

def all_of_ray():
    found = {}
    for name, module in list(sys.modules.items()):
        if name.startswith("ray.data"):
            for key, value in list(vars(module).items()):
                if callable(value) or key.isupper():
                    found[name, key] = value
                if isinstance(value, type) and value.__module__ == name:
                    found.update({(name, key, k): v for k, v in vars(value).items() if callable(v)})
    return found

ray.init(address=sys.argv[1])
before, settings = all_of_ray(), repr(ray.data.DataContext.get_current())
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import feeds

    feed = feeds.from_columns({"id": np.arange(512)}).filter(lambda c: c["id"] > 1).shuffle()
    assert feed.count() == feed.to_ray().count() == 510
    with feed.map(lambda c: c).batch(600).loader() as loader:
        assert [len(batch["id"]) for batch in loader] == [510]
after = all_of_ray()
print("PATCHED", [key for key in before if after[key] is not before[key]])
print("SETTINGS", settings == repr(ray.data.DataContext.get_current()))
kinds = (DeprecationWarning, PendingDeprecationWarning, FutureWarning)
print("DEPRECATED", [str(one) for one in caught if issubclass(one.category, kinds)])
"""


@pytest.mark.slow
def test_a_users_process_has_nothing_of_ray_patched_and_no_deprecation():
    address = ray.get_runtime_context().gcs_address
    ended = subprocess.run(
        [sys.executable, "-c", UNTOUCHED, address], capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.splitlines()[-3:] == ["PATCHED []", "SETTINGS True", "DEPRECATED []"]
