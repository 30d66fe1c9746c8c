"""Where a model's outputs go, when they differ from its inputs in scale, margins or axes."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from feeds.core.errors import RecipeError
from feeds.order.windows import WHOLE, Axis, Grid, Rule
from feeds.windows.canvas import Pattern
from feeds.windows.sliding import SlidingWindow, integers

Scale = float | Sequence[float]


def scales_of(window: SlidingWindow, scale: Any, call: str, first: int = 0) -> list[Fraction]:
    """For each axis. One number counts for those from `first` on that are cut into more than 1."""
    given = _for_each_axis(window, scale, 1, first)
    if len(given) != len(window.size) or not all(
        isinstance(one, numbers.Real) and 0 < float(one) < math.inf for one in given
    ):
        raise RecipeError(
            f"{call}'s scale must be a number above 0, or one for each of the window's "
            f"{len(window.size)} axes, not {scale!r}."
        )
    scales = [Fraction(float(one)).limit_denominator(1 << 16) for one in given]
    for size, stride, factor in zip(window.size, window.stride, scales, strict=True):
        if size != WHOLE and ((size * factor) % 1 or (stride * factor) % 1 or not factor):
            raise RecipeError(
                f"{call}: at scale={scale!r}, the pieces of {window} would not lie on whole cells. "
                f"Use a size and a stride that are multiples of {factor.denominator}."
            )
    return scales


def scaled(pattern: Pattern, scales: Sequence[Fraction], call: str) -> Pattern:
    """It has as many pieces, in the same order."""
    axes = list(pattern.grid.axes)
    for at, (axis, factor) in enumerate(zip(pattern.grid.axes, scales, strict=True)):
        rule, length = axis.rule, axis.length * factor
        if rule.size == WHOLE:
            continue
        if rule.edge == "nopad" and length % 1:
            raise RecipeError(
                f'{call}: under edge="nopad" the last piece of shape {pattern.grid.shape} would '
                f"lie between cells at a scale of {factor}. Make each length a multiple of "
                f'{factor.denominator}, or use edge="mirror".'
            )
        rule = Rule(int(rule.size * factor), int(rule.stride * factor), rule.edge)
        axes[at] = Axis(rule, math.floor(length) if rule.edge == "drop" else math.ceil(length))
    return replace(pattern, grid=Grid(tuple(axes)))


def cropped(pattern: Pattern, window: SlidingWindow, margin: Any, call: str) -> Pattern:
    margins = integers(f"{call}'s margin", _for_each_axis(window, margin, 0, 0))
    sizes = [axis.rule.size for axis in pattern.grid.axes]
    pairs = zip(margins, sizes, strict=True)
    if len(margins) != len(sizes) or any(one and not 0 < 2 * one < size for one, size in pairs):
        raise RecipeError(
            f"{call}: margin={margin!r} must leave some of a piece of size {tuple(sizes)}. Give "
            "the cells that it lacks at each end: one number, or one for each axis."
        )
    if any(margins) and window.edge == "partial":
        raise RecipeError(f'{call}: a margin needs whole pieces. Use edge="mirror" or "nopad".')
    return replace(pattern, margins={at: one for at, one in enumerate(margins) if one})


def arranged(pattern: Pattern, axes: Sequence[int | None], length: int = 0) -> Pattern:
    """With these of its axes, which include all that are cut. None is a new one, of `length`."""
    new = Axis(Rule(WHOLE, 0, pattern.grid.axes[0].rule.edge), length)
    return replace(
        pattern,
        grid=Grid(tuple(new if old is None else pattern.grid.axes[old] for old in axes)),
        kept=tuple(at for at, old in enumerate(axes) if old is None or old in pattern.kept),
        margins={axes.index(old): margin for old, margin in pattern.margins.items()},
    )


def axes_for(pattern: Pattern, shape: Sequence[int]) -> list[int | None]:
    """The axes of an output that has a batch axis, and whose first piece has this shape.

    They are the window's if that fits. Else its classes follow the batch axis, or come last.
    """
    own: list[int | None] = list(range(len(pattern.grid.axes)))
    cuts = [at for at, axis in enumerate(pattern.grid.axes) if at and axis.rule.size != WHOLE]
    classes = [None] * (len(shape) - len(set(pattern.kept) & {0, *cuts}))
    for axes in (own, [0, *classes, *cuts], [0, *cuts, *classes]):
        one = arranged(pattern, axes)
        kept = [one.grid.axes[at] for at in one.kept]
        pairs = zip(kept, shape, strict=True)
        if len(kept) == len(shape) and all(not a.is_cut or a.piece_size(0) == n for a, n in pairs):
            return axes
    return own


def _for_each_axis(window: SlidingWindow, given: Any, others: int, first: int) -> list[Any]:
    if np.ndim(given):
        return list(given)
    return [given if size > 1 and at >= first else others for at, size in enumerate(window.size)]
