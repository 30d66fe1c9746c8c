"""Rows written out by a compiled loop, which merges, pads and widens them in one pass."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feeds.columns.base import Column, Runs
from feeds.columns.compiled import kernels_for_batches
from feeds.columns.memory import empty
from feeds.columns.merge_order import MergeOrder
from feeds.core.schema import dtype_of
from feeds.order.arrays import Array

MIN_ROW_BYTES = 16  # numpy is as quick with single numbers
WIDE_ROW_BYTES = 256  # numpy scatters these well; narrower ones it would rather join and gather
CONVERTED = "bBhHiIlLfd"  # the types that numba converts as numpy does


@dataclass(frozen=True, eq=False)
class Located:
    """Where in memory each of some rows lies."""

    kernels: Any
    runs: list[Runs]  # keeps that memory
    shape: tuple[int, ...]  # of a row
    addresses: Array
    sizes: Array | None  # in bytes, without padding; None if there is none

    def write(self, rows: slice = slice(None), dtype: np.dtype | None = None) -> Array | None:
        """Those rows as a new array; None where numpy should make it."""
        first, addresses = self.runs[0], self.addresses[rows]
        own, fill, cells = first.cells.dtype, first.fill, math.prod(self.shape)
        dtype = own if dtype is None else dtype
        if not len(addresses) or (own != dtype and not (fill is None and _converts(own, dtype))):
            return None
        out = empty((len(addresses), cells), dtype)
        if own != dtype:
            is_done = self.kernels.convert_rows(out, addresses, own)
        elif fill is None and out.strides[0] < WIDE_ROW_BYTES:
            word = np.dtype(f"u{math.gcd(cells * own.itemsize, 8)}")
            is_done = self.kernels.convert_rows(out.view(word), addresses, word)
        else:
            padding = np.empty(cells, own) if fill is None else np.full(cells, fill, own)
            sizes = np.full(len(out), padding.nbytes) if self.sizes is None else self.sizes[rows]
            is_done = self.kernels.write_runs(out, addresses, sizes, padding, first.pads_left)
        return out.reshape(len(out), *self.shape) if is_done else None


def locate(parts: Sequence[Column], order: MergeOrder | None = None) -> Located | None:
    """The rows of columns that `join`, in that order; None where numpy should move them."""
    field, count = parts[0].field, sum(map(len, parts))
    if field.is_ragged or field.is_text:
        return None
    shape = tuple(size or 0 for size in field.shape)
    width = math.prod(shape) * dtype_of(field.dtype).itemsize
    if width < MIN_ROW_BYTES or not (kernels := kernels_for_batches(count * width)):
        return None
    every = [runs for part in parts if (runs := part.in_memory()) and runs.cells.flags.c_contiguous]
    if len(every) < len(parts):
        return None
    addresses = None
    if order is not None and all(runs.starts is None for runs in every):
        addresses = order.addresses([runs.cells for runs in every], kernels)
    if addresses is None:
        addresses = _in_order([_addresses(runs) for runs in every], order)
    if every[0].fill is None:
        return Located(kernels, every, shape, addresses, None)
    sizes = _in_order(
        [np.multiply(r.lengths, r.cells[:1].nbytes, dtype="i8") for r in every], order
    )
    if sizes.max() > width:
        raise IndexError(f"A row is longer than the {width} bytes that it may take.")
    return Located(kernels, every, shape, addresses, sizes)


def streamed(column: Column) -> Array | None:
    located = locate([column])
    return None if located is None else located.write()


def _converts(own: np.dtype, dtype: np.dtype) -> bool:
    is_plain = all(kind.char in CONVERTED and kind.isnative for kind in (own, dtype))
    return is_plain and np.can_cast(own, dtype)


def _addresses(runs: Runs) -> Array:
    starts, cells = runs.starts, runs.cells
    step, first = cells[:1].nbytes, cells.ctypes.data
    if starts is None:
        return np.arange(first, first + cells.nbytes, step)
    if len(starts) and (starts.min() < 0 or (starts + runs.lengths).max() > len(cells)):
        raise IndexError(f"A row lies outside the {len(cells)} cells there are.")
    addresses: Array = starts.astype(np.int64, copy=False) * step + first
    return addresses


def _in_order(parts: list[Array], order: MergeOrder | None) -> Array:
    joined = np.concatenate(parts)
    return joined if order is None else joined.take(order.sources)
