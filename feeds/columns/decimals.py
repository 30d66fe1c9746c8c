"""Decimals with more digits than a float64 is sure to hold. A batch gets the nearest float64."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feeds.columns.base import Column, Dense, Index
from feeds.columns.exact import EXACT_INTEGERS
from feeds.core.schema import Field
from feeds.core.warning import warn
from feeds.order.arrays import Array

FLOAT_DIGITS = 15  # any decimal this short comes back whole from its nearest float64
MAX_DIGITS = 76


@dataclass(frozen=True, eq=False)
class Decimals(Column):
    """The digits travel beside the floats, for a cast to an integer and for writers."""

    floats: Array  # float64 (rows, ...), with NaN for null
    digits: Array  # the same shape, each item a decimal's bytes
    kind: pa.DataType
    name: str = ""  # as it was read, for the warning

    @classmethod
    def of(cls, values: pa.Array, name: str = "") -> "Decimals":
        item = np.dtype((np.void, values.type.byte_width))
        data = values.buffers()[1] or b""
        digits = np.frombuffer(data, item, len(values), values.offset * item.itemsize)
        floats = decimals_as_floats(values).to_numpy(zero_copy_only=False)
        return cls(floats, digits, values.type, name)

    @property
    def field(self) -> Field:
        return Field("float64", self.floats.shape[1:], logical=self.kind)

    @property
    def nbytes(self) -> int:
        return self.floats.nbytes  # chunks and calls are cut by it, which saved states rely on

    def __len__(self) -> int:
        return len(self.floats)

    def take(self, index: Index) -> "Decimals":
        return replace(self, floats=self.floats[index], digits=self.digits[index])

    def joins(self, other: Column) -> bool:
        return isinstance(other, Decimals) and other.kind == self.kind

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> "Decimals":
        floats = np.concatenate([part.floats for part in parts])
        return replace(parts[0], floats=floats, digits=np.concatenate([p.digits for p in parts]))

    def compact(self) -> "Decimals":
        floats, digits = map(np.ascontiguousarray, (self.floats, self.digits))
        return replace(self, floats=floats, digits=digits)

    def expand(self) -> Dense:
        self.check(self.name)
        return Dense(self.floats)

    def array(self, *, copy: bool = False) -> Array:
        return Dense(self.floats).array(copy=copy)

    def map_cells(self, change: Callable[[Column], Column]) -> Column:
        return change(self)

    def check(self, name: str) -> None:
        if self._loses_digits():
            name = self.name or name
            warn(
                f"column {name!r} holds decimals with more digits than float64 keeps, so they are "
                f'rounded. Right after reading, add .cast({{"{name}": "int64"}}) to keep whole '
                'numbers exact, or cast to "float64" to accept the rounding.'
            )

    def exact(self) -> pa.Array:
        """All cells in a line."""
        valid = pa.py_buffer(np.packbits(~np.isnan(self.floats).ravel(), bitorder="little"))
        digits = pa.py_buffer(np.ascontiguousarray(self.digits).reshape(-1).view(np.uint8))
        return pa.Array.from_buffers(self.kind, self.floats.size, [valid, digits])

    def with_exact(self, values: pa.Array) -> "Decimals":
        """These rows, with `values` in place of `exact()`."""
        return Decimals.of(values, self.name).reshaped(self.floats.shape)

    def reshaped(self, shape: tuple[int, ...]) -> "Decimals":
        return replace(self, floats=self.floats.reshape(shape), digits=self.digits.reshape(shape))

    def _loses_digits(self) -> bool:
        largest = np.fmax.reduce(np.abs(self.floats), axis=None, initial=0)
        if largest >= EXACT_INTEGERS:
            return True
        places = FLOAT_DIGITS - len(str(int(largest)))  # that a float holds beside the largest
        if self.kind.scale <= places:
            return False
        with contextlib.suppress(pa.ArrowInvalid):  # quick, where the further places are all 0
            self.exact().cast(pa.decimal128(FLOAT_DIGITS, places))
            return False
        try:
            back = floats_as_decimals(self.floats, self.kind)
        except pa.ArrowInvalid:
            return True
        return bool(pc.any(pc.not_equal(back, self.exact())).as_py())


def is_long_decimal(kind: pa.DataType) -> bool:
    return bool(pa.types.is_decimal(kind) and kind.precision - min(kind.scale, 0) > FLOAT_DIGITS)


def decimals_as_floats(values: pa.Array) -> pa.Array:
    # Through text, because Arrow's direct cast does not give the nearest float.
    return values.cast(pa.string()).cast(pa.float64())


def floats_as_decimals(floats: Array, kind: pa.DataType) -> pa.Array:
    """Each float's shortest digits, in a line. Raises ArrowInvalid where they do not fit."""
    return pa.array(floats.ravel(), from_pandas=True).cast(pa.string()).cast(kind)


def common_decimal(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    scale = max(a.scale, b.scale)
    digits = max(a.precision - a.scale, b.precision - b.scale) + scale
    if digits > MAX_DIGITS:
        return None
    return (pa.decimal128 if digits <= 38 else pa.decimal256)(digits, scale)
