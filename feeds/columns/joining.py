"""Columns of one field as one column, whatever their kinds."""

from collections.abc import Sequence

import numpy as np

from feeds.columns.base import Column, Dense, Permutation
from feeds.columns.logical import common_logical, with_logical
from feeds.columns.nullable import Nullable


def concat(parts: Sequence[Column]) -> Column:
    """Joins columns of one field, expanding them only if their kinds differ."""
    parts = _one_kind(parts)
    return parts[0] if len(parts) == 1 else type(parts[0]).concat(parts)


def permute(parts: Sequence[Column], order: Permutation) -> Column:
    parts = _one_kind(parts)
    return type(parts[0]).permute(parts, order)


def _one_kind(parts: Sequence[Column]) -> Sequence[Column]:
    if _all_join(parts):
        return parts
    logical = common_logical([part.field.logical for part in parts])
    if _all_join(parts := [with_logical(part, logical, "a column") for part in parts]):
        return parts
    plain = [part.expand() for part in parts]
    if not any(isinstance(part, Nullable) for part in plain):
        return plain
    return [
        Nullable(part.values, np.zeros(part.values.shape, bool), time=part.time)
        if isinstance(part, Dense)
        else part
        for part in plain
    ]


def _all_join(parts: Sequence[Column]) -> bool:
    return all(parts[0].joins(part) for part in parts[1:])
