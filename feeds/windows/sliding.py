"""The window that users hold."""

import numbers
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from feeds.columns.exact import python_value
from feeds.core.errors import DataError, FeedWarning, RecipeError, flag, one_of
from feeds.order.arrays import Array
from feeds.order.windows import EDGES, FILLED_EDGES, WHOLE, Axis, Edge, Grid, Rule, mirrored
from feeds.windows import arrays
from feeds.windows.canvas import BLENDS, Blend, Canvas, Pattern

T = TypeVar("T")

ORIGIN = "window_origin"
MAX_CELLS = 2**62  # so that sums of places fit int64


@dataclass(frozen=True, init=False, repr=False)
class SlidingWindow:
    """Cuts an array or tensor into pieces, and puts pieces back together.

    `size` has an entry for each axis; -1 is the whole axis. `stride` is one number or one for each
    axis, by default the size. A piece that passes the end is left out (`edge="drop"`), cut short
    (`"partial"`), filled with `value` (`"constant"`), filled by reflection (`"mirror"`) or moved
    back inside (`"nopad"`). `squeeze` removes the axes whose size is 1.
    """

    size: tuple[int, ...]
    stride: tuple[int, ...]
    edge: Edge
    value: float
    squeeze: bool

    def __init__(
        self,
        size: int | Sequence[int],
        stride: int | Sequence[int] | None = None,
        *,
        edge: Edge = "drop",
        value: float = 0,
        squeeze: bool = False,
    ) -> None:
        sizes = integers("SlidingWindow's size", size)
        one_of("SlidingWindow's edge", edge, EDGES)
        squeeze = flag("SlidingWindow's squeeze", squeeze)
        number = python_value(value)
        if not isinstance(number, int | float):
            raise RecipeError(f"SlidingWindow's value must be a number, not {value!r}.")
        vars(self).update(
            size=sizes, stride=_strides(sizes, stride), edge=edge, value=number, squeeze=squeeze
        )

    def slice(self, x: T) -> list[T]:
        """The pieces, last axis fastest. Those that lie inside `x` are views of it."""
        return list(pieces_of(self, arrays.as_numbers(x, "slice's input")))

    def origins(self, shape: Sequence[int]) -> Array:
        """Where the pieces of an array of this shape start: int64 (pieces, axes)."""
        grid = grid_of(self, shape, "origins")
        return grid.origins(np.arange(grid.count))

    def unslice(self, pieces: Iterable[Any], shape: Sequence[int], *, blend: Blend = "avg") -> Any:
        """Puts pieces, in the order of `slice`, back into an array of `shape`.

        Axes that are not cut are as long as the pieces have them. Where pieces overlap they are
        added (`"sum"`), averaged (`"avg"`) or averaged with more weight at their middle
        (`"gaussian"`). Cells that no piece covers get `value`, with a warning.
        """
        pattern = pattern_of(self, shape, blend, "unslice")
        pieces = list(pieces)  # one unbind, where indexing a tensor would make a slow backward
        if len(pieces) != pattern.grid.count:
            raise DataError(
                f"unslice got {len(pieces)} pieces, but {self} cuts shape {pattern.grid.shape} "
                f"into {pattern.grid.count}. Pass every piece, and the shape that was sliced."
            )
        warn_of_gaps(self, pattern, "unslice")
        canvas = Canvas(pattern)
        for piece, origin in zip(pieces, pattern.grid, strict=True):
            canvas.add(piece, origin)
        return canvas.finish()

    def __repr__(self) -> str:
        options = f", value={self.value!r}" if self.value else ""
        options += ", squeeze=True" if self.squeeze else ""
        return f"SlidingWindow({self.size}, {self.stride}, edge={self.edge!r}{options})"


def require_window(window: object, call: str) -> SlidingWindow:
    if not isinstance(window, SlidingWindow):
        raise RecipeError(
            f"{call} takes a window such as feeds.SlidingWindow((64, 64)), not {window!r}."
        )
    return window


