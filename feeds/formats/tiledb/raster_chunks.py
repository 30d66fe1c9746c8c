"""Which windows of a tiled array are read together.

Saved states count in chunks, so neither the constants nor the arithmetic here may ever change.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from feeds.order.arrays import Array
from feeds.order.windows import Axis, Box, Grid

MAX_BYTES = 64 << 20  # a shuffle holds four chunks, and for a moment a copy of them
MAX_WINDOWS = 1 << 18
ENOUGH_BYTES = 8 << 20
ENOUGH_CHUNKS = 64  # a small array gets chunks below ENOUGH_BYTES, so that it is read in parallel
ENOUGH_WASTE = Fraction(27, 20)


@dataclass(frozen=True)
class TiledAxis:
    """A chunk holds the windows that start in one `span` of cells, counted from a tile's edge."""

    axis: Axis
    tile: int
    phase: int  # the cells of the first tile that lie before the array's corner

    def is_whole(self, span: int) -> bool:
        return span > self.phase + max(self.axis.count - 1, 0) * self.axis.rule.stride

    def overhang(self, span: int) -> int:
        """The most cells by which a chunk's windows pass the end of its span."""
        return max(self.axis.size - math.gcd(self.axis.rule.stride, span, self.phase), 0)

    def cells(self, span: int) -> int:
        if self.is_whole(span):
            return self.axis.length
        if span <= self.axis.rule.stride:
            return self.axis.size
        return min(span + self.overhang(span), self.axis.length)

    def windows(self, span: int) -> int:
        return self.axis.count if self.is_whole(span) else -(-span // self.axis.rule.stride)

    def waste(self, span: int) -> Fraction:
        """The cells fetched for each that is stored, as tiles come whole."""
        if self.is_whole(span):
            return Fraction(1)
        tiles = -(-(span + self.overhang(span)) // self.tile)
        return Fraction(tiles * self.tile, span)

    def first_span(self) -> int:
        return max(self.axis.rule.stride // self.tile, 1) * self.tile

    def wider(self, span: int) -> int:
        return span + max(span // self.tile // 8, 1) * self.tile

    def bounds(self, span: int) -> Array:
        """The first window of each chunk along this axis, and then the count."""
        if self.is_whole(span):
            return np.array([0, self.axis.count])
        stride, count = self.axis.rule.stride, self.axis.count
        if span <= stride:
            return np.arange(count + 1)
        edges = np.arange(span - self.phase, (count - 1) * stride + 1, span)
        return np.unique(np.concatenate([[0], -(-edges // stride), [count]]))


def chunk_spans(axes: Sequence[TiledAxis], cell_bytes: int) -> list[int]:
    """Spans that grow until few tiles are fetched twice, or until memory forbids more."""

    def held(spans: list[int]) -> int:
        return cell_bytes * math.prod(a.cells(s) for a, s in zip(axes, spans, strict=True))

    def fits(spans: list[int]) -> bool:
        windows = math.prod(a.windows(s) for a, s in zip(axes, spans, strict=True))
        return held(spans) <= MAX_BYTES and windows <= MAX_WINDOWS

    spans = [axis.first_span() for axis in axes]
    if not fits(spans):  # huge tiles or windows: the chunks must be smaller than a tile
        while not fits(spans):
            if not (divisible := [i for i, a in enumerate(axes) if a.windows(spans[i]) > 1]):
                break
            widest = max(divisible, key=lambda i: axes[i].cells(spans[i]))
            spans[widest] = -(-spans[widest] // 2)
        return spans
    total = cell_bytes * math.prod(axis.axis.length for axis in axes)
    while True:
        wastes = [axis.waste(span) for axis, span in zip(axes, spans, strict=True)]
        is_large = held(spans) >= min(ENOUGH_BYTES, total // ENOUGH_CHUNKS)
        if is_large and math.prod(wastes) <= ENOUGH_WASTE:
            return spans
        growing = [i for i, axis in enumerate(axes) if not axis.is_whole(spans[i])]
        growing.sort(key=lambda i: (-wastes[i], spans[i], -i))
        wider = ([*spans[:i], axes[i].wider(spans[i]), *spans[i + 1 :]] for i in growing)
        if (fitting := next(filter(fits, wider), None)) is None:
            return spans
        spans = fitting


@dataclass(frozen=True, eq=False)
class Chunking:
    """Chunks are boxes of the grid of windows. They and their windows go last axis fastest."""

    grid: Grid
    bounds: tuple[Array, ...]

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(len(bounds) - 1 for bounds in self.bounds)

    def windows_of(self, chunk: int) -> Box:
        pairs = zip(self.bounds, np.unravel_index(chunk, self.counts), strict=True)
        return tuple((int(bounds[at]), int(bounds[at + 1])) for bounds, at in pairs)

    def window_counts(self) -> Array:
        return _outer([np.diff(bounds) for bounds in self.bounds])

    def cell_counts(self) -> Array:
        return _outer([high - low for low, high in self.cell_ranges()])

    def cell_ranges(self) -> list[tuple[Array, Array]]:
        """Along each axis, where the cells that each chunk reads start and stop."""
        return [cell_ranges(*pair) for pair in zip(self.grid.axes, self.bounds, strict=True)]

    def overlap(self) -> int:
        """How many places apart two windows that share a cell can be, at most."""
        reaches = [axis.reach for axis in self.grid.axes]
        # A place grows with every coordinate, and evenly between these turning points.
        firsts = [
            np.unique(np.clip([b, b - 1, b - reach, b - reach - 1], 0, b[-1] - 1 - reach))
            for b, reach in zip(self.bounds, reaches, strict=True)
        ]
        furthest = 0
        for part in np.array_split(firsts[0], max(math.prod(map(len, firsts)) >> 20, 1)):
            near = np.ix_(part, *firsts[1:])
            far = [numbers + reach for numbers, reach in zip(near, reaches, strict=True)]
            furthest = int((self._places(far) - self._places(near)).max(initial=furthest))
        return furthest

    def _places(self, numbers: Sequence[Array]) -> Array:
        """Where windows, given by their number along each axis, stand in storage order."""
        before, within, width = (
            np.zeros((), np.int64),
            np.zeros((), np.int64),
            np.ones((), np.int64),
        )
        for at, (bounds, number) in enumerate(zip(self.bounds, numbers, strict=True)):
            chunk = np.searchsorted(bounds, number, side="right") - 1
            first, count = bounds[chunk], bounds[chunk + 1] - bounds[chunk]
            before = before + width * first * math.prod(self.grid.counts[at + 1 :])
            within, width = within * count + number - first, width * count
        return before + within


def cell_ranges(axis: Axis, bounds: Array) -> tuple[Array, Array]:
    """`cells_needed` for each run of windows between `bounds`."""
    lows = axis.rule.starts(bounds[:-1], axis.length)
    highs = np.minimum(axis.rule.starts(bounds[1:] - 1, axis.length) + axis.size, axis.length)
    lows[-1] = axis.cells_needed(int(bounds[-2]), int(bounds[-1]))[0]  # only the last can mirror
    return lows, highs


def _outer(factors: Sequence[Array]) -> Array:
    product = np.ones(1, np.int64)
    for factor in factors:
        product = np.outer(product, factor).ravel()
    return product
