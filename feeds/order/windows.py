"""Where the pieces of a sliding window lie. Everything that cuts or stitches asks this module."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Literal

import numpy as np

from feeds.order.arrays import Array

Edge = Literal["drop", "partial", "constant", "mirror", "nopad"]
Box = tuple[tuple[int, int], ...]  # (start, stop) on each axis

EDGES = ("drop", "partial", "constant", "mirror", "nopad")
FILLED_EDGES = ("constant", "mirror")
WHOLE = -1


@dataclass(frozen=True)
class Rule:
    """How one axis is cut. The methods take many lengths at once, as rows may differ in size."""

    size: int
    stride: int
    edge: Edge

    def counts(self, lengths: Array) -> Array:
        if self.size == WHOLE:
            return np.ones_like(lengths)
        if self.edge == "drop":
            fitting: Array = np.maximum((lengths - self.size) // self.stride + 1, 0)
            return fitting
        to_reach_end = np.maximum(-((self.size - lengths) // self.stride), 0) + 1
        counts: Array = np.minimum(to_reach_end, -(-lengths // self.stride))
        return counts

    def starts(self, numbers: Array, lengths: Array | int) -> Array:
        if self.edge == "nopad" and self.size != WHOLE:
            inside: Array = np.minimum(numbers * self.stride, lengths - self.size)
            return inside
        return numbers * self.stride

    def sizes(self, starts: Array, lengths: Array | int) -> Array:
        """The cells of each piece, those that are filled in included."""
        if self.size == WHOLE:
            return lengths - starts
        if self.edge == "partial":
            inside: Array = np.minimum(self.size, lengths - starts)
            return inside
        return np.full_like(starts, self.size)

    def piece_size(self, length: int | None) -> int | None:
        """The size that all pieces have, or None if they may differ."""
        if self.size == WHOLE:
            return length
        if self.edge != "partial" or self.size == 1:
            return self.size
        if length is None:
            return None
        axis = Axis(self, length)
        last = length - axis.start(axis.count - 1) if axis.count else self.size
        return self.size if last >= self.size else last if axis.count == 1 else None

    @property
    def may_overlap(self) -> bool:
        """Whether two pieces share cells, for some length."""
        if self.size in (WHOLE, 1):
            return False
        if self.edge in ("mirror", "nopad"):  # the last piece reaches up to size - 1 cells back
            return self.stride < 2 * self.size - 1
        return self.stride < self.size


@dataclass(frozen=True)
class Axis:
    """A rule, applied to one length."""

    rule: Rule
    length: int

    @property
    def size(self) -> int:
        return self.length if self.rule.size == WHOLE else self.rule.size

    @cached_property
    def count(self) -> int:
        return int(self.rule.counts(np.array(self.length)))

    @property
    def is_cut(self) -> bool:
        return self.size != self.length

    def start(self, number: int) -> int:
        return int(self.rule.starts(np.array(number), self.length))

    @cached_property
    def starts(self) -> list[int]:
        starts: list[int] = self.rule.starts(np.arange(self.count), self.length).tolist()
        return starts

    def piece_size(self, start: int) -> int:
        return min(self.size, self.length - start) if self.rule.edge == "partial" else self.size

    def cells_needed(self, first: int, stop: int) -> tuple[int, int]:
        """The range of cells that pieces `first` to `stop` are made from."""
        low, end = self.start(first), self.start(stop - 1) + self.size
        if self.rule.edge == "mirror" and end > self.length:
            low = max(min(low, 2 * self.length - 1 - end), 0)
        return low, min(end, self.length)

    def pieces_touching(self, low: int, high: int) -> range:
        """The pieces that cover any cell from `low` up to `high`."""
        if self.rule.size == WHOLE:
            return range(1)
        first = max((low - self.size) // self.rule.stride + 1, 0)
        stop = min(-(-high // self.rule.stride), self.count)
        if self.count and self.start(self.count - 1) < high:
            stop = self.count  # "nopad" may have moved the last one here
        return range(first, stop)

    @property
    def reach(self) -> int:
        """How many places apart two pieces can be made from the same cell."""
        if self.count < 2:
            return 0
        last = self.count - 1
        behind_last = last - self.pieces_touching(*self.cells_needed(last, self.count)).start
        return min(max((self.size - 1) // self.rule.stride, behind_last), last)

    def numbers_at(self, starts: Array) -> Array:
        """The piece that starts at each place, or -1 where none does."""
        numbers = -(-starts // max(self.rule.stride, 1))
        exists = (starts >= 0) & (numbers < self.count)
        return np.where(exists & (self.rule.starts(numbers, self.length) == starts), numbers, -1)

    def cover(self, weights: Array, low: int, high: int) -> Array:
        """For each cell from `low` up to `high`, the weights of the pieces on it, added up."""
        touching = self.pieces_touching(low, high)
        starts = self.rule.starts(np.arange(touching.start, touching.stop), self.length) - low
        total = np.zeros(high - low + 2 * self.size)  # with room for pieces that stick out
        if len(starts) <= self.size:
            for start in (starts + self.size).tolist():
                total[start : start + self.size] += weights
        else:
            for cell in reversed(range(self.size)):  # the same order of additions
                total[starts + self.size + cell] += weights[cell]
        return total[self.size : self.size + high - low]


@dataclass(frozen=True)
class Grid:
    """The pieces of one array, numbered with the last axis fastest."""

    axes: tuple[Axis, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.length for axis in self.axes)

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(axis.count for axis in self.axes)

    @property
    def count(self) -> int:
        return math.prod(self.counts)

    def __iter__(self) -> Iterator[tuple[int, ...]]:
        """The origins, in order."""
        return product(*(axis.starts for axis in self.axes))

    def origins(self, numbers: Array) -> Array:
        """int64 (numbers, axes)."""
        if not len(numbers):
            return np.zeros((0, len(self.axes)), np.int64)
        return self.origins_of_places(np.unravel_index(numbers, self.counts))

    def origins_of_places(self, places: Sequence[Array]) -> Array:
        """The same from each piece's number along every axis."""
        pairs = zip(self.axes, places, strict=True)
        return np.stack([axis.rule.starts(place, axis.length) for axis, place in pairs], axis=1)

    def numbers_at(self, origins: Array) -> Array:
        """The piece at each origin, or -1 where there is none."""
        numbers = np.zeros(len(origins), np.int64)
        for axis, starts in zip(self.axes, origins.T, strict=True):
            along = axis.numbers_at(starts)
            numbers = np.where((numbers < 0) | (along < 0), -1, numbers * axis.count + along)
        return numbers

    def numbers_touching(self, box: Box) -> Array:
        """The pieces that cover any cell of the box, in order."""
        numbers = np.zeros(1, np.int64)
        for axis, span in zip(self.axes, box, strict=True):
            along = axis.pieces_touching(*span)
            numbers = (numbers[:, None] * axis.count + np.arange(along.start, along.stop)).ravel()
        return numbers


