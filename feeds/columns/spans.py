"""Runs of neighbouring cells, which may overlap, each moved with one memcpy."""

from collections.abc import Sequence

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
    """The spans of contiguous `cells` that begin at `starts`, end to end in a new flat array."""
    return gather_spans_of([(cells, starts)], size, None)


def gather_spans_of(parts: Sequence[tuple[Array, Array]], size: int, order: Array | None) -> Array:
    """The same from several arrays, each with its starts. `order` picks among all those spans.

    numpy cannot gather them into a given array, and glibc unmaps large ones, whose pages then
    fault in again. So Arrow does the large gathers, into its own pool.
    """
    every, dtype = [spans(cells, size) for cells, _ in parts], parts[0][0].dtype
    count, nbytes = sum(len(starts) for _, starts in parts), every[0].itemsize
    is_large = nbytes >= LONG_SPAN_BYTES and nbytes * count >= POOLED_BYTES
    if not is_large or any(cells.nbytes >= VIEW_LIMIT for cells, _ in parts):
        picked = [own[starts] for own, (_, starts) in zip(every, parts, strict=True)]
        gathered: Array = picked[0] if order is None else np.concatenate(picked).take(order)
        return gathered.view(dtype)
    views = np.empty((count, 4), np.int32)  # length, first four bytes, buffer, offset
    views[:, 0], first = nbytes, 0
    for number, (own, (cells, starts)) in enumerate(zip(every, parts, strict=True)):
        if starts.min() < 0 or starts.max() >= len(own):  # Arrow would read whatever lies there
            raise IndexError(f"A span of {size} cells lies outside the {len(cells)} there are.")
        mine = views[first : (first := first + len(starts))]
        mine[:, 1] = np.ndarray(len(own), np.int32, cells, 0, own.strides)[starts]
        mine[:, 2] = number
        mine[:, 3] = starts.astype(np.int64, copy=False) * own.strides[0]
    views = views if order is None else views.take(order, axis=0)
    data = [pa.py_buffer(cells.reshape(-1).view(np.uint8)) for cells, _ in parts]
    joined = copy_viewed(views, data)
    return np.frombuffer(joined.buffers()[2], dtype, count * nbytes // dtype.itemsize)


def copy_viewed(views: Array, data: Sequence[pa.Buffer]) -> pa.Array:
    """What Arrow's views, int32 (values, 4), show of `data`, end to end as large_binary."""
    buffers = [None, pa.py_buffer(views), *data]
    return pa.Array.from_buffers(pa.binary_view(), len(views), buffers).cast(pa.large_binary())
