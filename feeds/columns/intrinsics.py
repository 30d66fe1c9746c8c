"""What compiled loops can do with bare addresses."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

CACHE_LINE = 64
TILE = 8  # rows and columns that `transpose_tile` moves

_Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
kernel: _Decorator = numba.njit(nogil=True)
_intrinsic: _Decorator = intrinsic


@kernel
def fetch(address: int, nbytes: int) -> None:
    """Only a hint, so the bytes may lie past the end of an array."""
    for offset in range(0, nbytes - 1, CACHE_LINE):
        _prefetch(address + offset)
    _prefetch(address + nbytes - 1)


@kernel
def fetch_far(address: int, nbytes: int) -> None:
    """The same, only as far as the second-level cache, which can wait for more lines at once."""
    for offset in range(0, nbytes - 1, CACHE_LINE):
        _prefetch_far(address + offset)
    _prefetch_far(address + nbytes - 1)


@kernel
def stream(target: int, source: int, nbytes: int, following: int) -> None:
    """Copies past the CPU's caches, which would first read what it overwrites. End with `fence`.

    Meanwhile it fetches as many bytes from `following`.
    """
    head = min(-target % CACHE_LINE, nbytes)
    tail = nbytes - (nbytes - head) % CACHE_LINE
    if head:
        copy(target, source, head)
    for offset in range(head, tail, CACHE_LINE):
        _prefetch(following + offset)
        _stream_line(target + offset, source + offset)
    if tail < nbytes:
        copy(target + tail, source + tail, nbytes - tail)


@_intrinsic
def copy(typing: Any, target: Any, source: Any, nbytes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointers = (builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2])
        cgutils.raw_memcpy(builder, *pointers, arguments[2], 1)
        return context.get_dummy_value()

    return numba.types.void(numba.intp, numba.intp, numba.intp), emit


@_intrinsic
def transpose_tile(typing: Any, block: Any, row: Any, column: Any, layers: Any, skip: Any) -> Any:
    """`block[row + r, column + c]` gets cell `skip + r` of the layer at `layers[column + c]`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        index, cell = ir.IntType(64), context.get_value_type(block.dtype)
        vector = ir.VectorType(cell, TILE).as_pointer()
        target = context.make_array(block)(context, builder, arguments[0])
        addresses = context.make_array(layers)(context, builder, arguments[3]).data
        row, column, skip = arguments[1], arguments[2], arguments[4]
        lines = []
        for c in range(TILE):
            address = builder.load(builder.gep(addresses, [builder.add(column, index(c))]))
            first = builder.gep(builder.inttoptr(address, cell.as_pointer()), [skip])
            lines.append(builder.load(builder.bitcast(first, vector), align=1))
        zipped = [n // 2 + TILE * (n % 2) for n in range(2 * TILE)]
        halves = [ir.VectorType(ir.IntType(32), TILE)(zipped[n : n + TILE]) for n in (0, TILE)]
        for _ in range(TILE.bit_length() - 1):  # so many riffles make a transpose
            pairs = zip(lines[: TILE // 2], lines[TILE // 2 :], strict=True)
            lines = [builder.shuffle_vector(a, b, half) for a, b in pairs for half in halves]
        width = builder.extract_value(target.shape, 1)
        for r, line in enumerate(lines):
            place = builder.add(builder.mul(builder.add(row, index(r)), width), column)
            builder.store(line, builder.bitcast(builder.gep(target.data, [place]), vector), align=1)
        return context.get_dummy_value()

    return numba.types.void(block, numba.intp, numba.intp, layers, numba.intp), emit


@_intrinsic
def pointer(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return numba.types.voidptr(address), emit


@_intrinsic
def fence(typing: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.fence("seq_cst")
        return context.get_dummy_value()

    return numba.types.void(), emit


@_intrinsic
def _stream_line(typing: Any, target: Any, source: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        line = ir.VectorType(ir.IntType(64), CACHE_LINE // 8)
        to, of = (builder.inttoptr(address, line.as_pointer()) for address in arguments)
        store = builder.store(builder.load(of, align=1), to, align=CACHE_LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))
        return context.get_dummy_value()

    return numba.types.void(numba.intp, numba.intp), emit


def _prefetching(closeness: int) -> Callable[..., Any]:
    def prefetch(typing: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            flag = ir.IntType(32)
            kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, flag, flag, flag])
            hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
            pointer = builder.inttoptr(arguments[0], cgutils.voidptr_t)
            builder.call(hint, [pointer, flag(0), flag(closeness), flag(1)])  # to read, data
            return context.get_dummy_value()

        return numba.types.void(address), emit

    return _intrinsic(prefetch)


_prefetch, _prefetch_far = _prefetching(3), _prefetching(2)
