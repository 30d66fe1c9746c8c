"""The few operations that numpy and torch spell differently. Only a tensor brings in torch."""

import sys
from typing import Any

import numpy as np

from feeds.columns import memory
from feeds.columns.exact import exact_value
from feeds.columns.tensors import is_tensor as is_tensor
from feeds.core.errors import DataError
from feeds.core.schema import is_float
from feeds.order.arrays import Array


def library(x: object) -> Any:
    return sys.modules["torch"] if is_tensor(x) else np


def dtype_name(x: Any) -> str:
    return str(x.dtype).removeprefix("torch.") if is_tensor(x) else str(x.dtype.name)


def is_whole(dtype: str) -> bool:
    return dtype.startswith(("bool", "int", "uint"))


def as_numbers(x: Any, what: str) -> Any:
    """`x` as an array or a tensor. A loader gives a piece with two ragged axes as nested lists."""
    if is_tensor(x):
        return x
    if np.ma.is_masked(x):
        raise DataError(f"{what} has masked cells. Give them a value first, with filled().")
    try:
        if isinstance(x, list | tuple) and x and not np.isscalar(x[0]):
            parts = [as_numbers(part, what) for part in x]
            return library(parts[0]).stack(parts)
        values = np.asarray(x.tolist() if getattr(x, "dtype", None) == np.dtype(object) else x)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(f"{what} must be numbers of one shape: {error}") from None
    if values.dtype.kind not in "biuc" and not is_float(values.dtype):
        raise DataError(f"{what} must be an array or tensor of numbers, not of {values.dtype}.")
    return values


def to_numpy(x: Any) -> Array:
    """bfloat16, which few libraries take, becomes float32."""
    x = x if is_tensor(x) else np.asarray(x)
    x = as_dtype(x, "float32") if dtype_name(x) == "bfloat16" else x
    values: Array = x.numpy(force=True) if is_tensor(x) else x
    return values


def like(values: Any, other: Any) -> Any:
    """`values` in the library of `other`, and on its device."""
    if not is_tensor(other):
        return to_numpy(values)
    if is_tensor(values):
        return values.to(other.device)
    return library(other).tensor(np.ascontiguousarray(to_numpy(values)), device=other.device)


def as_dtype(x: Any, dtype: str) -> Any:
    return x.to(getattr(library(x), dtype)) if is_tensor(x) else x.astype(dtype, copy=False)


def zeros(shape: tuple[int, ...], dtype: str, other: Any) -> Any:
    xp = library(other)
    if is_tensor(other) and xp.is_inference_mode_enabled():
        with xp.inference_mode(False):  # or nothing could be added to it once that mode has ended
            return zeros(shape, dtype, other)
    if is_tensor(other) and type(other) is xp.Tensor and other.is_cpu and hasattr(np, dtype):
        # torch would map fresh pages, which takes as long as all the blending.
        return xp.from_numpy(memory.empty(shape, np.dtype(dtype))).zero_()
    return xp.zeros(shape, dtype=getattr(xp, dtype), device=other.device)


def fill_value(value: float, dtype: str, what: str) -> Any:
    """The window's `value` as a Python number that `dtype` holds."""
    return exact_value(value, dtype, what).item() if is_whole(dtype) else value


def along(axis: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, index)
