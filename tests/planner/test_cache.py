"""`Feed.cache`: later epochs skip the work, and nothing else shows that it is there."""

import errno
import os
import pickle
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feeds
from feeds.columns.recording import restored
from feeds.columns.rows import Rows
from feeds.core.tally import Tally
from feeds.formats.source import Span
from feeds.order import layout
from feeds.storage import entries
from tests.reading import batches, plain, rows, write_parts

SAMPLE = Path(__file__).parent.parent / "samples" / "cache-v1"
seen = Counter()


def doubled(columns):
    seen["rows"] += len(columns["id"])
    return columns | {"twice": 2 * columns["id"]}


def is_kept(columns):
    return columns["id"] % 3 > 0


def repeated(columns):
    return {"id": np.repeat(columns["id"], columns["id"] % 3)}


def jittered(columns, rng):
    return columns | {"noise": rng.integers(0, 1000, len(columns["id"]))}


def write(folder, files=6, size=40, first=0):
    ids = np.arange(first, first + files * size).reshape(files, size).tolist()
    tokens = [[[id_] * (1 + id_ % 4) for id_ in part] for part in ids]
    return feeds.read_parquet(write_parts(folder, id=ids, tokens=tokens))


@pytest.fixture
def stored(tmp_path):
    return write(tmp_path / "data")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def two_epochs(feed):
    with feed.batch(32).loader(local=True) as loader:
        return [batches(loader), batches(loader)]


def rows_mapped(feed):
    """By a pass that reads nothing ahead."""
    seen.clear()
    feed.fit_scaler("twice", local=True)
    return seen["rows"]


def same(feed):
    return feed


def shuffled(feed):
    return feed.shuffle(seed=1)


RECIPES = {  # what comes before the cache, and what after
    "read": (same, shuffled),
    "map": (lambda f: f.map(doubled), lambda f: f.shuffle(window=80)),
    "map, no shuffle": (lambda f: f.map(doubled), same),
    "filter": (
        lambda f: f.filter(is_kept).map(doubled),
        lambda f: f.random_map(jittered).shuffle(),
    ),
    "flat_map": (lambda f: f.flat_map(repeated), lambda f: f.shuffle().take(100)),
    "pack": (lambda f: f.filter(is_kept), lambda f: f.pack("tokens", 8).shuffle()),
    "pad": (lambda f: f.pad("tokens").cast({"id": "float64"}), shuffled),
    "shift": (lambda f: f.pad("tokens", 4).shift("tokens"), shuffled),
    "slide": (lambda f: f.pad("tokens", 4).slide("tokens", feeds.SlidingWindow(2)), shuffled),
    "jagged": (lambda f: f.jagged("ids", ["tokens"]), shuffled),
    "before rolling": (lambda f: f.filter(is_kept), lambda f: f.rolling("id", 5).shuffle()),
    "after rolling": (lambda f: f.rolling("id", 5), shuffled),
    "before a split": (lambda f: f.map(doubled), lambda f: f.train_test_split(0.3)[1].shuffle()),
    "after a split": (lambda f: f.train_test_split(0.3, by="id")[0], shuffled),
    "row ids": (lambda f: f.filter(is_kept), lambda f: f.shuffle().with_row_ids()),
    "mix": (lambda f: f.filter(is_kept), lambda f: feeds.mix({"a": f, "b": f.take(50)}).shuffle()),
}


@pytest.mark.parametrize("name", RECIPES)
def test_rows_order_and_states_are_those_without_it(stored, folder, name):
    before, after = RECIPES[name]
    without, cached = after(before(stored)), after(before(stored).cache(folder, version=1))
    expected = two_epochs(without)
    assert two_epochs(cached) == expected
    assert files_in(folder)
    states = []
    for feed in (without, cached):
        with feed.batch(32).loader(local=True) as loader:
            next(iter(loader))
            states.append(loader.state_dict())
    assert states[0] == states[1]
    with cached.batch(32).loader(local=True) as loader:
        loader.load_state_dict(states[0])
        assert batches(loader) == expected[0][1:]


def test_a_chunk_that_several_pools_share_is_filtered_in_the_same_parts(tmp_path, folder):
    kept = write(tmp_path / "data", files=1, size=1100).select("id").filter(is_kept)
    assert two_epochs(kept.cache(folder, version=1).shuffle()) == two_epochs(kept.shuffle())
    assert [path.name for path in files_in(folder)] == [f"0-{n}-of-4" for n in range(4)]


def test_a_function_runs_again_only_for_another_version_recipe_or_data(tmp_path, stored, folder):
    def cached(feed, version=1):
        return feed.map(doubled, schema={"twice": "int64"}, columns="id").cache(
            folder, version=version
        )

    def doubled(columns):
        seen["rows"] += len(columns["id"])
        return {"twice": 2 * columns["id"]}

    assert rows_mapped(cached(stored)) >= 240
    assert rows_mapped(cached(feeds.read_parquet(tmp_path / "data"))) == 0
    assert rows_mapped(cached(stored, version=2)) >= 240
    assert rows_mapped(cached(stored.fill_null({"id": 0}))) >= 240
    os.utime(tmp_path / "data" / "part-3.parquet", ns=(0, 10**18))
    assert rows_mapped(cached(feeds.read_parquet(tmp_path / "data"))) >= 240


