"""Sparse columns as scipy's sparse arrays, and back. Neither way makes them dense."""

import math
import sys
from typing import Any

import numpy as np

from feeds.columns.base import Column, Dense
from feeds.columns.sparse import Sparse
from feeds.core.errors import RecipeError
from feeds.core.schema import is_float
from feeds.order.arrays import Array, offsets_of


def is_matrix(value: object) -> bool:
    scipy = sys.modules.get("scipy.sparse")
    return scipy is not None and bool(scipy.issparse(value))


def to_matrix(column: Column) -> Any:
    """A CSR array, or COO for rows of several axes. The caller may write to it."""
    try:
        from scipy import sparse  # type: ignore[import-untyped, unused-ignore]
    except ImportError:
        raise RecipeError('format="scipy" needs scipy. Install it on every node.') from None
    shape = (len(column), *column.field.shape)
    if isinstance(column, Sparse) and len(column.shape) == len(shape) - 1 == 1:
        values, offsets = _owned(column.cells.flat().array()), offsets_of(column.places.lengths())
        # scikit-learn takes only 32-bit indices.
        index = np.int32 if max(len(values), *column.shape) < 2**31 else np.int64
        places = column.places.flat().array().astype(index)
        return sparse.csr_array((values, places, offsets.astype(index)), shape=shape)
    places, values = column.coordinates()
    matrix = sparse.coo_array((_owned(values), tuple(places)), shape=shape)
    return matrix.tocsr() if len(shape) == 2 else matrix


def from_matrix(matrix: Any) -> Column:
    """Cells that are listed twice are summed, as scipy reads them."""
    if matrix.ndim == 1:
        return Dense(matrix.toarray())
    shape = tuple(map(int, matrix.shape[1:]))
    if matrix.ndim > 2:
        matrix = matrix.reshape(matrix.shape[0], math.prod(shape))
    rows = matrix.tocsr(copy=True)
    rows.sum_duplicates()
    return Sparse.of(rows.indptr.astype(np.int64), rows.indices, Dense(rows.data), shape)


def _owned(values: Array) -> Array:
    """scipy has no floats of 16 bits."""
    is_half = is_float(values.dtype) and values.itemsize == 2
    return values.astype(np.float32 if is_half else values.dtype)
