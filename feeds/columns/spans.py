"""Runs of neighbouring cells, which may overlap, each moved with one memcpy."""

import numpy as np
import pyarrow as pa

from feeds.columns.memory import POOLED_BYTES
from feeds.order.arrays import Array

LONG_SPAN_BYTES = 512  # Arrow takes longer than numpy to start on each span
VIEW_LIMIT = 1 << 31  # the offsets of Arrow's views are int32


def spans(cells: Array, size: int) -> Array:
    """Item i is `cells[i : i + size]` as one opaque value."""
    step = cells.nbytes // len(cells)
    return np.ndarray(len(cells) - size + 1, f"V{size * step}", cells, 0, (step,))


def gather_spans(cells: Array, size: int, starts: Array) -> Array:
    """The spans of contiguous `cells` that begin at `starts`, end to end in a new flat array.

    numpy cannot gather them into a given array, and glibc unmaps large ones, whose pages then
    fault in again. So Arrow does the large gathers, into its own pool.
    """
    every = spans(cells, size)
    is_large = every.itemsize >= LONG_SPAN_BYTES and every.itemsize * len(starts) >= POOLED_BYTES
    if not is_large or cells.nbytes >= VIEW_LIMIT:
        gathered: Array = every[starts]
        return gathered.view(cells.dtype)
    if starts.min() < 0 or starts.max() >= len(every):  # Arrow would read whatever lies there
        raise IndexError(f"A span of {size} cells lies outside the {len(cells)} that there are.")
    views = np.zeros((len(starts), 4), np.int32)  # length, first four bytes, buffer, offset
    views[:, 0] = every.itemsize
    views[:, 1] = np.ndarray(len(every), np.int32, cells, 0, every.strides)[starts]
    views[:, 3] = starts.astype(np.int64, copy=False) * every.strides[0]
    buffers = [None, pa.py_buffer(views), pa.py_buffer(cells.reshape(-1).view(np.uint8))]
    joined = pa.Array.from_buffers(pa.binary_view(), len(starts), buffers).cast(pa.large_binary())
    count = len(starts) * every.itemsize // cells.itemsize
    return np.frombuffer(joined.buffers()[2], cells.dtype, count)
