"""Batches from the compiled loops, against those from numpy."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import feeds
from feeds.columns import compiled, kernels, merged
from feeds.columns.base import Dense
from feeds.columns.merge_order import MergeOrder
from feeds.columns.streamed import streamed
from feeds.columns.windows import Windows
from feeds.order import layout
from feeds.order.merging import Merge

ROWS = 3000


def start_compiling(monkeypatch):
    monkeypatch.setattr(compiled, "MIN_BYTES", 1)
    monkeypatch.setattr(compiled, "BYTES_BEFORE_COMPILING", -1)
    monkeypatch.setattr(merged, "MIN_ROWS", 1)


@given(st.lists(st.integers(0, 9000), min_size=1, max_size=9).filter(any), st.data())
def test_the_turns_are_those_of_the_merge(sizes, data):
    merge = Merge(np.array(sizes))
    start = data.draw(st.integers(0, sum(sizes) - 1))
    firsts, stops = merge.taken(np.array([start, data.draw(st.integers(start + 1, sum(sizes)))]))
    expected = merge.turns(0 * merge.sizes, merge.sizes)[start : stops.sum()]
    assert np.array_equal(merge.turns(firsts, stops), expected)
    assert np.array_equal(kernels.turns(merge, firsts, stops), expected)


@given(st.lists(st.integers(0, 300), min_size=1), st.integers(0, 70), st.booleans())
def test_runs_are_padded_at_any_alignment_and_touch_nothing_else(sizes, skew, pads_left):
    width, cells = max(*sizes, 1), np.arange(1000).astype(np.uint8)
    memory = np.full(skew + len(sizes) * width + 70, 255, np.uint8)
    expected, padding = memory.copy(), np.full(width, 7, np.uint8)
    for row, size in enumerate(sizes):
        parts = [cells[row : row + size], padding[size:]]
        expected[skew + row * width :][:width] = np.concatenate(parts[:: -1 if pads_left else 1])
    addresses = cells.ctypes.data + np.arange(len(sizes))
    assert kernels.write_runs(memory[skew:], addresses, np.array(sizes), padding, pads_left)
    assert np.array_equal(memory, expected)


def test_a_window_outside_its_series_is_an_error(monkeypatch):
    start_compiling(monkeypatch)
    with pytest.raises(IndexError, match="outside"):
        streamed(Windows(Dense(np.zeros((10, 4))), np.array([0, 8]), 3))


@pytest.mark.parametrize("dtype", ["?", "<f2", ">i4", "<u8", "<c8", "<c16"])
def test_single_numbers_are_merged_in_any_form_and_past_empty_parts(monkeypatch, dtype):
    start_compiling(monkeypatch)
    values = np.arange(6).astype(dtype)
    order = MergeOrder(np.array([3, 0, 3]), lambda: np.array([2, 0, 0, 2, 2, 0]))
    column = merged.Merged((Dense(values[::2]), Dense(values[1::2])), order)
    assert column.array().tolist() == values[[1, 0, 2, 3, 5, 4]].tolist()
    assert order.sources.tolist() == [3, 0, 1, 4, 5, 2]


def recipes(folder):
    random = np.random.default_rng(0)
    columns = {
        "id": np.arange(ROWS),
        "small": random.integers(-9, 9, ROWS).astype(np.int8),
        "odd": random.integers(0, 255, (ROWS, 19)).astype(np.uint8),
        "codes": random.integers(-99, 99, (ROWS, 5)).astype(np.int32),
        "half": random.random((ROWS, 9)).astype(np.float16),
        "wide": random.random((ROWS, 7, 11)).astype(np.float32),
        "triple": np.arange(3 * ROWS, dtype=np.int16).reshape(ROWS, 3),
        "tokens": [np.arange(n, dtype=np.int32) + n for n in random.integers(0, 40, ROWS)],
    }
    feeds.from_columns(columns).write_parquet(folder, local=True)
    table = feeds.read_parquet(folder)
    casts = {"small": "int64", "codes": "int64", "half": "float32"}
    yield table.cast(casts).shuffle().pad("tokens", 40, value=-1)
    yield table.select(["id", "tokens"]).pad("tokens", 33, side="left", truncate="left").shuffle()
    yield table.select(["id", "tokens"]).shuffle().pad("tokens", 40).cast({"tokens": "int64"})
    yield table.select(["id", "codes", "wide"]).rolling(["codes", "wide"], 6).shuffle()
    yield table.select(["wide", "tokens"]).pad("tokens", 50).rolling("wide", 2)


def epochs(folder, ranks):
    for feed in recipes(folder):
        for loader in feed.batch(37).shards(ranks, local=True, prefetch=40):
            with loader:
                yield from ((batch, loader.state_dict()["row"]) for batch in loader)


@pytest.mark.parametrize("ranks", [1, 2])
def test_every_kind_of_column_gives_the_same_batches(tmp_path, monkeypatch, ranks):
    monkeypatch.setattr(layout, "POOL_ROWS", 500)
    monkeypatch.setattr(compiled, "BYTES_BEFORE_COMPILING", 2**62)
    expected = list(epochs(tmp_path / "numpy", ranks))
    start_compiling(monkeypatch)
    torch.testing.assert_close(list(epochs(tmp_path / "numba", ranks)), expected, rtol=0, atol=0)
    assert kernels.can_compile
    assert kernels._write_runs.signatures
    assert kernels._take_turns.signatures or ranks > 1
    assert len(kernels._convert_rows.signatures) >= 3


@pytest.mark.parametrize(
    "loop",
    ["_write_runs", "_convert_rows", "_take_turns", "_follow", "_merge_cells", "_scatter_rows"],
)
def test_where_compiling_fails_numpy_makes_the_batches(tmp_path, monkeypatch, loop):
    monkeypatch.setattr(layout, "POOL_ROWS", 500)
    feed = next(recipes(tmp_path)).batch(100)
    expected = list(feed.loader(local=True))
    start_compiling(monkeypatch)
    monkeypatch.setattr(kernels, loop, kernels.kernel(lambda *arguments: object()))
    monkeypatch.setattr(kernels, "can_compile", True)
    torch.testing.assert_close(list(feed.loader(local=True)), expected, rtol=0, atol=0)
    assert not kernels.can_compile