def rules_of(window: SlidingWindow) -> tuple[Rule, ...]:
    return tuple(Rule(*pair, window.edge) for pair in zip(window.size, window.stride, strict=True))


def kept_axes(window: SlidingWindow) -> list[int]:
    """The axes that a piece has."""
    return [axis for axis, size in enumerate(window.size) if size != 1 or not window.squeeze]


def cut_axes(window: SlidingWindow) -> list[int]:
    return [axis for axis, size in enumerate(window.size) if size != WHOLE]


def for_rank(window: SlidingWindow, rank: int) -> SlidingWindow:
    """The same cuts for an array with other whole axes, such as an image's mask.

    Further axes are its last. If it has fewer, it lacks the window's first whole ones.
    """
    rules = list(zip(window.size, window.stride, strict=True))
    while len(rules) > max(rank, 1) and (WHOLE, 0) in rules:
        rules.remove((WHOLE, 0))
    size, stride = zip(*rules, *[(WHOLE, 0)] * (rank - len(rules)), strict=True)
    return SlidingWindow(size, stride, edge=window.edge, value=window.value, squeeze=window.squeeze)


def own_origins(origins: Array, window: SlidingWindow, own: SlidingWindow) -> Array:
    """The window's origins, on the axes of one that `for_rank` made of it."""
    if own.size == window.size:
        return origins
    moved = np.zeros((len(origins), len(own.size)), np.int64)
    moved[:, cut_axes(own)] = origins[:, cut_axes(window)]
    return moved


def placement(window: SlidingWindow) -> str:
    """What decides where the pieces lie. States hold this text, so it must never change."""
    return f"size={window.size}, stride={window.stride}, edge={window.edge!r}"


def check_fit(window: SlidingWindow, shape: Sequence[int | None], subject: str) -> None:
    """Refuses a shape that the window cannot cut. None is a length that is not known yet."""
    if len(shape) != len(window.size):
        raise RecipeError(
            f"{subject} has {len(shape)} axes, {tuple(shape)}, but the window has "
            f"{len(window.size)}, {window.size}. Give a size for every axis; -1 keeps one whole."
        )
    pairs = zip(shape, window.size, strict=True)
    if window.edge == "nopad" and any(n is not None and n < size for n, size in pairs):
        raise RecipeError(too_small(window, shape, subject))


def too_small(window: SlidingWindow, shape: Sequence[int | None], subject: str) -> str:
    return (
        f"{subject} has shape {tuple(shape)}, so a window of {window.size} cannot be moved "
        'inside it. Use a smaller window, or edge="constant", "mirror" or "partial".'
    )


def grid_of(window: SlidingWindow, shape: Sequence[int], subject: str) -> Grid:
    lengths = integers(f"{subject}: the shape", shape)
    check_fit(window, lengths, f"{subject}: the array")
    if any(length < min(size, 0) for length, size in zip(lengths, window.size, strict=True)):
        raise RecipeError(f"{subject}: shape {lengths} has a negative length.")
    grid = Grid(tuple(Axis(r, max(n, 0)) for r, n in zip(rules_of(window), lengths, strict=True)))
    if grid.count > MAX_CELLS:
        raise RecipeError(f"{subject}: {window} cuts {lengths} into more than 2**62 pieces.")
    return grid


def pattern_of(window: SlidingWindow, shape: Sequence[int], blend: Blend, call: str) -> Pattern:
    one_of(f"{call}'s blend", blend, BLENDS)
    return Pattern(grid_of(window, shape, call), tuple(kept_axes(window)), blend, window.value)


