"""Which cells boxes cover. Those of a dense array that no write covers read as fill values."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

NEVER_WRITTEN = "never written"

Bounds = tuple[tuple[Any, Any], ...]  # (first, last) for each dimension; times are integers
Run = tuple[int, int]  # the first and last of consecutive coordinates


def box_shape(box: Bounds) -> tuple[int, ...]:
    return tuple(last - first + 1 for first, last in box)


def bounds(boxes: Iterable[Bounds]) -> Bounds | None:
    axes = zip(*boxes, strict=True)
    return tuple((min(a for a, _ in axis), max(b for _, b in axis)) for axis in axes) or None


def merged(runs: Iterable[Run]) -> list[Run]:
    """The same coordinates as sorted runs that do not touch."""
    found: list[Run] = []
    for first, last in sorted(runs):
        if found and first <= found[-1][1] + 1:
            found[-1] = (found[-1][0], max(found[-1][1], last))
        else:
            found.append((first, last))
    return found


def length(runs: Iterable[Run]) -> int:
    return sum(last - first + 1 for first, last in runs)


def whole_rows(boxes: Sequence[Bounds], row: Bounds) -> list[Run]:
    """The coordinates of the first dimension at which `boxes` cover `row`, on the other ones."""
    whole = [box[0] for box in boxes if _contains(box[1:], row)]
    waiting = sorted((box for box in boxes if not _contains(box[1:], row)), reverse=True)
    borders = sorted({edge for box in waiting for edge in (box[0][0], box[0][1] + 1)})
    active: list[Bounds] = []
    for start, stop in pairwise(borders):
        while waiting and waiting[-1][0][0] <= start:
            active.append(waiting.pop())
        active = [box for box in active if box[0][1] >= start]
        if covers([box[1:] for box in active], row):
            whole.append((start, stop - 1))
    return merged(whole)


def covers(boxes: Sequence[Bounds], region: Bounds) -> bool:
    """Whether every cell of `region` lies in one of the boxes."""
    return any(_contains((run,), region[:1]) for run in whole_rows(boxes, region[1:]))


def _contains(outer: Bounds, inner: Bounds) -> bool:
    return all(a <= c and d <= b for (a, b), (c, d) in zip(outer, inner, strict=True))
