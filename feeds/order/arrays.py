"""The type of an array, and runs of items given by their lengths."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def offsets_of(lengths: Array) -> Array:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: Array, lengths: Array) -> Array:
    """`arange(start, start + length)` for each pair, joined."""
    offsets = offsets_of(lengths)
    joined: Array = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
    return joined
