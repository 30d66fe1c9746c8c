"""Batches of similar length."""

import numpy as np

from feeds.order.arrays import Array, offsets_of, ranges
from feeds.order.seeds import Purpose, permutation

# Saved states rely on these.
CALLS_PER_STRETCH = 4
MIN_BATCHES_PER_STRETCH = 64


def stretch_rows(call_rows: int, size: int | None) -> int:
    """The rows that are sorted together: a multiple of `size`, so that few batches are short."""
    size = size or 1
    return max(-(-CALLS_PER_STRETCH * call_rows // size), MIN_BATCHES_PER_STRETCH) * size


def batch_sizes(lengths: Array, size: int | None, max_tokens: int | None) -> Array:
    """Cuts rows, sorted longest first, into batches under both limits."""
    if max_tokens is None:
        return np.diff([*range(0, len(lengths), size or 1), len(lengths)])
    fitting = np.minimum(max_tokens // np.maximum(lengths, 1), size or len(lengths))
    bounds = [0]
    while bounds[-1] < len(lengths):
        bounds.append(min(bounds[-1] + int(fitting[bounds[-1]]), len(lengths)))
    return np.diff(bounds)


def batch_sizes_of_several(lengths: Array, size: int | None, max_tokens: int) -> Array:
    """The same for (columns, rows), where each column is padded to its own longest."""
    sizes, start = [], 0
    while start < lengths.shape[1]:
        most = min(max_tokens // max(int(lengths[:, start].sum()), 1), size or max_tokens)
        widths = np.maximum.accumulate(lengths[:, start : start + most], axis=1).sum(axis=0)
        sizes.append(np.count_nonzero(widths * np.arange(1, len(widths) + 1) <= max_tokens))
        start += int(sizes[-1])
    return np.array(sizes, np.int64)


def bucketed(
    lengths: Array, size: int | None, max_tokens: int | None, seed: int, *place: int
) -> tuple[Array, Array]:
    """The rows in their new order, and the sizes of the batches that this order holds.

    `lengths` may be (columns, rows). Rows are then sorted by their longest column.
    """
    columns = np.atleast_2d(lengths)
    longest = columns.max(axis=0)
    shortfall = longest.max() - longest
    by_length = np.argsort(shortfall.astype(np.min_scalar_type(shortfall.max())), kind="stable")
    if len(columns) > 1 and max_tokens is not None:
        sizes = batch_sizes_of_several(columns[:, by_length], size, max_tokens)
    else:
        sizes = batch_sizes(longest[by_length], size, max_tokens)
    order = permutation(len(sizes), seed, Purpose.BUCKETS, *place)
    return by_length[ranges(offsets_of(sizes)[order], sizes[order])], sizes[order]
