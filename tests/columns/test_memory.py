import gc
import time

import numpy as np
import pyarrow as pa
import pytest
import torch

import feeds
from feeds.columns import memory
from feeds.runtime.ray import keeping

MB = 1 << 20
BYTE = np.dtype(np.uint8)


@pytest.fixture
def spares(monkeypatch):
    monkeypatch.setattr(memory, "_spares", type(memory._spares)())
    return memory.spares()


@pytest.mark.usefixtures("spares")
@pytest.mark.parametrize(
    "hold", [lambda a: a[5:9].T, lambda a: a.view("f4"), torch.from_numpy, pa.py_buffer, memoryview]
)
def test_memory_is_used_again_only_once_nothing_holds_it(hold):
    array = memory.empty((2048, 1024), BYTE)
    address, held = array.ctypes.data, hold(array)
    del array
    other = memory.empty((2048, 1024), BYTE)
    assert other.ctypes.data != address
    del held
    assert memory.empty((2000, 1024), BYTE).ctypes.data == address


@pytest.mark.usefixtures("spares")
def test_zeros_hide_what_the_memory_held():
    memory.empty((2 * MB,), BYTE).fill(7)
    assert not memory.zeros((MB // 4, 2), np.dtype("f4")).any()


def test_spares_of_ever_other_sizes_stay_bounded_and_expire(spares, monkeypatch):
    monkeypatch.setattr(memory, "EXTRA_BYTES", 4 * MB)
    for size in (2, 40, 3, 30, 5, 22, 8, 16, 11):
        memory.empty((size * MB,), BYTE)
        assert spares._spare + spares._used <= 40 * MB * 17 // 16 + 4 * MB
    monkeypatch.setattr(memory, "SPARE_S", -1)
    memory.empty((MB,), BYTE)
    assert not spares._kept


def test_no_thread_waits_for_another(spares):
    with spares._lock:
        assert memory.empty((2, MB), BYTE).shape == (2, MB)


def test_an_idle_worker_keeps_no_spares(monkeypatch):
    monkeypatch.setattr(memory, "_spares", type(memory._spares)())
    monkeypatch.setattr(keeping, "SPARE_S", 0.5)
    keeping.keep_spares()
    assert memory._spares
    deadline = time.monotonic() + 30
    while memory._spares and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not memory._spares


def test_a_closed_loader_keeps_no_spares(monkeypatch):
    monkeypatch.setattr(memory, "_spares", type(memory._spares)())
    gc.disable()
    try:
        with feeds.from_columns({"x": np.zeros(MB)}).batch(MB).loader(local=True) as loader:
            next(iter(loader))
            assert memory._spares
        assert not memory._spares
    finally:
        gc.enable()
