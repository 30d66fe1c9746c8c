"""Arrays in memory that the process has used before. A fresh page costs more than copying one."""

import math

import numpy as np
import pyarrow as pa

from feeds.order.arrays import Array

HEAP_BYTES = 31 << 20  # just under the largest block that glibc will keep on its heap
POOLED_BYTES = 1 << 20


def keep_freed_memory() -> None:
    """Once glibc has freed a block this large, it keeps smaller ones instead of unmapping them."""
    np.empty(HEAP_BYTES, np.uint8)


def empty(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Like `np.empty`. Large arrays come from Arrow's pool, which holds what the decoder freed."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < POOLED_BYTES:
        return np.empty(shape, dtype)
    return np.frombuffer(pa.allocate_buffer(nbytes), dtype).reshape(shape)


def copy_of(values: Array, dtype: np.dtype) -> Array:
    """`values.astype(dtype, order="C")`, in memory from `empty`."""
    out = empty(values.shape, dtype)
    np.copyto(out, values, "unsafe")
    return out
