"""The compiled loops against numpy."""

import sys

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import feeds
from feeds.columns import compiled, kernels
from tests.reading import rows


@given(st.integers(0, 5000), st.integers(0, 2**32))
@example(2**17, 0)
@example(2**17 + 1, 1)
@example(500_000, 2)
def test_the_permutation_is_numpys(count, seed):
    expected = np.random.RandomState(np.random.PCG64(seed)).permutation(count)
    assert np.array_equal(kernels.permutation(count, np.random.PCG64(seed)), expected)


@given(st.integers(0, 400), st.integers(1, 40), st.sampled_from(["?", "f2", "f4", "i8"]))
@example(256, 3, "f4")
@example(257, 26, "f4")
@example(65, 300, "i8")
def test_scattered_layers_are_stacked_rows(count, width, dtype):
    random = np.random.default_rng(count)
    layers = list(random.integers(-2, 99, (width, count)).astype(dtype))
    destinations, out = random.permutation(count + 3)[:count], np.zeros((count + 3, width), dtype)
    expected = out.copy()
    expected[destinations] = np.stack(layers, -1)
    kernels.scatter_layers(out, destinations, layers)
    assert np.array_equal(out, expected)


@given(
    st.integers(1, 99),
    st.sampled_from([(), (1,), (2,), (13,), (3, 5)]),
    st.sampled_from(["?", "f2", "f4", "i8"]),
)
def test_scattered_rows_are_numpys(count, shape, dtype):
    random = np.random.default_rng(count)
    values = random.integers(-2, 99, (count + 1, *shape)).astype(dtype)[1:]
    destinations, out = random.permutation(count + 3)[:count], np.ones((count + 3, *shape), dtype)
    expected = out.copy()
    expected[destinations] = values
    assert kernels.scatter_rows(out, destinations, values)
    assert np.array_equal(out, expected)


def stacks():
    ids = np.arange(1000)
    flat = np.stack([ids, -ids], 1)
    columns = {"a": ids, "b": 2 * ids, "flat": flat, "c": flat, "d": 3 * flat, "e": ids % 3 > 0}
    feed = feeds.from_columns(columns).unflatten("flat", {"left": (), "right": ()})
    feed = feed.stack("plain", ["a", "b", "e"]).stack("strided", ["left", "right"])
    feed = feed.stack("shaped", ["c", "d"]).shuffle(window=300)
    return {name: rows(feed, name) for name in feed.schema}


@pytest.fixture
def eager(monkeypatch):
    expected = stacks()
    monkeypatch.setattr(compiled, "MIN_ROWS", 0)
    monkeypatch.setattr(compiled, "ROWS_BEFORE_COMPILING", 0)
    compiled._loaded.cache_clear()
    yield expected
    compiled._loaded.cache_clear()


def test_a_shuffle_gives_the_same_rows_with_kernels(eager):
    assert compiled.kernels_for(1) is kernels
    assert stacks() == eager


def test_without_numba_numpy_does_the_work(eager, monkeypatch):
    monkeypatch.delattr("feeds.columns.kernels")
    monkeypatch.delitem(sys.modules, "feeds.columns.kernels")
    monkeypatch.setitem(sys.modules, "numba", None)
    assert compiled.kernels_for(1) is None
    assert stacks() == eager


@pytest.mark.parametrize("kernel", ["_swap_down", "_scatter"])
def test_where_compiling_fails_numpy_does_the_work(eager, monkeypatch, kernel):
    monkeypatch.setattr(kernels, kernel, kernels.kernel(lambda *arguments: object()))
    monkeypatch.setattr(kernels, "can_compile", True)
    assert stacks() == eager
    assert compiled.kernels_for(1) is None
