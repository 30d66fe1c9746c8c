"""Which values a type of number can hold."""

from typing import Any

import numpy as np

from feeds.core.errors import RecipeError
from feeds.order.arrays import Array


def python_value(value: object) -> Any:
    """A numpy scalar as Python's own type; anything else as it is."""
    return value.item() if isinstance(value, np.generic) else value


def would_change(values: Array, dtype: np.dtype) -> Array:
    """Which values an integer or boolean `dtype` cannot hold."""
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if values.dtype.kind != "f":
        values = values.view(np.uint8) if values.dtype.kind == "b" else values
        return (values < low) | (values > high)
    wide = values.astype(np.float64, copy=False)
    # high + 1 is a power of two, so unlike high it is exact as a float.
    fits: Array = (wide >= float(low)) & (wide < float(high + 1)) & (wide == np.floor(wide))
    return ~fits


def exact_value(value: object, dtype: str, subject: str) -> np.generic:
    """A fill or pad value in `dtype`, or a RecipeError if an integer type would change it."""
    kind = np.dtype(dtype)
    number = python_value(value)
    if isinstance(number, int | float):
        if kind.kind in "fc":
            with np.errstate(over="ignore"):
                return np.asarray(number, np.float64).astype(kind)[()]  # type: ignore[return-value]
        low, high = (0, 1) if kind.kind == "b" else (np.iinfo(kind).min, np.iinfo(kind).max)
        if low <= number <= high and number == int(number):
            exact: np.generic = kind.type(int(number))
            return exact
    raise RecipeError(
        f"{subject} is {dtype}, which cannot hold {value!r}. Give another value, or cast it first."
    )
