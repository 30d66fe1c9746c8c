"""Compiled loops for large shuffles. Each gives exactly what its numpy counterpart does."""

from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from feeds.plan.arrays import Array

CACHE_LINE = 64
ROWS_AHEAD = 12  # about as many misses as a core keeps in flight
IS_COMPILED = not numba.config.DISABLE_JIT

_Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
_compile: _Decorator = numba.njit(nogil=True)
_intrinsic: _Decorator = intrinsic


def permutation(count: int, bits: np.random.PCG64) -> Array:
    """`np.random.RandomState(bits).permutation(count)`, for a count below 2**31."""
    order, last = np.arange(count, dtype=np.int32), count - 1
    while last > 0:
        draws = bits.random_raw(last).astype("<u8", copy=False).view("<u4")  # low halves first
        last = _swap_down(order, last, (1 << last.bit_length()) - 1, draws)
    return order.astype(np.int64)


def scatter_layers(out: Array, destinations: Array, layers: Sequence[Array]) -> None:
    """`out[destinations] = np.stack(layers, -1)`, for contiguous arrays and layers of one axis."""
    addresses = np.array([layer.ctypes.data for layer in layers], np.int64)
    _scatter(out.view(f"u{out.itemsize}"), destinations, addresses)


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
def _scatter(out: Any, destinations: Array, addresses: Array) -> None:
    first, width, item = out.ctypes.data, out.strides[0], out.itemsize
    for row in range(len(destinations)):
        if row + ROWS_AHEAD < len(destinations):
            coming = first + destinations[row + ROWS_AHEAD] * width
            for offset in range(0, width - 1, CACHE_LINE):
                _prefetch(coming + offset)
            _prefetch(coming + width - 1)
        cells = numba.carray(_pointer(first + destinations[row] * width), len(addresses), out.dtype)
        for number in range(len(addresses)):
            layer = numba.uintp(number)  # a signed index is tested for counting from the end
            cells[layer] = numba.carray(_pointer(addresses[layer] + row * item), 1, out.dtype)[0]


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
