"""Which rows a train/test split holds out."""

import numpy as np

from feeds.order.arrays import Array, offsets_of
from feeds.order.seeds import Purpose, bits, permutation

BLOCK = 4096  # rows; saved states rely on it


def held_out_count(test_size: int | float, rows: Array) -> Array:
    """`test_size` is a number of rows, or a share."""
    if isinstance(test_size, int):
        return np.minimum(rows, test_size)
    return np.floor(rows * test_size + 0.5).astype(np.int64)


def held_out_before(positions: Array, total: int, held_out: int, seed: int) -> Array:
    """How many of the rows before each position a random split holds out."""
    counts = np.zeros(len(positions), np.int64)
    blocks, inside = np.divmod(positions, BLOCK)
    for block in np.unique(blocks).tolist():
        here = slice(*np.searchsorted(blocks, [block, block + 1]))
        before = offsets_of(_block_mask(block, total, held_out, seed))
        counts[here] = _quota(block * BLOCK, total, held_out, seed) + before[inside[here]]
    return counts


def held_out_mask(start: int, stop: int, total: int, held_out: int, seed: int) -> Array:
    """Which of the rows from `start` to `stop` are among exactly `held_out` random ones.

    Each block of rows gives its share, so any range can be told without the others.
    """
    blocks = range(start // BLOCK, stop // BLOCK + 1)
    mask = np.concatenate([_block_mask(block, total, held_out, seed) for block in blocks])
    return mask[start % BLOCK :][: stop - start]


def _quota(rows: int, total: int, held_out: int, seed: int) -> int:
    if not total:
        return 0
    # A seeded rounding, or a very small share would always fall in the last block.
    rounding = int(bits(seed, Purpose.SPLIT).random_raw()) % total
    return (min(rows, total) * held_out + rounding) // total


def _block_mask(block: int, total: int, held_out: int, seed: int) -> Array:
    start, stop = block * BLOCK, min((block + 1) * BLOCK, total)
    share = _quota(stop, total, held_out, seed) - _quota(start, total, held_out, seed)
    return permutation(stop - start, seed, Purpose.SPLIT, block) < share


def rows_in_ranges_before(positions: Array, starts: Array, stops: Array) -> Array:
    """How many rows before each position lie in the ranges, which are sorted and disjoint."""
    if not len(starts):
        return np.zeros(len(positions), np.int64)
    before = offsets_of(stops - starts)
    last = np.maximum(np.searchsorted(starts, positions, "right") - 1, 0)
    counts: Array = before[last] + np.clip(positions - starts[last], 0, (stops - starts)[last])
    return counts


def mixed(keys: Array) -> Array:
    """SplitMix64's finaliser: uint64 keys to evenly spread uint64 values."""
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    spread: Array = keys ^ (keys >> np.uint64(31))
    return spread


def held_out_groups(keys: Array, share: float, seed: int) -> Array:
    """Which uint64 keys fall in a random `share` of all possible keys."""
    salted = mixed(mixed(keys) + np.uint64(bits(seed, Purpose.SPLIT).random_raw()))
    chosen: Array = salted < np.uint64(int(share * 2**64))
    return chosen
