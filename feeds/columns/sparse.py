"""Rows that are mostly zero. They travel as their cells, and become dense in the loader."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from feeds.columns.base import Column, Dense, Device, Index
from feeds.columns.memory import zeros
from feeds.columns.nullable import Nullable, with_nulls
from feeds.columns.ragged import Ragged
from feeds.core.errors import DataError
from feeds.core.schema import Field, fixed_bytes
from feeds.order.arrays import Array

MAX_DENSE_ROW_BYTES = 1 << 30


def place_dtype(shape: Sequence[int]) -> str:
    """The narrowest type for the places in a row of this shape."""
    size = math.prod(shape)
    return "uint16" if size <= 2**16 else "int32" if size <= 2**31 else "int64"


@dataclass(frozen=True, eq=False)
class Sparse(Column):
    places: Ragged  # of each row's cells in the flattened row: ascending, of `place_dtype`
    cells: Ragged  # their values, Dense or Nullable; a cell may have axes of its own
    shape: tuple[int, ...]  # of a row, without a cell's own axes

    @classmethod
    def of(cls, offsets: Array, places: Array, cells: Column, shape: tuple[int, ...]) -> "Sparse":
        narrow = Dense(places.astype(place_dtype(shape), copy=False))
        return cls(Ragged(narrow, offsets), Ragged(cells, offsets), shape)

    @property
    def field(self) -> Field:
        cell = self.cells.items.field
        return Field(cell.dtype, (*self.shape, *cell.shape), sparse=True, logical=cell.time)

    @property
    def nbytes(self) -> int:
        return self.places.nbytes + self.cells.nbytes

    @property
    def expanded_bytes(self) -> int:
        return max(super().expanded_bytes, self.nbytes)

    def __len__(self) -> int:
        return len(self.places)

    def take(self, index: Index) -> "Sparse":
        return Sparse(self.places.take(index), self.cells.take(index), self.shape)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> "Sparse":
        places = Ragged.concat([part.places for part in parts])
        return Sparse(places, Ragged.concat([part.cells for part in parts]), parts[0].shape)

    def compact(self) -> "Sparse":
        return Sparse(self.places.compact(), self.cells.compact(), self.shape)

    def expand(self) -> Column:
        cells = self.cells.flat()
        if isinstance(cells, Nullable):
            values, nulls = self._spread(cells.values), self._spread(cells.nulls)
            return with_nulls(values, nulls, cells.origin, cells.time)
        return Dense(self._spread(cells.array()), cells.field.time)

    def array(self, *, copy: bool = False) -> Array:
        return self._spread(self.cells.flat().array())

    def on_device(self, device: Device) -> Any:
        self._require_room()
        values = self.cells.flat().array()
        bits = device.upload_bits(values)
        dense = bits.new_zeros((len(self) * math.prod(self.shape), *values.shape[1:]))
        dense[device.upload(self._flat_places())] = bits
        return device.view(dense.reshape(len(self), *self.field.shape), values.dtype.name)

    def coordinates(self) -> tuple[Array, Array]:
        values = self.cells.flat().array()
        rows = np.repeat(np.arange(len(self)), self.places.lengths())
        own = math.prod(values.shape[1:])
        places = self.places.flat().array().astype(np.int64)
        if values.ndim > 1:
            rows, places = np.repeat(rows, own), (places[:, None] * own + np.arange(own)).ravel()
        shape = (*self.shape, *values.shape[1:])
        axes = np.unravel_index(places, shape) if len(shape) > 1 else (places,)
        return np.stack([rows, *axes]), values.reshape(-1)

    def map_cells(self, change: Callable[[Column], Column]) -> "Sparse":
        """Changes the stored cells. The others stay zero, as they do under a cast or a fill."""
        return Sparse(self.places, self.cells.map_cells(change), self.shape)

    def check(self, name: str) -> None:
        self.cells.check(name)

    def _require_room(self) -> None:
        if (nbytes := fixed_bytes(self.field)) > MAX_DENSE_ROW_BYTES:
            raise DataError(
                f"a row of {self.field} would take {nbytes:,} bytes when dense, and the "
                'limit is 1 GiB. Use loader(sparse=True) and format="scipy", or give read_tiledb a '
                "smaller shape=."
            )

    def _flat_places(self) -> Array:
        starts = np.arange(len(self)) * math.prod(self.shape)
        flat: Array = np.repeat(starts, self.places.lengths()) + self.places.flat().array()
        return flat

    def _spread(self, values: Array) -> Array:
        self._require_room()
        dense = zeros((len(self) * math.prod(self.shape), *values.shape[1:]), values.dtype)
        dense[self._flat_places()] = values
        return dense.reshape(len(self), *self.shape, *values.shape[1:])
