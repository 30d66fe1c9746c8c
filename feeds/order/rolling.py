"""Where windows over consecutive rows start. `groups` holds the groups' bounds, (groups + 1,)."""

import numpy as np

from feeds.order.arrays import Array


def windows_per_group(groups: Array, span: int, stride: int) -> Array:
    counts: Array = np.maximum((np.diff(groups) - span) // stride + 1, 0)
    return counts


def windows_before(positions: Array, groups: Array, span: int, stride: int) -> Array:
    """How many windows start before each position."""
    counts = np.append(windows_per_group(groups, span, stride), 0)
    group = np.searchsorted(groups, positions, "right") - 1
    inside = np.minimum(-((groups[group] - positions) // stride), counts[group])
    before: Array = (np.cumsum(counts) - counts)[group] + inside
    return before


def window_starts(numbers: Array, groups: Array, span: int, stride: int) -> Array:
    """The first row of each window, given by its number among all windows."""
    if len(groups) == 2:
        only: Array = numbers * stride + groups[0]
        return only
    ends = np.cumsum(counts := windows_per_group(groups, span, stride))
    group = np.searchsorted(ends, numbers, "right")
    starts: Array = groups[group] + (numbers - (ends - counts)[group]) * stride
    return starts


def rows_in_no_window(groups: Array, span: int, stride: int) -> int:
    counts = windows_per_group(groups, span, stride)
    covered = np.where(counts > 0, (counts - 1) * min(stride, span) + span, 0)
    return int(groups[-1] - groups[0] - covered.sum())
