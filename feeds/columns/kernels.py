"""Compiled loops for large shuffles and batches. Each gives exactly what numpy would."""

import math
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np

from feeds.columns.intrinsics import (
    CACHE_LINE,
    TILE,
    copy,
    fence,
    fetch,
    fetch_far,
    kernel,
    pointer,
    stream,
    transpose_tile,
)
from feeds.core.lazy import without_collections
from feeds.order.arrays import Array
from feeds.order.merging import Merge

BLOCK_BYTES = 16 << 10  # half of a first-level cache
MIN_BLOCK_ROWS, MAX_BLOCK_ROWS = 32, 128
RUNS_AHEAD = 2  # whose cells are fetched meanwhile
PAGES_AHEAD = 8  # runs whose ends are touched, since the object store's pages are small
NARROW_ROWS_AHEAD = 24
PLACES_AHEAD = 48
DRAWS_AT_ONCE = 1 << 14

can_compile = not numba.config.DISABLE_JIT  # until it has failed
_compiled: set[tuple[object, ...]] = set()


def permutation(count: int, bits: np.random.PCG64) -> Array:
    """`np.random.RandomState(bits).permutation(count)`, for a count below 2**31."""
    order, last = np.arange(count, dtype=np.int32), count - 1
    if not _compiles(_swap_down, order, 0, 0, np.empty(0, "<u4")):
        return np.random.RandomState(bits).permutation(count)
    while last > 0:
        raw = bits.random_raw(min(last, DRAWS_AT_ONCE))
        draws = raw.astype("<u8", copy=False).view("<u4")  # low halves first
        last = _swap_down(order, last, (1 << last.bit_length()) - 1, draws)
    return order.astype(np.int64)


