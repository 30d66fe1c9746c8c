"""A train/test split of overlapping windows, by blocks.

Saved states rely on this arithmetic.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from feeds.order.arrays import Array, offsets_of
from feeds.order.boxes import touching
from feeds.order.seeds import Purpose, permutation

TEST_BLOCKS = 32
MAX_BLOCKS = 4096
MAX_GAP = 0.1  # the share of all windows that may be lost around the test blocks


class Extent(NamedTuple):
    """One scene."""

    windows: int
    origins: Sequence[int]  # on each axis, how many cells a window can start at
    shared: Sequence[int]  # on each axis, how far a window reaches into the cells of the next


class Cells(NamedTuple):
    """Where each window of a chunk starts, and the box of all cells that it may be made from."""

    scene: int
    origins: Array
    lows: Array
    highs: Array


@dataclass(frozen=True, eq=False)
class _Blocks:
    lengths: Array  # (scenes, axes), of the space of origins
    counts: Array  # (scenes, axes)
    before: Array  # (scenes + 1,)

    def of(self, cells: Cells) -> tuple[Array, Array]:
        """Each window's block, and how far in it lies from that block's corner, up to 1."""
        counts = self.counts[cells.scene]
        places = cells.origins * (counts / self.lengths[cells.scene])
        whole = np.minimum(places.astype(np.int64), counts - 1)
        blocks = self.before[cells.scene] + np.ravel_multi_index(tuple(whole.T), counts)
        return blocks, (places - whole).max(axis=1)


def sides(
    extents: Sequence[Extent], chunks: Callable[[], Iterator[Cells]], held_out: int, seed: int
) -> Iterator[tuple[Array, Array]]:
    """For each chunk, which windows are for training and which for testing.

    Random blocks, and a corner of one more, hold the test windows. A window that may share a cell
    with them goes to neither side. Only a chunk and a block are in memory at a time.
    """
    blocks = _blocks(extents, held_out)
    sizes = np.zeros(blocks.before[-1], np.int64)
    for cells in chunks():
        np.add.at(sizes, blocks.of(cells)[0], 1)
    order = permutation(len(sizes), seed, Purpose.SPLIT)
    whole = int(np.searchsorted(np.cumsum(sizes[order]), held_out))
    is_whole, last = np.isin(np.arange(len(sizes)), order[:whole]), order[whole]
    depths = np.concatenate([depth[at == last] for at, depth in map(blocks.of, chunks())])
    rest = held_out - int(sizes[is_whole].sum())
    limit = np.partition(depths, rest - 1)[rest - 1]

    def tested() -> Iterator[tuple[Cells, Array, Array]]:
        ties = rest - np.count_nonzero(depths < limit)
        for cells in chunks():
            at, depth = blocks.of(cells)
            is_test = is_whole[at] | ((at == last) & (depth < limit))
            tied = np.flatnonzero((at == last) & (depth == limit))[:ties]
            is_test[tied], ties = True, ties - len(tied)
            yield cells, at, is_test

    regions = np.zeros((len(sizes), blocks.counts.shape[1], 2), np.int64)
    regions[..., 0] = np.iinfo(np.int64).max
    for cells, at, is_test in tested():
        np.minimum.at(regions[..., 0], at[is_test], cells.lows[is_test])
        np.maximum.at(regions[..., 1], at[is_test], cells.highs[is_test])
    for cells, _, is_test in tested():
        own = regions[blocks.before[cells.scene] : blocks.before[cells.scene + 1]]
        yield ~touching(cells.lows, cells.highs, own), is_test


def _blocks(extents: Sequence[Extent], held_out: int) -> _Blocks:
    """Enough blocks to spread the test side, but no more than keep the gaps around them small."""
    total = sum(extent.windows for extent in extents)
    wanted = min(TEST_BLOCKS * total // held_out, MAX_BLOCKS)
    growth = 1 + min(MAX_GAP * total / held_out, 0.5)  # of a block, by its gap
    counts = []
    for windows, origins, shared in extents:
        side = 2 / (growth ** (1 / max(sum(map(bool, shared)), 1)) - 1)  # in gaps
        along = [
            max(int(n / max(side * gap, 1)), 1) for n, gap in zip(origins, shared, strict=True)
        ]
        while math.prod(along) > max(wanted * windows // total, 1):
            along[along.index(max(along))] = max(along) * 7 // 8
        counts.append(along)
    lengths = np.array([extent.origins for extent in extents])
    return _Blocks(lengths, np.array(counts), offsets_of(np.prod(counts, axis=1)))
