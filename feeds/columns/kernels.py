"""Compiled loops for large shuffles. Each gives exactly what its numpy counterpart does."""

from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from feeds.order.arrays import Array

CACHE_LINE = 64
BLOCK_BYTES = 16 << 10  # half of a first-level cache
MIN_BLOCK_ROWS, MAX_BLOCK_ROWS = 32, 128

can_compile = not numba.config.DISABLE_JIT  # until it has failed

_Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
_compile: _Decorator = numba.njit(nogil=True)
_intrinsic: _Decorator = intrinsic


def permutation(count: int, bits: np.random.PCG64) -> Array:
    """`np.random.RandomState(bits).permutation(count)`, for a count below 2**31."""
    order, last = np.arange(count, dtype=np.int32), count - 1
    if not _compiles(_swap_down, order, 0, 0, np.empty(0, "<u4")):
        return np.random.RandomState(bits).permutation(count)
    while last > 0:
        draws = bits.random_raw(last).astype("<u8", copy=False).view("<u4")  # low halves first
        last = _swap_down(order, last, (1 << last.bit_length()) - 1, draws)
    return order.astype(np.int64)


def scatter_layers(out: Array, destinations: Array, layers: Sequence[Array]) -> None:
    """`out[destinations] = np.stack(layers, -1)`, for contiguous arrays and layers of one axis."""
    addresses = np.array([layer.ctypes.data for layer in layers], np.int64)
    bits = out.view(f"u{out.itemsize}")
    rows = min(max(BLOCK_BYTES // (len(layers) * out.itemsize), MIN_BLOCK_ROWS), MAX_BLOCK_ROWS)
    arguments = (bits, destinations, addresses, np.empty((rows, len(layers)), bits.dtype))
    if _compiles(_scatter, *arguments):
        _scatter(*arguments)
    else:
        out[destinations] = np.stack(layers, -1)


def _compiles(kernel: Any, *arguments: object) -> bool:
    """For arguments of these types. After a failure, `compiled` offers no kernel again."""
    global can_compile
    try:
        kernel.compile(tuple(map(numba.typeof, arguments)))
    except Exception:
        can_compile = False
    return can_compile


@_compile
def _swap_down(order: Array, last: int, mask: int, draws: Array) -> int:
    """Fisher and Yates until the draws run out. A refused draw swaps in place, to save a branch."""
    for draw in draws:
        other = min(draw & mask, last + 1)
        is_taken = other <= last
        other = min(other, last)
        here, there = numba.uintp(last), numba.uintp(other)
        order[here], order[there] = order[there], order[here]
        last -= is_taken
        if last <= mask >> 1:
            mask >>= 1
            if not last:
                break
    return last


@_compile
def _scatter(out: Any, destinations: Array, addresses: Array, block: Any) -> None:
    """Interleaves a block of rows, layer by layer, while the places that they go to are fetched.

    Row by row, it would read from all layers at once, and they would evict each other.
    """
    first, width, item = out.ctypes.data, out.strides[0], out.itemsize
    for start in range(0, len(destinations), len(block)):
        places, fetched = destinations[start : start + len(block)], 0
        for number, address in enumerate(addresses):
            due = (number + 1) * len(places) // len(addresses)
            for row in range(fetched, due):
                _fetch(first + places[row] * width, width)
            fetched = due
            _fetch(address + (start + len(block)) * item, len(block) * item)
            cells = numba.carray(_pointer(address + start * item), len(places), out.dtype)
            for row in range(len(places)):
                at = numba.uintp(row)  # a signed index is tested for counting from the end
                block[at, numba.uintp(number)] = cells[at]
        for row, place in enumerate(places):
            _copy(_pointer(first + place * width), _pointer(block.ctypes.data + row * width), width)


@_compile
def _fetch(address: int, nbytes: int) -> None:
    """Only a hint, so the bytes may lie past the end of an array."""
    for offset in range(0, nbytes - 1, CACHE_LINE):
        _prefetch(address + offset)
    _prefetch(address + nbytes - 1)


@_intrinsic
def _copy(typing: Any, target: Any, source: Any, nbytes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        cgutils.raw_memcpy(builder, *arguments, 1)
        return context.get_dummy_value()

    return numba.types.void(target, source, nbytes), emit


@_intrinsic
def _pointer(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return numba.types.voidptr(address), emit


@_intrinsic
def _prefetch(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        flag = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, flag, flag, flag])
        prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        pointer = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        builder.call(prefetch, [pointer, flag(0), flag(3), flag(1)])  # read, keep close, data
        return context.get_dummy_value()

    return numba.types.void(address), emit
