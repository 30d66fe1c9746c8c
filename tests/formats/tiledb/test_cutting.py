from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feeds
from feeds.formats.tiledb.coverage import covers, merged, whole_rows
from feeds.formats.tiledb.cutting import Tiling, chunk_rows, cut_runs
from tests.tiledb_arrays import dense, manifest, matrix, table

run = st.tuples(st.integers(0, 5), st.integers(0, 5)).map(lambda ends: tuple(sorted(ends)))


def coordinates(runs):
    return [at for first, last, *_ in runs for at in range(first, last + 1)]


@pytest.mark.parametrize(
    ("rows", "row_bytes", "tile", "expected"),
    [
        (160_000, 12_968, 64, 1344),
        (1000, 16, 10, 70),
        (1000, 16, 1000, 1000),
        (10**9, 16, 1000, 525_000),
        (1000, 2**20, 100, 100),
        (1000, 2**20, 1000, 125),
        (10, 2**30, 1, 1),
        (10, 2**30, 5, 1),
    ],
)
def test_the_size_of_a_chunk_never_changes(rows, row_bytes, tile, expected):
    assert chunk_rows(rows, row_bytes, tile) == expected


def test_the_cut_of_each_kind_never_changes(tmp_path):
    ids = np.arange(50)
    uris = [
        dense(tmp_path / "dense", first=1, tile=7, x=ids),
        matrix(tmp_path / "matrix", np.eye(50)),
        table(tmp_path / "table", ids * 3 // 4, duplicates=True, x=ids),
    ]
    assert [manifest(feeds.read_tiledb(uri)).rows.tolist() for uri in uris] == [
        [7] * 7 + [1],
        [4] * 12 + [2],
        [4] * 12 + [2],
    ]


@given(
    st.lists(st.tuples(st.integers(-50, 50), st.integers(0, 40)), max_size=4),
    st.integers(1, 30),
    st.integers(1, 2**25),
)
def test_chunks_hold_each_row_once_and_end_with_tiles(starts, tile, row_bytes):
    runs = merged((first, first + more) for first, more in starts)
    step = chunk_rows(len(coordinates(runs)), row_bytes, tile)
    chunks = cut_runs(runs, Tiling(-51, tile), step)
    assert coordinates(chunks) == coordinates(runs)
    assert all(chunk.rows == chunk.last - chunk.first + 1 <= step for chunk in chunks)
    for before, after in pairwise(chunks):
        if step >= tile and after.first == before.last + 1:
            assert (after.first + 51) % tile == 0


@given(st.lists(st.tuples(run, run, run), max_size=12), st.tuples(run, run, run))
def test_coverage_agrees_with_a_mask(boxes, region):
    def cells(box):
        return tuple(slice(first, last + 1) for first, last in box)

    mask = np.zeros((6, 6, 6), bool)
    for box in boxes:
        mask[cells(box)] = True
    whole = mask[(slice(None), *cells(region[1:]))].all(axis=(1, 2))
    assert coordinates(whole_rows(boxes, region[1:])) == np.flatnonzero(whole).tolist()
    assert covers(boxes, region) == mask[cells(region)].all()
