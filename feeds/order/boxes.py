"""Many boxes of cells at once. `lows` and `highs` are their starts and stops: (boxes, axes)."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from feeds.order.arrays import Array

USEFUL_SHARE = 0.8  # of the tiles in one read


def touching(lows: Array, highs: Array, regions: Array) -> Array:
    """Which boxes share a cell with any of the `regions`: (regions, axes, 2)."""
    return _meeting(lows, highs, regions, True)


def within(lows: Array, highs: Array, regions: Array) -> Array:
    """Which boxes have no cell outside the `regions`."""
    return ~_meeting(lows, highs, regions, False)


def neighbourhoods(lows: Array, highs: Array) -> Iterator[Array]:
    """The boxes, which count in tiles, in groups whose bounds hold few tiles that none needs."""
    waiting = [np.arange(len(lows))]
    while waiting:
        group = waiting.pop()
        corner = lows[group].min(axis=0)
        starts, stops = lows[group] - corner, highs[group] - corner
        axis = int(starts.max(axis=0).argmax())
        is_first = starts[:, axis] <= starts[:, axis].max() // 2
        if is_first.all() or _covered(starts, stops, stops.max(axis=0)).mean() >= USEFUL_SHARE:
            yield group
        else:
            waiting += [group[~is_first], group[is_first]]


def _meeting(lows: Array, highs: Array, regions: Array, inside: bool) -> Array:
    """Which boxes have a cell inside the regions, or else one outside."""
    low, high = lows.min(axis=0), highs.max(axis=0)
    regions = np.clip(regions, low[:, None], high[:, None])
    regions = regions[(np.diff(regions) > 0).all(axis=(1, 2))]
    if not len(regions):
        return np.full(len(lows), not inside)
    # Cut at every border of a region, the space is a few parts, each wholly inside or outside.
    borders = [np.union1d(regions[:, a], (low[a], high[a])) for a in range(len(low))]

    def parts(cells: Array) -> Array:
        return np.stack([np.searchsorted(b, c) for b, c in zip(borders, cells.T, strict=True)], 1)

    shape = np.array([len(edges) - 1 for edges in borders])
    wanted = _covered(parts(regions[..., 0]), parts(regions[..., 1]), shape) == inside
    before = _running(np.pad(wanted.astype(np.int64), (1, 0)))
    found = sum(sign * before[at] for sign, at in _corners(parts(lows + 1) - 1, parts(highs)))
    return np.asarray(found != 0)


def _covered(lows: Array, highs: Array, shape: Array) -> Array:
    steps = np.zeros(shape + 1, np.int64)
    for sign, at in _corners(lows, highs):
        np.add.at(steps, at, sign)
    return _running(steps)[tuple(map(slice, shape))] > 0


def _corners(lows: Array, highs: Array) -> Iterator[tuple[int, tuple[Array, ...]]]:
    """Each corner of the boxes as an index, with its sign in a sum by inclusion and exclusion."""
    for ends in product((0, 1), repeat=lows.shape[1]):
        yield (-1) ** sum(ends), tuple((lows, highs)[end][:, a] for a, end in enumerate(ends))


def _running(values: Array) -> Array:
    for axis in range(values.ndim):
        values = values.cumsum(axis)
    return values
