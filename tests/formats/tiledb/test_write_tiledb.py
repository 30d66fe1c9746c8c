import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import tiledb
from hypothesis import given, settings
from hypothesis import strategies as st

import feeds
from feeds.formats.tiledb import writer as sink
from tests.tiledb_arrays import columns, manifest, matrix

SAMPLE = Path(__file__).parents[2] / "samples" / "tiledb-v1"
KINDS = {
    "count": np.array([2**53 + 1, -1, 0]),
    "flag": np.array([True, False, True]),
    "half": np.float16([[0.1, 2], [3, 4], [5, 6]]),
    "wave": np.complex64([1 + 2j, 3j, 0]),
    "mask": np.eye(3, dtype=bool),
    "image": np.arange(36, dtype=np.uint8).reshape(3, 2, 2, 3),
    "boxes": [np.ones((2, 4), np.float32), np.ones((0, 4), np.float32), np.eye(1, 4, dtype="f4")],
    "nested": [[[1], [], [2, 3]], [], [[]]],
    "text": ["é\0 漢", "", None],
    "raw": [b"\xff\0", b"", b"a"],
    "words": [["a", "", "bc"], [], ["é"]],
    "never": pa.array([[], [], []], pa.list_(pa.int16())),
    "row": [7, 8, 9],
    "__dim_0": np.uint64([2**64 - 1, 0, 1]),
    "nested.lengths1": [1.5, 2.5, 3.5],
}


def written(feed, uri, **options):
    feed.write_tiledb(uri, local=True, **options)
    return feeds.read_tiledb(uri, config=options.get("config"))


def numbers(count, start=0):
    return feeds.from_columns({"x": np.arange(start, start + count)})


def failing(rows):
    if rows["x"].max() > 700:
        raise ValueError("interrupted")
    return rows


def test_every_kind_of_column_comes_back_as_it_went_in(tmp_path):
    feed = feeds.from_columns(KINDS)
    back = written(feed, tmp_path / "a")
    assert list(back.schema.items()) == list(feed.schema.items())
    assert columns(back) == columns(feed)


def test_the_sample_of_version_1_opens():
    uris = {name: SAMPLE / name for name in ("kinds", "sparse")}
    assert columns(feeds.read_tiledb(uris["kinds"])) == columns(feeds.from_columns(KINDS))
    sparse = feeds.read_tiledb(uris["sparse"])
    assert sparse.schema["x"].sparse
    assert columns(sparse)["x"] == [[1, 0, 2], [0, 0, 0], [0, 3, 0]]


@settings(max_examples=15)
@given(st.lists(st.lists(st.lists(st.text(max_size=2), max_size=2), max_size=3), min_size=1))
def test_nested_lists_survive_a_shuffle(tmp_path_factory, lists):
    values = pa.array(lists, pa.list_(pa.list_(pa.string())))
    feed = feeds.from_columns({"x": values}).shuffle()
    assert columns(written(feed, tmp_path_factory.mktemp("a"))) == columns(feed)


def test_plain_tiledb_reads_it(tmp_path):
    feeds.from_columns(KINDS).write_tiledb(tmp_path / "a", local=True)
    with tiledb.open(str(tmp_path / "a")) as array:
        rows, layout = array[:], json.loads(array.meta["feeds.layout"])["columns"]
    assert rows["count"].tolist() == KINDS["count"].tolist()
    assert rows["text"].tolist() == KINDS["text"]
    assert np.array_equal(rows["image"][1].reshape(layout["image"]["shape"]), KINDS["image"][1])
    assert np.array_equal(np.stack(rows["mask"]), KINDS["mask"])
    assert [len(boxes.reshape(-1, 4)) for boxes in rows["boxes"]] == [2, 0, 1]


def test_nulls_are_kept_or_refused(tmp_path):
    back = written(feeds.from_columns({"x": [2**53 + 1, None]}), tmp_path / "a")
    assert columns(back.fill_null(-1)) == {"x": [2**53 + 1, -1]}
    for name, lists in {"numbers": [[1, None]], "text": [["a", None]]}.items():
        with pytest.raises(feeds.DataError, match="fill_null"):
            written(feeds.from_columns({"x": lists}), tmp_path / name)


def test_a_sparse_column_stays_sparse(tmp_path):
    x = np.eye(40, 600, 560, dtype=np.float32).reshape(40, 20, 30)
    x[1:9] = 0
    feed = feeds.read_tiledb(matrix(tmp_path / "a", x)).shuffle()
    back = written(feed, tmp_path / "b")
    assert back.schema == feed.schema
    assert columns(back) == columns(feed)
    assert manifest(back).nbytes.sum() < x.nbytes / 10


def test_filtered_and_lazy_rows_in_many_fragments(tmp_path, monkeypatch):
    monkeypatch.setattr(sink, "FRAGMENT_BYTES", 1000)
    feed = numbers(1000).rolling("x", 3).filter(lambda rows: rows["x"][:, 0] % 400 < 100)
    back = written(feed, tmp_path / "a")
    assert columns(back) == columns(feed)
    assert len(manifest(back).rows) >= 8
    positions = feeds.read_tiledb(tmp_path / "a", columns="row")
    assert columns(positions) == {"row": list(range(300))}


