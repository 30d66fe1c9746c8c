"""Which values a type of number can hold."""

import math
from typing import Any

import numpy as np

from feeds.core.errors import RecipeError
from feeds.core.schema import dtype_of, is_float
from feeds.core.warning import warn
from feeds.order.arrays import Array

EXACT_INTEGERS = 2**53  # float64 holds every integer up to here


def python_value(value: object) -> Any:
    """A numpy scalar as Python's own type; anything else as it is."""
    return value.item() if isinstance(value, np.generic) else value


def would_change(values: Array, dtype: np.dtype) -> Array:
    """Which values an integer or boolean `dtype` cannot hold."""
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not is_float(values.dtype):
        values = values.view(np.uint8) if values.dtype.kind == "b" else values
        return (values < low) | (values > high)
    wide = values.astype(np.float64, copy=False)
    # high + 1 is a power of two, so unlike high it is exact as a float.
    fits: Array = (wide >= float(low)) & (wide < float(high + 1)) & (wide == np.floor(wide))
    return ~fits


def warn_of_rounding(values: Array, dtype: np.dtype, subject: str, remedy: str) -> None:
    """For integers that join floats in their common type, which the user did not choose."""
    if values.dtype.kind not in "iu" or values.itemsize < 8 or dtype.kind in "iu":
        return
    if values.max(initial=0) <= EXACT_INTEGERS and values.min(initial=0) >= -EXACT_INTEGERS:
        return
    floats = values.astype(np.float64)
    if would_change(floats, values.dtype).any() or (floats.astype(values.dtype) != values).any():
        warn(f"{subject} holds integers that {dtype} cannot hold, so they are rounded. {remedy}.")


def exact_value(value: object, dtype: str, subject: str) -> np.generic:
    """A fill or pad value in `dtype`, or a RecipeError if an integer type would change it."""
    kind = dtype_of(dtype)
    number = python_value(value)
    if isinstance(number, int | float):
        if kind.kind == "c" or is_float(kind):
            with np.errstate(over="ignore"):
                nearest: Any = np.asarray(number, np.float64).astype(kind)[()]
            if np.isinf(nearest) and not math.isinf(number):
                warn(
                    f"{subject} is {dtype}, in which {value!r} becomes infinity. Give a smaller "
                    "value, or cast the column to a wider type first."
                )
            return nearest  # type: ignore[no-any-return]
        low, high = (0, 1) if kind.kind == "b" else (np.iinfo(kind).min, np.iinfo(kind).max)
        if low <= number <= high and number == int(number):
            exact: np.generic = kind.type(int(number))
            return exact
    raise RecipeError(
        f"{subject} is {dtype}, which cannot hold {value!r}. Give another value, or cast it first."
    )
