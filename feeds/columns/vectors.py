"""Spark ML's vectors, of which each is stored dense or sparse. They travel as they are stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from feeds.columns.base import Column, Dense, Index
from feeds.columns.leaves import list_lengths
from feeds.columns.ragged import Ragged
from feeds.core.errors import DataError
from feeds.core.schema import Field
from feeds.core.warning import warn
from feeds.order.arrays import Array, offsets_of, ranges

SPARSE = 0  # in Spark's `type` field


def warn_of_sparse_values(name: str, layouts: pa.Array, has_indices: bool) -> None:
    """For a reader of the field `values`. It is right for dense vectors, or with the indices."""
    is_sparse = layouts.drop_null().to_numpy() == SPARSE
    if is_sparse.any() and not (has_indices and is_sparse.all()):
        warn(
            f"Column '{name}.values' lacks the zeros of sparse Spark vectors, so its cells are not "
            f"in their places. Use column {name!r}, and leave its fields out with select."
        )


@dataclass(frozen=True, eq=False)
class Vectors(Column):
    sizes: Array  # int64 (rows,)
    places: Ragged  # of the sparse rows' cells; empty for a dense row
    cells: Ragged

    @classmethod
    def of(cls, stored: pa.StructArray, subject: str) -> "Vectors":
        layout, size, indices, values = stored.flatten()
        is_sparse = layout.fill_null(1).to_numpy() == SPARSE
        counts, placed = list_lengths(values), list_lengths(indices)
        sizes = np.where(is_sparse, size.fill_null(-1).to_numpy(), counts)
        places = indices.flatten().fill_null(-1).to_numpy()
        is_whole = (placed == counts * is_sparse).all() and (sizes >= 0).all()
        if not is_whole or ((places < 0) | (places >= np.repeat(sizes, placed))).any():
            raise DataError(
                f"{subject} has a Spark vector whose indices do not fit its size or its values. "
                "Write it again, or leave the column out with select."
            )
        cells = Dense(values.flatten().to_numpy(zero_copy_only=False))
        nulls = stored.is_null().to_numpy(zero_copy_only=False) if stored.null_count else None
        return cls(
            sizes, Ragged.of_lengths(Dense(places), placed), Ragged.of_lengths(cells, counts, nulls)
        )

    @property
    def field(self) -> Field:
        return Field("float64", (None,))

    @property
    def nbytes(self) -> int:
        return self.sizes.nbytes + self.places.nbytes + self.cells.nbytes

    @property
    def expanded_bytes(self) -> int:
        return 8 * (int(self.sizes.sum()) + len(self))

    def __len__(self) -> int:
        return len(self.sizes)

    def lengths(self) -> Array:
        return self.sizes

    def take(self, index: Index) -> "Vectors":
        return Vectors(self.sizes[index], self.places.take(index), self.cells.take(index))

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> "Vectors":
        return Vectors(
            np.concatenate([part.sizes for part in parts]),
            Ragged.concat([part.places for part in parts]),
            Ragged.concat([part.cells for part in parts]),
        )

    def compact(self) -> "Vectors":
        sizes = np.ascontiguousarray(self.sizes)
        return Vectors(sizes, self.places.compact(), self.cells.compact())

    def expand(self) -> Ragged:
        counts, placed = self.cells.lengths(), self.places.lengths()
        if not placed.any() and (counts == self.sizes).all():
            return self.cells.expand()
        offsets = offsets_of(self.sizes)
        places = ranges(offsets[:-1], counts)
        listed = np.repeat(offsets[:-1], placed) + self.places.flat().array()
        places[np.repeat(placed > 0, counts)] = listed
        dense = np.zeros(offsets[-1])
        dense[places] = self.cells.flat().array()
        return Ragged(Dense(dense), offsets, nulls=self.cells.nulls)

    def check(self, name: str) -> None:
        self.cells.check(name)