def test_a_huge_row_among_tiny_ones(tmp_path):
    lengths = [1] * 30 + [40_000_000] + [1] * 289
    feed = feeds.from_columns({"x": [np.ones(length, np.uint8) for length in lengths]})
    back = written(feed, tmp_path / "a").batch(320).peek()
    assert [int(row.numpy().sum()) for row in back["x"]] == lengths
    context = tiledb.Ctx({"py.init_buffer_bytes": 2**26})
    with tiledb.open(str(tmp_path / "a"), ctx=context) as array:
        assert [len(row) for row in array[:]["x"]] == lengths


def test_long_nullable_text(tmp_path):
    texts = [None, "a" * 30_000_000, "b"]
    assert columns(written(feeds.from_columns({"x": texts}), tmp_path / "a"))["x"] == texts


def test_no_rows(tmp_path):
    back = written(numbers(5).filter(lambda rows: rows["x"] < 0), tmp_path / "a")
    assert (back.count(local=True), list(back.schema)) == (0, ["x"])


def test_an_interrupted_write_is_never_read(tmp_path):
    with pytest.raises(feeds.FeedError, match="interrupted"):
        written(numbers(1000).map(failing), tmp_path / "a")
    assert len(tiledb.array_fragments(str(tmp_path / "a"))) > 0
    with pytest.raises(feeds.DataError, match=r"is incomplete.*overwrite=True"):
        feeds.read_tiledb(tmp_path / "a")
    assert written(numbers(1000), tmp_path / "a", overwrite=True).count(local=True) == 1000
    min((tmp_path / "a" / "__commits").iterdir()).unlink()
    with pytest.raises(feeds.DataError, match="is incomplete"):
        feeds.read_tiledb(tmp_path / "a")


def test_it_overwrites_only_when_told_and_only_with_all_rows(tmp_path):
    uri = tmp_path / "a"
    written(numbers(3), uri)
    with pytest.raises(feeds.RecipeError, match="overwrite=True"):
        written(numbers(4), uri)
    with pytest.raises(feeds.FeedError, match="interrupted"):
        written(numbers(1000).map(failing), uri, overwrite=True)
    doubled = feeds.read_tiledb(uri).map(lambda rows: {"y": rows["x"] * 2})
    assert columns(written(doubled, uri, overwrite=True)) == {"y": [0, 2, 4]}
    assert list(tmp_path.iterdir()) == [uri]


def test_other_files_are_never_overwritten(tmp_path):
    (tmp_path / "notes").write_text("mine")
    for uri in (tmp_path, tmp_path / "notes"):
        with pytest.raises(feeds.RecipeError, match="not an array"):
            written(numbers(3), uri, overwrite=True)
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_rerun_replaces_an_unfinished_write_and_nothing_else(tmp_path):
    uri = tmp_path / "a"
    with pytest.raises(feeds.FeedError, match="interrupted"):
        written(numbers(1000).map(failing), uri)
    (uri / "notes").write_text("mine")
    with pytest.raises(feeds.RecipeError, match="not an array"):
        written(numbers(2), uri)
    (uri / "notes").unlink()
    assert columns(written(numbers(2), uri)) == {"x": [0, 1]}


def test_missing_folders_are_made(tmp_path):
    assert columns(written(numbers(2), tmp_path / "a" / "b" / "c")) == {"x": [0, 1]}


def test_rows_that_change_between_the_passes_are_an_error(tmp_path):
    calls = []

    def fickle(rows):
        calls.append(1)
        return rows["x"] % len(calls) == 0

    with pytest.raises(feeds.DataError, match="other rows the second time"):
        written(numbers(1000).filter(fickle), tmp_path / "a")


def test_padding_to_the_batch_is_refused_before_anything_is_made(tmp_path):
    with pytest.raises(feeds.RecipeError, match="Give pad a length"):
        written(feeds.from_columns({"x": [[1], [2, 3]]}).pad("x"), tmp_path / "a")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (('"version": 1', '"version": 3'), "version 3, .* Upgrade feeds"),
        (('"columns"', "columns"), "damaged"),
        (('"uint8"', '"object"'), "damaged"),
        (("[2, 2, 3]", "[2, 2, 4]"), r"'image' .* no uint8\[2, 2, 4\]"),
    ],
)
def test_other_versions_and_damaged_metadata_are_refused(tmp_path, change, message):
    uri = str(shutil.copytree(SAMPLE / "kinds", tmp_path / "a"))
    with tiledb.open(uri) as array:
        layout = array.meta["feeds.layout"]
    with tiledb.open(uri, "w") as array:
        array.meta["feeds.layout"] = layout.replace(*change)
    with pytest.raises(feeds.DataError, match=message):
        columns(feeds.read_tiledb(uri))


def test_ray_writes_to_a_bucket(ray_cluster, gcs):
    uri, config = f"{gcs.bucket()}/a", gcs.tiledb_config
    written(numbers(3), uri, config=config)
    numbers(600, start=5).write_tiledb(uri, config=config, overwrite=True)
    assert columns(feeds.read_tiledb(uri, config=config)) == {"x": list(range(5, 605))}
