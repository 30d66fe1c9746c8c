"""Blending pieces into an array, or into one box of it."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, Literal

import numpy as np

from feeds.core.errors import DataError, FeedWarning
from feeds.order.arrays import Array
from feeds.order.windows import WHOLE, Axis, Box, Grid, gaussian
from feeds.windows import arrays

Blend = Literal["sum", "avg", "gaussian"]
BLENDS = ("sum", "avg", "gaussian")


@dataclass(frozen=True)
class Pattern:
    """Where pieces go, and how they are blended."""

    grid: Grid
    kept: tuple[int, ...]  # the axes that a piece has; the others were squeezed
    blend: Blend
    value: float
    margins: Mapping[int, int] = field(default_factory=dict)  # by axis: what a piece's ends lack

    def fitted_to(self, shape: Sequence[int]) -> "Pattern":
        """With the axes that are not cut as long as in a piece of this shape."""
        axes = list(self.grid.axes)
        for at, length in zip(self.kept, shape, strict=False):
            if not axes[at].is_cut and at not in self.margins:
                axes[at] = Axis(replace(axes[at].rule, size=WHOLE, stride=0), length)
        return replace(self, grid=Grid(tuple(axes)))

    def piece_shape(self, origin: Sequence[int]) -> list[int]:
        """With the squeezed axes."""
        pairs = enumerate(zip(self.grid.axes, origin, strict=True))
        return [axis.piece_size(start) - 2 * self.margin(at) for at, (axis, start) in pairs]

    def margin(self, axis: int) -> int:
        return self.margins.get(axis, 0)

    def unsqueezed(self, piece: Any, origin: Sequence[int]) -> Any:
        shape = self.piece_shape(origin)
        expected = tuple(shape[axis] for axis in self.kept)
        if piece.shape != expected:
            raise DataError(
                f"the piece at {tuple(origin)} has shape {tuple(piece.shape)}, not {expected}. "
                "Pieces keep the window's axes, and its size on those that it cuts; on the others "
                "they agree with each other. A Stitcher takes others with channels=, scale= or "
                "margin=, and Sliced with scale=."
            )
        return piece if len(expected) == len(shape) else piece.reshape(shape)

    def uncovered_share(self) -> float:
        """How much of the cells no piece lies on."""
        axes = [(axis, self.margin(at)) for at, axis in enumerate(self.grid.axes) if axis.length]
        return 1 - math.prod(_covered(axis, margin) / axis.length for axis, margin in axes)

    def result_dtype(self, dtype: str) -> str:
        if not arrays.is_whole(dtype):
            return dtype
        if self.blend == "sum":
            return "int64" if dtype == "bool" else dtype
        return np.promote_types(dtype, np.float32).name

    def total_dtype(self, dtype: str) -> str:
        """The type in which pieces are added up, wide enough that they do not overflow."""
        result = self.result_dtype(dtype)
        if arrays.is_whole(result):
            return "int64"
        return result if result.startswith(("float64", "float128", "complex")) else "float32"

    def weights(self, at: int) -> Array:
        """Of the cells of a piece along an axis, its margins included."""
        axis, margin = self.grid.axes[at], self.margin(at)
        inner = gaussian if self.blend == "gaussian" and axis.reach else np.ones
        return np.pad(inner(axis.size - 2 * margin), margin)


class Canvas:
    """The weighted sum of the pieces so far. The first piece sets the library, device and dtype.

    A cell's weight is a product of one factor for each axis, so no array of weights is kept.
    """

    def __init__(self, pattern: Pattern, box: Box | None = None, dtype: str = "float32") -> None:
        """`dtype` is that of the pieces, for a box that none of them covers."""
        self._pattern = pattern
        self._is_whole = box is None
        self._box = box or tuple((0, length) for length in pattern.grid.shape)
        self._total: Any = None
        self._weights: Any = None
        self._dtype = dtype

    def add(self, piece: Any, origin: Sequence[int]) -> None:
        piece = arrays.as_numbers(piece, "a piece")
        if self._total is None:
            self._begin(piece, origin)
        piece = self._pattern.unsqueezed(piece, origin)
        require_dtype(arrays.dtype_name(piece), self._dtype, origin)
        target, source = [], []
        if self._pattern.margins:
            origin = [start + self._pattern.margin(at) for at, start in enumerate(origin)]
        for start, size, (low, high) in zip(origin, piece.shape, self._box, strict=True):
            first, stop = max(start, low), min(start + size, high)
            if first >= stop and self._pattern.margins:  # only its margin lies in the box
                return
            target.append(slice(first - low, stop - low))
            source.append(slice(first - start, stop - start))
        self._accumulate(arrays.like(piece, self._total), tuple(source), tuple(target))

    def finish(self) -> Any:
        """The blended array. It takes over the memory of the sum, so call it once."""
        pattern, total = self._pattern, self._total
        dtype = pattern.result_dtype(self._dtype)
        if total is None:
            value = arrays.fill_value(pattern.value, dtype, "the stitched array")
            return np.full([high - low for low, high in self._box], value, dtype)
        for at, (axis, span) in enumerate(zip(pattern.grid.axes, self._box, strict=True)):
            if axis.reach and pattern.blend != "sum":
                cover = axis.cover(pattern.weights(at), *span)
                total /= self._factor(np.where(cover > 0, cover, 1), at)
        _check_range(total, dtype)
        return arrays.as_dtype(self._filled(total, dtype), dtype)

    def _begin(self, piece: Any, origin: Sequence[int]) -> None:
        pattern = self._pattern.fitted_to(piece.shape)
        pattern.unsqueezed(piece, origin)  # a refused piece leaves no trace
        self._pattern, self._dtype = pattern, arrays.dtype_name(piece)
        if self._is_whole:
            self._box = tuple((0, length) for length in pattern.grid.shape)
        shape = tuple(high - low for low, high in self._box)
        self._total = arrays.zeros(shape, pattern.total_dtype(self._dtype), piece)
        if pattern.blend == "gaussian" and any(axis.reach for axis in pattern.grid.axes):
            # `add` indexes these without the margins.
            inner = [np.trim_zeros(pattern.weights(at)) for at in range(len(shape))]
            axes = enumerate(pattern.grid.axes)
            factors = [self._factor(inner[at], at) for at, axis in axes if axis.reach]
            weights = reduce(lambda product, factor: product * factor, factors)
            self._weights = arrays.library(piece).broadcast_to(weights, list(map(len, inner)))

    def _accumulate(self, piece: Any, source: tuple[slice, ...], target: tuple[slice, ...]) -> None:
        total = self._total
        cells = arrays.as_dtype(piece[source], arrays.dtype_name(total))
        weights = None if self._weights is None else self._weights[source]
        if self._dtype in ("int64", "uint64"):
            self._check_wide(total[target], cells)
        if getattr(cells, "requires_grad", False):
            # The backward of adding into a view would copy the whole canvas for every piece.
            ranges = np.ix_(*(np.arange(span.start, span.stop) for span in target))
            places = [arrays.like(at, total) for at in ranges]
            total.index_put_(places, cells if weights is None else cells * weights, accumulate=True)
        elif weights is not None and arrays.is_tensor(total):
            total[target].addcmul_(cells, weights)
        else:
            view = total[target]
            view += cells if weights is None else cells * weights

    def _check_wide(self, total: Any, cells: Any) -> None:
        if self._pattern.blend == "sum":
            _check_sum(total, cells, self._dtype)
        elif (abs(cells) >= 2**53).any():
            warnings.warn(
                f"Averaging {self._dtype} pieces gives float64, which rounds values from 2**53 on. "
                'To keep ids exact, use blend="sum" with windows that do not overlap.',
                FeedWarning,
                stacklevel=1,
            )

    def _factor(self, values: Array, axis: int) -> Any:
        """One number for each cell of an axis, ready to broadcast."""
        shaped = values.reshape(-1, *[1] * (len(self._box) - axis - 1))
        return arrays.like(shaped.astype(arrays.dtype_name(self._total)), self._total)

    def _filled(self, total: Any, dtype: str) -> Any:
        for at, (axis, span) in enumerate(zip(self._pattern.grid.axes, self._box, strict=True)):
            may_lack = axis.is_cut or at in self._pattern.margins
            if may_lack and not (cover := axis.cover(self._pattern.weights(at), *span)).all():
                value = arrays.fill_value(self._pattern.value, dtype, "the stitched array")
                bits = value - 2**64 if dtype == "uint64" and value >= 2**63 else value
                total[arrays.along(at, arrays.like(np.flatnonzero(cover == 0), total))] = bits
        return total


def _covered(axis: Axis, margin: int) -> int:
    if not axis.count:
        return 0
    size, length, last = axis.size - 2 * margin, axis.length - margin, axis.start(axis.count - 1)
    cells = max(min(size, length - last), 0)
    if axis.count > 1:  # "nopad" may have moved the last piece closer
        cells += min(size, last - axis.start(axis.count - 2))
        cells += (axis.count - 2) * min(size, axis.rule.stride)
    return cells


def _check_sum(total: Any, cells: Any, dtype: str) -> None:
    """Both are int64, which also holds the bits of uint64. No wider type could show the excess."""
    after = total + cells
    if dtype == "uint64":
        wraps = (total & cells) | ((total | cells) & ~after)  # the carry out of each bit
    else:
        wraps = (total ^ after) & (cells ^ after)
    if (wraps < 0).any():
        raise DataError(
            f"the pieces add up to more than {dtype} can hold. Cast them to float64, or use "
            'blend="avg".'
        )


def require_dtype(dtype: str, first: str, origin: Sequence[int]) -> None:
    if dtype != first:
        raise DataError(
            f"the piece at {tuple(origin)} is {dtype}, but the first was {first}. Give all pieces "
            "one dtype."
        )


def _check_range(total: Any, dtype: str) -> None:
    if not arrays.is_whole(dtype) or dtype.endswith("64") or 0 in total.shape:
        return
    for value in (int(total.min()), int(total.max())):
        if not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
            raise DataError(
                f"the pieces add up to {value}, which {dtype} cannot hold. Cast them to a wider "
                'type, or use blend="avg".'
            )
