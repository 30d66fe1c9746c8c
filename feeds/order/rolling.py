"""Where windows over consecutive rows start."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from feeds.order.arrays import Array, offsets_of, ranges


@dataclass(frozen=True, eq=False)
class Starts:
    """Ascending positions: run r has `counts[r]` of them, `stride` apart from `firsts[r]` on."""

    firsts: Array
    counts: Array  # none is 0
    stride: int

    @classmethod
    def of(cls, bounds: Array, span: int, stride: int) -> "Starts":
        """Of the windows of `span` rows that cross none of the `bounds`."""
        counts = (np.diff(bounds) - span) // stride + 1
        return cls(bounds[:-1][counts > 0], counts[counts > 0], stride)

    @cached_property
    def _offsets(self) -> Array:
        return offsets_of(self.counts)

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def before(self, positions: Array) -> Array:
        """How many lie before each position."""
        if not len(self):
            return np.zeros(len(positions), np.int64)
        run = np.maximum(np.searchsorted(self.firsts, positions, "right") - 1, 0)
        inside = np.maximum(-((self.firsts[run] - positions) // self.stride), 0)
        before: Array = self._offsets[run] + np.minimum(inside, self.counts[run])
        return before

    def at(self, numbers: Array) -> Array:
        """The positions with these numbers."""
        if len(self.firsts) == 1:
            only: Array = numbers * self.stride + self.firsts[0]
            return only
        run = np.searchsorted(self._offsets, numbers, "right") - 1
        positions: Array = self.firsts[run] + (numbers - self._offsets[run]) * self.stride
        return positions

    def inside(self, lows: Array, highs: Array) -> "Starts":
        """Those in the ranges, which are sorted and disjoint. A range may be empty or reversed."""
        begin, end, offsets = self.before(lows), self.before(highs), self._offsets
        first = np.searchsorted(offsets, begin, "right") - 1
        touched = (np.searchsorted(offsets, end) - first) * (end > begin)
        runs = ranges(first, touched)
        begin = np.maximum(np.repeat(begin, touched), offsets[runs])
        end = np.minimum(np.repeat(end, touched), offsets[runs + 1])
        return Starts(self.at(begin), end - begin, self.stride)

    def near(self, start: int, stop: int) -> "Starts":
        """Few runs, which hold all those from `start` to `stop`. Quicker than `inside`."""
        first, last = self.firsts.searchsorted((start + 1, stop))
        runs = slice(max(first - 1, 0), last)
        return Starts(self.firsts[runs].copy(), self.counts[runs].copy(), self.stride)

    def rows_covered(self, span: int) -> int:
        """By their windows, if those of two runs share no row."""
        return int(((self.counts - 1) * min(self.stride, span) + span).sum())