def test_a_second_run_reads_nothing_and_counts_the_same_drops(stored, folder):
    stats = []
    for _ in range(2):
        with stored.filter(is_kept).cache(folder, version=1).batch(32).loader(local=True) as loader:
            batches(loader)
            stats.append(loader.stats())
    assert [one["dropped"] for one in stats] == [{"filter": 80}] * 2
    assert stats[0]["bytes_read"] > stats[1]["bytes_read"] == 0


def test_without_a_shuffle_a_state_from_before_a_filter_was_cached_is_refused(stored, folder):
    kept = stored.filter(is_kept)
    with kept.batch(32).loader(local=True) as loader:
        list(islice(loader, 2))
        state = loader.state_dict()
    cached = kept.cache(folder, version=1)
    with (
        cached.batch(32).loader(local=True) as loader,
        pytest.raises(feeds.StateError, match="cache"),
    ):
        loader.load_state_dict(state)
    assert rows(cached, "id") == rows(kept, "id")


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, other: data[: len(data) // 2],
        lambda data, other: b"",
        lambda data, other: bytes(len(data)),
        lambda data, other: bytes([data[0] ^ 1]) + data[1:],
        lambda data, other: other,
    ],
    ids=["cut", "empty", "zeros", "a bit", "another entry"],
)
def test_a_damaged_entry_is_made_again(stored, folder, damage):
    cached = stored.cache(folder)
    assert rows(cached, "id") == rows(cached, "id") == list(range(240))
    first, second, *_ = files_in(folder)
    whole = first.read_bytes()
    first.unlink()
    first.write_bytes(damage(whole, second.read_bytes()))
    assert rows(cached, "id") == list(range(240))
    assert first.read_bytes() == whole


def test_an_entry_stays_mapped_until_its_file_changes(folder):
    def store(value):
        with own.draft("name") as draft:
            draft.commit({"buffer": draft.add(memoryview(value))})

    own = entries.Entries(str(folder))
    store(b"early")
    assert own.open("name") is own.open("name")
    assert pickle.loads(pickle.dumps(own)).open("name") is not own.open("name")
    store(b"later")
    assert own.open("name").buffers[0].to_pybytes() == b"later"
    (path,) = files_in(folder)
    path.write_bytes(b"")
    assert own.open("name") is None
    store(b"again")
    assert own.open("name")
    path.unlink()
    assert own.open("name") is None


def test_a_full_disk_costs_no_row_and_leaves_no_draft(stored, folder, monkeypatch):
    def until_full(path, size):
        if size > 100:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return True

    monkeypatch.setattr(entries, "has_room", until_full)
    with pytest.warns(feeds.FeedWarning, match="Cannot add to the cache.*No space left"):
        assert rows(stored.cache(folder), "id") == list(range(240))
    assert files_in(folder) == []


def test_it_leaves_the_last_of_a_disk_free(stored, folder, monkeypatch):
    usage = shutil.disk_usage("/")._replace(total=10**9, free=10**8)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.warns(feeds.FeedWarning, match="nearly full"):
        assert rows(stored.cache(folder), "id") == list(range(240))
    assert files_in(folder) == []


def test_a_folder_that_cannot_be_written_costs_no_row(stored, folder):
    folder.touch()
    with pytest.warns(feeds.FeedWarning, match="Not a directory"):
        assert rows(stored.cache(folder), "id") == list(range(240))


def test_writers_at_once_all_get_their_rows(stored, folder):
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda _: rows(stored.cache(folder), "id"), range(4)))
    assert found == [list(range(240))] * 4
    assert [path.name for path in files_in(folder)] == list("012345")


def test_on_ray_it_shares_its_entries_with_a_local_run(ray_cluster, stored, folder):
    cached = stored.cache(folder).shuffle()
    with cached.batch(32).loader() as loader:
        found = [batches(loader), batches(loader)]
    written = {path: path.stat().st_ino for path in files_in(folder)}
    assert found == two_epochs(cached) == two_epochs(stored.shuffle())
    assert len(written) == 6
    assert {path: path.stat().st_ino for path in files_in(folder)} == written


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda f, to: f.shuffle().cache(to), "shuffle.* vary. Call cache before it"),
        (lambda f, to: f.random_map(jittered).cache(to, version=1), "random_map.* vary"),
        (lambda f, to: f.pack("tokens", 8).cache(to), "joins rows of several"),
        (lambda f, to: f.map(doubled).cache(to), "code of map.doubled. changes. Pass version="),
        (lambda f, to: f.map(doubled, concurrency=1).cache(to, version=1), "actors"),
        (lambda f, to: f.batch(2).cache(to), "before batch"),
        (lambda f, to: feeds.mix({"a": f}).cache(to), "before mix"),
        (lambda f, to: f.cache("gs://bucket/cache"), "each node's disk"),
        (lambda f, to: f.cache(to, version=1.5), "text or a whole number"),
        (lambda f, to: feeds.read_files(to.parent / "data").cache(to), "only paths"),
    ],
)
def test_what_it_cannot_keep_is_refused(stored, folder, make, message):
    with pytest.raises(feeds.RecipeError, match=message):
        make(stored, folder)


