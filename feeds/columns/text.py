"""Strings or bytes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from feeds.columns.base import Column, Index, Permutation
from feeds.columns.spans import LONG_SPAN_BYTES, VIEW_LIMIT, copy_viewed
from feeds.core.schema import Field
from feeds.order.arrays import Array

SAMPLE = 256  # texts, which tell whether they repeat


@dataclass(frozen=True, eq=False)
class Text(Column):
    values: pa.Array  # large_string or large_binary; may hold nulls

    @property
    def field(self) -> Field:
        return Field("string" if pa.types.is_large_string(self.values.type) else "bytes")

    @property
    def nbytes(self) -> int:
        return int(self.values.nbytes)

    def __len__(self) -> int:
        return len(self.values)

    def take(self, index: Index) -> "Text":
        if not isinstance(index, slice):
            return Text(self.values.take(index))
        start, stop, step = index.indices(len(self))
        if step == 1:
            return Text(self.values.slice(start, max(stop - start, 0)))
        return Text(self.values.take(np.arange(start, stop, step)))

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> "Text":
        return Text(pa.concat_arrays([part.values for part in parts]))

    @classmethod
    def permute(cls, parts: Sequence[Self], order: Permutation) -> Column:
        """Long values, such as images, are joined and reordered as views, and then copied once."""
        arrays = [part.values for part in parts]
        is_long = sum(part.nbytes for part in parts) > LONG_SPAN_BYTES * sum(map(len, parts))
        is_viewable = all(
            not own.null_count and own.get_total_buffer_size() < VIEW_LIMIT for own in arrays
        )
        if len(parts) == 1 or not (is_long and is_viewable):
            return super().permute(parts, order)
        joined = pa.concat_arrays([own.cast(pa.binary_view()) for own in arrays])
        _, views, *data = joined.buffers()
        moved = np.frombuffer(views, np.int32, 4 * len(joined)).reshape(-1, 4)[order.sources]
        return Text(copy_viewed(moved, data).view(arrays[0].type))

    def compact(self) -> "Text":
        is_slice = self.values.get_total_buffer_size() > 1.25 * self.values.nbytes + 256
        return Text(pa.concat_arrays([self.values])) if is_slice else self

    def expand(self) -> "Text":
        return self

    def to_list(self) -> list[Any]:
        """Equal labels share one object, which spares making and freeing one for each row."""
        values, codes = self.values, slice(None)
        if len(values) > 4 * SAMPLE and len(values[:SAMPLE].unique()) < SAMPLE // 2:
            coded = values.dictionary_encode(null_encoding="encode")
            values, codes = coded.dictionary, coded.indices.to_numpy()
        texts: list[Any] = values.to_numpy(zero_copy_only=False)[codes].tolist()
        return texts


def text_buffers(values: pa.Array) -> tuple[Array, Array]:
    """The bytes of all the texts, and each one's bounds among them."""
    if not len(values):
        return np.zeros(0, np.uint8), np.zeros(1, np.int64)
    _, offsets, data = values.buffers()
    ends = np.frombuffer(offsets, np.int64, len(values) + 1, 8 * values.offset)
    return np.frombuffer(data or b"", np.uint8)[ends[0] : ends[-1]], ends - ends[0]


def binary_array(data: Array | bytes | memoryview, bounds: Array) -> pa.Array:
    """Value i is the bytes of `data` from `bounds[i]` to `bounds[i + 1]`. Nothing is copied."""
    buffers = [None, pa.py_buffer(bounds.astype(np.int64, copy=False)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers)