def warn_of_gaps(window: SlidingWindow, pattern: Pattern, call: str) -> None:
    """For the caller of the function that calls this."""
    if not (share := pattern.uncovered_share()):
        return
    remedies = []
    rules = [(a.rule, 2 * pattern.margin(at)) for at, a in enumerate(pattern.grid.axes)]
    if any(0 < rule.size - lost < rule.stride for rule, lost in rules):
        remedies.append(
            "a stride of at most the size" + " within the margins" * bool(pattern.margins)
        )
    if window.edge == "drop":
        remedies.append('edge="nopad", "mirror", "constant" or "partial"')
    if pattern.margins:
        remedies.append("an input that is padded by the margin")
    warnings.warn(
        f"{call}: {window} does not cover {100 * share:.3g}% of shape {pattern.grid.shape}, and "
        f"those cells become {window.value!r}. To cover all, cut and stitch with "
        f"{' and '.join(remedies)}.",
        FeedWarning,
        stacklevel=3,
    )


def pieces_of(window: SlidingWindow, x: Any, subject: str = "slice") -> Iterator[Any]:
    """What `slice` gives, one piece at a time."""
    grid = grid_of(window, x.shape, subject)
    if window.edge == "constant":
        arrays.fill_value(window.value, arrays.dtype_name(x), f"{subject}: the array")
    pieces = _cut(x, grid.axes, window.value)
    kept = kept_axes(window)
    if len(kept) == len(grid.axes):
        return pieces
    return (piece.reshape([piece.shape[axis] for axis in kept]) for piece in pieces)


def integers(what: str, given: Any) -> tuple[int, ...]:
    """One integer or several, as a tuple."""
    plain = given.tolist() if hasattr(given, "tolist") else given
    values: tuple[Any, ...] = tuple(plain) if isinstance(plain, Iterable) else (plain,)
    if not values or any(type(v) is bool or not isinstance(v, numbers.Integral) for v in values):
        raise RecipeError(f"{what} must be whole numbers, one for each axis, not {given!r}.")
    if any(abs(int(value)) > MAX_CELLS for value in values):
        raise RecipeError(f"{what} must stay below 2**62, unlike {given!r}.")
    return tuple(map(int, values))


def _strides(sizes: tuple[int, ...], stride: int | Sequence[int] | None) -> tuple[int, ...]:
    strides = sizes if stride is None else integers("SlidingWindow's stride", stride)
    if stride is not None and np.ndim(stride) == 0:
        strides *= len(sizes)
    given = f"SlidingWindow got size {sizes} and stride {strides}"
    if len(strides) != len(sizes):
        raise RecipeError(f"{given}. Give one stride, or one for each of the {len(sizes)} axes.")
    if any(size < 1 and size != WHOLE for size in sizes):
        raise RecipeError(f"{given}. A size is at least 1, or -1 for the whole axis.")
    pairs = list(zip(sizes, strides, strict=True))
    if any(step < (WHOLE if size == WHOLE else 1) for size, step in pairs):
        raise RecipeError(f"{given}. A stride is at least 1, or 0 where the size is -1.")
    return tuple(0 if size == WHOLE else step for size, step in pairs)


def _cut(x: Any, axes: Sequence[Axis], value: float, at: int = 0) -> Iterator[Any]:
    # Axis by axis: only edge strips are copied, and a piece's gradient is as large as its strip.
    if at == len(axes):
        yield x
        return
    axis = axes[at]
    for start in axis.starts:
        strip = x[arrays.along(at, slice(start, start + axis.size))] if axis.is_cut else x
        if axis.rule.edge in FILLED_EDGES and start + axis.size > axis.length:
            beyond = _beyond_end(x, at, np.arange(axis.length, start + axis.size), axis, value)
            strip = arrays.library(x).concatenate([strip, beyond], at)
        yield from _cut(strip, axes, value, at + 1)


def _beyond_end(x: Any, at: int, places: Array, axis: Axis, value: float) -> Any:
    if axis.rule.edge == "mirror":
        return x[arrays.along(at, arrays.like(mirrored(places, axis.length), x))]
    shape = (*x.shape[:at], len(places), *x.shape[at + 1 :])
    fill = arrays.fill_value(value, arrays.dtype_name(x), "the array")
    return arrays.library(x).full(shape, fill, dtype=x.dtype, device=x.device)