def test_chunks_in_sections_keep_their_order_or_are_refused(stored, folder, monkeypatch):
    monkeypatch.setattr(layout, "HUGE_CHUNK_BYTES", 100)
    monkeypatch.setattr(layout, "SECTION_BYTES", 100)
    mapped = stored.map(doubled)
    cached = mapped.cache(folder, version=1).shuffle(window=25)
    assert two_epochs(cached) == two_epochs(mapped.shuffle(window=25))
    with pytest.raises(feeds.RecipeError, match="in sections"):
        two_epochs(stored.filter(is_kept).cache(folder, version=1).shuffle(window=25))


KINDS = pa.table(
    {
        "count": pa.array([1, None, 3], pa.int16()),
        "text": ["a", None, "ü"],
        "bytes": [b"", b"\0", b"xy"],
        "when": pa.array([1, 2, 3], pa.timestamp("ms", "Asia/Tokyo")),
        "price": pa.array([Decimal(10**30 + 1), None, Decimal(2)], pa.decimal128(38, 0)),
        "lists": [[[1.5], []], None, [[2.0, 3.0]]],
        "nothing": pa.array([[], [], []], pa.list_(pa.int8())),
        "point": [{"x": True, "y": [1]}] * 3,
    }
)


def test_every_stored_type_comes_back(tmp_path, folder):
    pq.write_table(KINDS, tmp_path / "kinds.parquet")
    stored = feeds.read_parquet(tmp_path / "kinds.parquet")
    for name, feed in {
        "plain": stored,
        "miss": stored.cache(folder),
        "hit": stored.cache(folder),
    }.items():
        feed.write_parquet(tmp_path / name, local=True)
    assert pq.read_table(tmp_path / "hit").equals(pq.read_table(tmp_path / "plain"))


@pytest.mark.parametrize("kind", ["csv", "jsonl", "tiledb", "files"])
def test_other_sources_find_their_entries_when_opened_again(tmp_path, folder, kind):
    def opened(first):
        path = tmp_path / f"rows.{kind}"
        if kind == "tiledb":
            if not path.exists() or first != 1:
                table = feeds.from_columns({"x": [first, 2, 3]})
                table.write_tiledb(path, overwrite=True, local=True)
            return feeds.read_tiledb(path)
        if not path.exists() or first != 1:
            line = '{{"x": {}}}\n' if kind == "jsonl" else "{}\n"
            path.write_text("x\n" * (kind == "csv") + "".join(map(line.format, [first, 2, 3])))
            os.utime(path, ns=(0, first * 10**17))
        if kind == "files":
            return feeds.read_files(path).flat_map(numbers)
        return getattr(feeds, f"read_{kind}")(path)

    def numbers(columns):
        return {"x": np.array(list(map(int, columns["bytes"][0].split())))}

    assert rows(opened(1).cache(folder, version=1), "x") == [1, 2, 3]
    written = files_in(folder)
    assert rows(opened(1).cache(folder, version=1), "x") == [1, 2, 3]
    assert files_in(folder) == written
    assert rows(opened(7).cache(folder, version=1), "x") == [7, 2, 3]


def narrow_rows():
    """The sample's rows, as the stages of this release make them."""
    data = {"a": np.int16([1, 2, 3]), "ids": [[4], [], [5, 6]], "text": ["x", "", "yz"]}
    data["half"] = np.float32([0.5, 1, 2])
    recipe = feeds.from_columns(data).cast({"a": "int64", "half": "bfloat16"}).pad("ids", 3)._recipe
    read = recipe.source.reader([Span(0), Span(1), Span(2)], list(data))
    found = [piece for _, piece in read(Tally())]
    for stage in recipe.stages:
        found = list(map(stage.apply, found))
    return found


def values_of(pieces: list[Rows]):
    columns = {name: [one[name].expand() for one in pieces] for name in pieces[0].columns}
    return {
        name: [row for one in parts for row in plain(one.values)]
        for name, parts in columns.items()
        if name != "text"
    } | {"text": [text for one in columns["text"] for text in one.values.to_pylist()]}


def test_the_sample_of_this_format_opens_in_its_narrow_form():
    """If a kind of column changes its fields, raise the version in entries.FOLDER."""
    entry = entries.Entries(str(SAMPLE)).open("rows")
    pieces = [restored(piece, entry.buffers) for piece in entry.contents["pieces"]]
    assert values_of(pieces) == {
        "a": [1, 2, 3],
        "ids": [[4, 0, 0], [0, 0, 0], [5, 6, 0]],
        "ids_mask": [[True, False, False], [False] * 3, [True, True, False]],
        "half": [0.5, 1, 2],
        "text": ["x", "", "yz"],
    }
    assert [piece.schema for piece in pieces] == [piece.schema for piece in narrow_rows()]
    assert pieces[0]["a"].nbytes == 2