def piece_counts(rules: Sequence[Rule], shapes: Array) -> Array:
    """For arrays of these `shapes` (arrays, axes), the pieces along each axis."""
    return np.stack([rule.counts(shapes[:, a]) for a, rule in enumerate(rules)], axis=1)


def piece_origins(rules: Sequence[Rule], shapes: Array, numbers: Array) -> Array:
    """Where piece `numbers[i]` of an array of `shapes[i]` starts: (pieces, axes)."""
    origins = np.empty_like(shapes)
    for a, rule in reversed(list(enumerate(rules))):
        numbers, along = np.divmod(numbers, rule.counts(shapes[:, a]))
        origins[:, a] = rule.starts(along, shapes[:, a])
    return origins


def piece_ends(rules: Sequence[Rule], shapes: Array, origins: Array) -> Array:
    """Where the pieces at `origins` end: past the array, if they are filled."""
    sizes = [rule.sizes(origins[:, a], shapes[:, a]) for a, rule in enumerate(rules)]
    ends: Array = origins + np.stack(sizes, axis=1)
    return ends


def mirrored(cells: Array, lengths: Array | int) -> Array:
    """The cell inside the axis that each place shows, reflecting to and fro."""
    period = np.maximum(2 * (lengths - 1), 1)
    turned = cells % period
    inside: Array = np.minimum(turned, period - turned)
    return inside


def gaussian(size: int) -> Array:
    """A weight for each cell of a piece: 1 in the middle, with a deviation of an eighth of it."""
    weights: Array = np.exp(-0.5 * ((np.arange(size) - (size - 1) / 2) / (size / 8)) ** 2)
    return weights