def scatter_layers(out: Array, destinations: Array, layers: Sequence[Array]) -> None:
    """`out[destinations] = np.stack(layers, -1)`, for contiguous arrays and layers of one axis."""
    addresses = np.array([layer.ctypes.data for layer in layers], np.int64)
    bits = out.view(f"u{out.itemsize}")
    rows = min(max(BLOCK_BYTES // (len(layers) * out.itemsize), MIN_BLOCK_ROWS), MAX_BLOCK_ROWS)
    block = np.empty((rows - rows % TILE, max(len(layers), TILE)), bits.dtype)
    addresses = np.resize(addresses, block.shape[1])  # a tile's spare columns repeat the first
    done = len(destinations) - len(destinations) % TILE
    if not _runs(_scatter, bits, destinations[:done], addresses, block):
        done = 0
    if done < len(destinations):
        out[destinations[done:]] = np.stack([layer[done:] for layer in layers], -1)


def scatter_rows(out: Array, destinations: Array, values: Array) -> bool:
    """`out[destinations] = values`, for contiguous arrays of one type.

    False if it could not be compiled.
    """
    word = np.dtype(f"u{math.gcd(out[:1].nbytes, 8)}")
    words = out.reshape(len(out), -1).view(word)
    return _runs(_scatter_rows, words, destinations, values.ctypes.data)


def follow(turns: Array, firsts: Array, step: int) -> Array | None:
    """Each turn of part j gets the next of `firsts[j]`, `firsts[j] + step`, and so on."""
    out = np.empty(len(turns), np.int64)
    return out if _runs(_follow, out, turns, firsts.astype(np.int64), step) else None


def merge_cells(out: Array, turns: Array, firsts: Array) -> bool:
    """Each turn of part j gets its next number from address `firsts[j]` on.

    False as for `scatter_rows`.
    """
    return _runs(_merge_cells, out.view(f"u{out.itemsize}"), turns, firsts.astype(np.int64))


def write_runs(out: Array, addresses: Array, sizes: Array, padding: Array, pads_left: bool) -> bool:
    """Row j gets the `sizes[j]` bytes at `addresses[j]`; the rest is from `padding`, a whole row.

    False as for `scatter_rows`.
    """
    arguments = (out.ctypes.data, addresses, sizes, padding.ctypes.data, padding.nbytes, pads_left)
    return _runs(_write_runs, *arguments)


def convert_rows(out: Array, addresses: Array, dtype: np.dtype) -> bool:
    """Row j of a matrix gets the cells of `dtype` at `addresses[j]`. False likewise."""
    block = np.empty((max(BLOCK_BYTES // out[0].nbytes, 1), out.shape[1]), out.dtype)
    return _runs(_convert_rows, out.ctypes.data, addresses, np.empty(0, dtype), block)


def turns(merge: Merge, firsts: Array, stops: Array) -> Array:
    """`merge.turns(firsts, stops)`."""
    low, rotations = merge.rotations_between(firsts, stops)
    sizes, shift = merge.sizes.astype(np.int64), merge.ticks.bit_length()
    before, rests = np.divmod(2 * sizes * low + merge.ticks - 1, 1 << shift)
    out = np.empty(len(rotations) * len(sizes) + 1, np.min_scalar_type(len(sizes)))
    if not _runs(_take_turns, out, 2 * sizes, rests, rotations, shift):
        return merge.turns(firsts, stops)
    skipped = int(before.sum())
    return out[int(firsts.sum()) - skipped : int(stops.sum()) - skipped]


def _runs(loop: Any, *arguments: object) -> bool:
    if is_compiled := _compiles(loop, *arguments):
        loop(*arguments)
    return is_compiled


def _compiles(loop: Any, *arguments: object) -> bool:
    """For arguments of these types. After a failure, `compiled` offers no kernel again."""
    global can_compile
    if (known := (loop, *map(_kind, arguments))) not in _compiled:
        try:
            with without_collections():
                loop.compile(tuple(map(numba.typeof, arguments)))
            _compiled.add(known)
        except Exception:
            can_compile = False
    return can_compile


def _kind(argument: object) -> object:
    """What numba's type goes by. Asking for that takes as long as a small loop."""
    if isinstance(argument, np.ndarray):
        return argument.dtype, argument.ndim, argument.flags.c_contiguous, argument.flags.writeable
    return type(argument)


@kernel
def _swap_down(order: Array, last: int, mask: int, draws: Array) -> int:
    """Fisher and Yates until the draws run out. It first moves those that it takes to the front."""
    first = last
    for draw in draws:
        other = draw & mask
        draws[numba.uintp(first - last)] = other
        last -= other <= last  # a branch here would often be guessed wrong
        if last <= mask >> 1:
            mask >>= 1
            if not last:
                break
    for turn in range(first - last):
        here, there = numba.uintp(first - turn), numba.uintp(draws[numba.uintp(turn)])
        order[here], order[there] = order[there], order[here]
    return last


@kernel
def _scatter(out: Any, destinations: Array, addresses: Array, block: Any) -> None:
    """Interleaves a block of rows, tile by tile, while the places that they go to are fetched.

    Row by row, it would read from all layers at once, and they would evict each other.
    """
    first, width, item = out.ctypes.data, out.strides[0], out.itemsize
    bands = -(-len(addresses) // TILE)
    each = -(-TILE // bands)  # places are fetched with a tile
    for start in range(0, len(destinations), len(block)):
        places, fetched = destinations[start : start + len(block)], 0
        for band in range(bands):
            column = min(band * TILE, len(addresses) - TILE)
            for row in range(0, len(places), TILE):
                due = min(fetched + each, len(places))
                for early in range(fetched, due):
                    fetch(first + places[numba.uintp(early)] * width, width)
                fetched = due
                ahead = (start + len(block) + row) * item
                for layer in range(0 if row * item % CACHE_LINE else TILE):
                    fetch(addresses[numba.uintp(column + layer)] + ahead, 1)
                transpose_tile(block, row, column, addresses, start + row)
        for row, place in enumerate(places):
            copy(first + place * width, block.ctypes.data + row * block.strides[0], width)


@kernel
def _scatter_rows(out: Any, destinations: Array, address: int) -> None:
    count, width = len(destinations), out.shape[1]
    values = numba.carray(pointer(address), (count, width), out.dtype)
    first, nbytes = out.ctypes.data, out.strides[0]
    for row, place in enumerate(destinations):
        ahead = destinations[numba.uintp(min(row + PLACES_AHEAD, count - 1))]
        fetch_far(first + ahead * nbytes, nbytes)
        if width == 1:
            out[numba.uintp(place), 0] = values[numba.uintp(row), 0]
        else:
            copy(first + place * nbytes, address + row * nbytes, nbytes)


@kernel
def _follow(out: Array, turns: Array, cursors: Array, step: int) -> None:
    for row, part in enumerate(turns):
        out[numba.uintp(row)] = cursors[part]
        cursors[part] += step


@kernel
def _merge_cells(out: Any, turns: Array, cursors: Array) -> None:
    for row, part in enumerate(turns):
        out[numba.uintp(row)] = numba.carray(pointer(cursors[part]), 1, out.dtype)[0]
        cursors[part] += out.itemsize


@kernel
def _write_runs(
    out: int, addresses: Array, sizes: Array, padding: int, width: int, pads_left: bool
) -> None:
    for row, size in enumerate(sizes):
        ahead, first = min(row + RUNS_AHEAD, len(sizes) - 1), out + row * width
        far = min(row + PAGES_AHEAD, len(sizes) - 1)
        fetch(addresses[far], 1)
        fetch(addresses[far] + sizes[far] - 1, 1)
        own, rest = (first + width - size, first) if pads_left else (first, first + size)
        stream(own, addresses[row], size, addresses[ahead])
        if size < width:
            stream(rest, padding, width - size, padding)
    fence()


@kernel
def _convert_rows(out: int, addresses: Array, like: Any, block: Any) -> None:
    width, last = block.shape[1], len(addresses) - 1
    for start in range(0, len(addresses), len(block)):
        rows = min(len(block), len(addresses) - start)
        for row in range(rows):
            fetch(addresses[min(start + row + NARROW_ROWS_AHEAD, last)], width * like.itemsize)
            cells = numba.carray(pointer(addresses[start + row]), width, like.dtype)
            for cell in range(width):
                block[numba.uintp(row), numba.uintp(cell)] = cells[numba.uintp(cell)]
        first = block.ctypes.data
        stream(out + start * block.strides[0], first, rows * block.strides[0], first)
    fence()


@kernel
def _take_turns(out: Array, gains: Array, rests: Array, rotations: Array, shift: int) -> None:
    """A pool has a row in each tick in which its rest overflows, as `merging` counts them."""
    pools, mask, place = len(gains), (1 << shift) - 1, 0
    for rotation in rotations:
        for turn in range(pools):
            pool = numba.uintp(turn - rotation + pools * (turn < rotation))
            reached = rests[pool] + gains[pool]
            rests[pool], out[numba.uintp(place)] = reached & mask, pool
            place += reached >> shift
