"""Arrays in memory that the process has used before. A fresh page costs more than copying one."""

import math
import threading
import time
import weakref
from collections import deque

import numpy as np
import pyarrow as pa

from feeds.order.arrays import Array

HEAP_BYTES = 31 << 20  # just under the largest block that glibc will keep on its heap
POOLED_BYTES = 1 << 20
SPARE_S = 60.0
EXTRA_BYTES = 256 << 20
SLACK = 1.25  # a spare may be this much larger than the array that takes it

_spares: "weakref.WeakValueDictionary[None, Spares]" = weakref.WeakValueDictionary()


class Spares:
    """The buffers of arrays that have gone. Arrow's pool would return them to the system.

    With the arrays in use, they take at most EXTRA_BYTES more than those once did alone.
    """

    def __init__(self) -> None:
        self.freed: deque[tuple[float, pa.Buffer]] = deque()  # a finalizer can take no lock
        self._kept: list[tuple[float, pa.Buffer]] = []  # from the oldest on
        self._used = self._most_used = self._spare = 0  # bytes
        self._lock = threading.Lock()

    def buffer(self, nbytes: int) -> pa.Buffer | None:
        """None while it is busy. The collector may stop that thread to wait for this one."""
        if not self._lock.acquire(blocking=False):
            return None
        try:
            for _ in range(len(self.freed)):
                self._kept.append(self.freed.popleft())
                self._used -= (size := self._kept[-1][1].size)
                self._spare += size
            found = self._fitting(nbytes)
            size = nbytes + nbytes // 16 if found is None else found.size  # the next may be larger
            self._trim(self._used + size)
            found = pa.allocate_buffer(size) if found is None else found
            self._used += size
            return found
        finally:
            self._lock.release()

    def _fitting(self, nbytes: int) -> pa.Buffer | None:
        for index in reversed(range(len(self._kept))):  # the latest may still be in the CPU's cache
            if nbytes <= self._kept[index][1].size <= SLACK * nbytes:
                return self._taken(index)
        return None

    def _trim(self, used: int) -> None:
        self._most_used = max(self._most_used, used)
        room, oldest = self._most_used + EXTRA_BYTES - used, time.monotonic() - SPARE_S
        while self._kept and (self._spare > room or self._kept[0][0] < oldest):
            self._taken(0)

    def _taken(self, index: int) -> pa.Buffer:
        _, buffer = self._kept.pop(index)
        self._spare -= buffer.size
        return buffer


def spares() -> Spares:
    """The process's own. `empty` uses them for as long as anything holds them."""
    return _spares.get(None) or _spares.setdefault(None, Spares())


def keep_freed_memory() -> None:
    """Once glibc has freed a block this large, it keeps smaller ones instead of unmapping them."""
    np.empty(HEAP_BYTES, np.uint8)


def empty(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Like `np.empty`. Large arrays come from Arrow's pool, which holds what the decoder freed."""
    count = math.prod(shape)
    if (nbytes := count * dtype.itemsize) < POOLED_BYTES:
        return np.empty(shape, dtype)
    if (held := _spares.get(None)) is None or (buffer := held.buffer(nbytes)) is None:
        return np.frombuffer(pa.allocate_buffer(nbytes), dtype).reshape(shape)
    whole = np.frombuffer(buffer, dtype, count)  # the base of every view
    weakref.finalize(whole, _give_back, buffer).atexit = False
    return whole.reshape(shape)


def zeros(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """The system's own zeros take no memory until they are written, so a huge array gets those."""
    if math.prod(shape) * dtype.itemsize > EXTRA_BYTES:
        return np.zeros(shape, dtype)
    out = empty(shape, dtype)
    out.reshape(-1).view(np.uint8).fill(0)
    return out


def copy_of(values: Array, dtype: np.dtype) -> Array:
    """`values.astype(dtype, order="C")`, in memory from `empty`."""
    out = empty(values.shape, dtype)
    np.copyto(out, values, "unsafe")
    return out


def _give_back(buffer: pa.Buffer) -> None:
    if (held := _spares.get(None)) is not None:
        held.freed.append((time.monotonic(), buffer))
