"""The window's rules as plain loops, and random cases to hold the real thing against them."""

import itertools
import time

import numpy as np
import tiledb
from hypothesis import strategies as st

from feeds import SlidingWindow

EDGES = ("drop", "partial", "constant", "mirror", "nopad")


def plain_starts(length, size, stride, edge):
    if size == -1:
        return [0]
    starts = []
    for start in range(0, length, stride):
        if start + size <= length or edge in ("partial", "constant", "mirror"):
            starts.append(start)
        elif edge == "nopad":
            starts.append(length - size)
        if start + size >= length:
            break
    return starts


def plain_pieces(x, window):
    """[(origin, piece)], cut from a copy that numpy has padded."""
    sizes = [n if size == -1 else size for n, size in zip(x.shape, window.size, strict=True)]
    padded, margins = x, [(0, size) for size in sizes]
    if window.edge == "constant":
        padded = np.pad(x, margins, constant_values=window.value)
    elif window.edge == "mirror" and x.size:
        padded = np.pad(x, margins, mode="reflect")
    rules = zip(x.shape, window.size, window.stride, strict=True)
    ones = tuple(axis for axis, size in enumerate(window.size) if size == 1 and window.squeeze)
    return [
        (origin, padded[box(origin, sizes)].squeeze(ones))
        for origin in itertools.product(*(plain_starts(*rule, window.edge) for rule in rules))
    ]


def box(origin, sizes):
    return tuple(slice(start, start + size) for start, size in zip(origin, sizes, strict=True))


def numbered(shape, dtype="int32"):
    """Every cell differs, and none is a window's value."""
    return np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype)


@st.composite
def windows(draw, rank, edges=EDGES):
    longest = {1: 9, 2: 6}.get(rank, 3)
    size = [draw(st.sampled_from([*range(longest, 0, -1), -1])) for _ in range(rank)]
    stride = [draw(st.integers(1, longest + 1)) for _ in range(rank)]
    edge = draw(st.sampled_from(edges))
    return SlidingWindow(size, stride, edge=edge, value=-7, squeeze=draw(st.booleans()))


@st.composite
def shapes(draw, window):
    """Mostly at least as large as the window, or most cases of a high rank would have no piece."""
    room = {1: 20, 2: 9}.get(len(window.size), 3)
    fits = window.edge == "nopad" or draw(st.integers(0, 3)) < 3
    least = [max(size, 1) if fits else 1 for size in window.size]
    return tuple(draw(st.integers(n, n + room)) for n in least)


@st.composite
def cases(draw, ranks=(1, 2, 3, 4, 5), edges=EDGES):
    window = draw(windows(draw(st.sampled_from(ranks)), edges))
    return window, draw(shapes(window))


def create_raster(uri, shape, tile, corner=None, room=0, **attributes):
    """An empty dense array. `attributes` gives each one's dtype, or the arguments of its Attr."""
    axes = zip(shape, tile, corner or [0] * len(shape), strict=True)
    dimensions = [
        tiledb.Dim(f"d{axis}", (at - room, at + n - 1 + room), min(extent, n), dtype="int64")
        for axis, (n, extent, at) in enumerate(axes)
    ]
    attrs = [
        tiledb.Attr(name, **(kind if isinstance(kind, dict) else {"dtype": kind}))
        for name, kind in attributes.items()
    ]
    tiledb.Array.create(str(uri), tiledb.ArraySchema(tiledb.Domain(*dimensions), attrs))
    return str(uri)


def write_box(uri, corner, **arrays):
    shape = next(iter(arrays.values())).shape
    with tiledb.open(uri, "w") as array:
        array[box(corner, shape[: len(corner)])] = arrays
    time.sleep(0.002)  # so that the write is in the past of whoever opens the array next


def write_raster(uri, tile, corner=None, room=0, **arrays):
    shape = next(iter(arrays.values())).shape
    dtypes = {name: values.dtype for name, values in arrays.items()}
    uri = create_raster(uri, shape, tile, corner, room, **dtypes)
    write_box(uri, corner or [0] * len(shape), **arrays)
    return uri


def read_raster(uri, config=None):
    with tiledb.open(str(uri), ctx=tiledb.Ctx(config) if config else None) as array:
        return array[:]["data"]
