"""Changing what a column's numbers stand for: a time's unit, or a decimal's digits."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
from pyarrow.types import is_decimal

from feeds.columns.base import Column, Dense
from feeds.columns.decimals import Decimals, common_decimal, floats_as_decimals
from feeds.columns.nullable import Nullable
from feeds.columns.times import common_time, recounted
from feeds.core.errors import DataError


def common_logical(kinds: Sequence[pa.DataType | None]) -> pa.DataType | None:
    """The type that holds the values of all; None where one is plain, or there is no such type."""
    found = kinds[0]
    for kind in kinds[1:]:
        if found is None or kind is None or is_decimal(found) != is_decimal(kind):
            return None
        found = (common_decimal if is_decimal(kind) else common_time)(found, kind)
    return found


def with_logical(column: Column, kind: pa.DataType | None, subject: str) -> Column:
    """Times and decimals are converted exactly. Plain numbers are taken to be of that type."""
    if (own := column.field.logical) == kind:
        return column
    try:
        return column.map_cells(lambda cells: _converted(cells, kind))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise DataError(
            f"{subject} holds a value of {own or column.field.dtype} that {kind} cannot hold "
            f"({error}). Give it one type everywhere, with cast or a map."
        ) from None


def _converted(cells: Column, kind: pa.DataType | None) -> Column:
    if kind is not None and is_decimal(kind):
        if isinstance(cells, Decimals):
            return cells.with_exact(cells.exact().cast(kind))
        return Decimals.of(floats_as_decimals(cells.array(), kind)).reshaped(cells.array().shape)
    cells = cells.expand()
    assert isinstance(cells, Dense | Nullable)
    counts = cells.values
    if kind is not None and cells.time is not None:
        known = np.where(cells.nulls, 0, counts) if isinstance(cells, Nullable) else counts
        counts = recounted(known, cells.time, kind)
    return replace(cells, values=counts, time=kind)
