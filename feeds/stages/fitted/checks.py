"""Checks of what users pass to fitted objects."""

from collections.abc import Collection
from typing import Any

import numpy as np

from feeds.core.errors import DataError, RecipeError, nearest_names
from feeds.order.arrays import Array


def ids_below(ids: Any, size: int, owner: str) -> Array:
    """A list, an array or a tensor on any device, as an array of ids from 0 to `size - 1`."""
    try:
        found = np.asarray(ids.cpu() if hasattr(ids, "cpu") else ids)
    except (ValueError, RuntimeError):
        found = None
    if found is None or (found.size and found.dtype.kind not in "iu"):
        raise RecipeError(f"decode takes whole numbers, not {ids!r:.80}.")
    if (outside := found[(found < 0) | (found >= size)]).size:
        raise DataError(f"{outside[0]} is not an id of {owner}, whose ids are 0 to {size - 1}.")
    return found.astype(np.int64)


def require_fitted(column: str, fitted: Collection[str], owner: str) -> None:
    if column not in fitted:
        raise RecipeError(f"{owner} has no column {column!r}. {nearest_names(str(column), fitted)}")
