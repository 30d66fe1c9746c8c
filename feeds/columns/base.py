"""The contract of a column, and the plainest one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from feeds.columns.memory import copy_of, empty
from feeds.core.errors import DataError, RecipeError
from feeds.core.once import once
from feeds.core.schema import Field, fixed_bytes
from feeds.order.arrays import Array

Index = Array | slice  # row numbers, or a slice with a positive step


@dataclass(frozen=True)
class Permutation:
    """Row j moves to `destinations[j]`."""

    destinations: Array

    @once
    def sources(self) -> Array:
        inverse = np.empty_like(self.destinations)
        inverse[self.destinations] = np.arange(len(inverse))
        return inverse


class Runs(NamedTuple):
    """Row i is some neighbouring items of `cells`, from `starts[i]` on, and then any padding."""

    cells: Array  # (items, ...)
    starts: Array | None  # None if each item is a row
    lengths: Array | int
    fill: np.generic | None = None
    pads_left: bool = False


class Device(Protocol):
    """Where a loader makes tensors. Columns use it to expand there without importing torch."""

    def upload(self, values: Array) -> Any:
        """A new contiguous tensor."""

    def upload_bits(self, values: Array, *, reuse: bool = False) -> Any:
        """The same with unsigned types as signed ones, which every torch kernel can move.

        With `reuse`, the next few calls for the same array give the same tensor.
        """

    def should_keep(self, values: Array, needed_bytes: int) -> bool:
        """Whether to upload the whole array with `reuse`, and not just the part that is needed."""

    def spans(self, cells: Any, size: int, starts: Array) -> Any:
        """A new tensor whose row i is `cells[starts[i] : starts[i] + size]`."""

    def view(self, tensor: Any, dtype: str) -> Any:
        """Undoes the change of type of `upload_bits`."""

    def arange(self, stop: int) -> Any: ...


class Column(ABC):
    """The values of one column for some rows. Immutable: its arrays may be shared or read-only."""

    @property
    @abstractmethod
    def field(self) -> Field: ...

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """About the bytes that it takes to ship these rows."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, index: Index) -> "Column":
        """Some of the rows. The result may share this column's storage."""

    @classmethod
    @abstractmethod
    def concat(cls, parts: Sequence[Self]) -> "Column":
        """Joins parts for which `joins` holds. Others call `feeds.columns.rows.concat`."""

    def joins(self, other: "Column") -> bool:
        """Whether `concat` can join a column of the same field to this one, unexpanded."""
        return type(other) is type(self)

    @classmethod
    def permute(cls, parts: Sequence[Self], order: Permutation) -> "Column":
        """Joins and reorders parts, in one copy where the kind allows it."""
        return (cls.concat(parts) if len(parts) > 1 else parts[0]).take(order.sources)

    def compact(self) -> "Column":
        """The same rows in contiguous arrays, without much storage that no row uses."""
        return self

    def in_turn(self) -> "Column":
        """The same rows, which will be used from first to last. A kind may then work ahead."""
        return self

    def expand(self) -> "Column":
        """The same rows as Dense, Nullable, Ragged or Text."""
        return Dense(self.array(), self.field.time)

    def array(self, *, copy: bool = False) -> Array:
        """The rows as one array. With `copy` it is contiguous, writable and shared with nothing."""
        raise DataError(f"holds {self.field}, where numbers of one shape are needed.")

    def array_as(self, dtype: np.dtype) -> Array:
        """What `array` gives, as a new array of another type."""
        return copy_of(self.array(), dtype)

    def in_memory(self) -> Runs | None:
        """Where the cells of `array` lie now, if each row's are neighbours."""
        return None

    def on_device(self, device: Device) -> Any:
        """What `array` gives, as a new tensor. Lazy kinds upload their narrow form."""
        return device.upload(self.array())

    def coordinates(self) -> tuple[Array, Array]:
        """The cells that are not zero: their places, int64 (1 + axes, cells), and their values."""
        values = self.array()
        places = np.nonzero(values)
        return np.stack(places), values[places]

    def map_cells(self, change: Callable[["Column"], "Column"]) -> "Column":
        """Applies a cell-wise `change` of Dense, Nullable, Decimals or Text, expanding little."""
        if self.shaped_by_batch:
            raise RecipeError("a column that is padded to its batch cannot change. Pad it later.")
        plain = self.expand()
        return plain.map_cells(change) if plain.field.is_ragged else change(plain)

    @property
    def expanded_bytes(self) -> int:
        """About the bytes of these rows in a batch."""
        row_bytes = fixed_bytes(self.field)
        return len(self) * row_bytes if row_bytes else self.nbytes

    @property
    def shaped_by_batch(self) -> bool:
        """Whether the expanded shape depends on which rows are expanded together."""
        return False

    def lengths(self) -> Array:
        """The cells that each row needs on its first axis, for grouping rows by length."""
        size = self.field.shape[0] if self.field.shape else None
        if size is None:
            raise DataError(f"holds {self.field}, which has no length.")
        return np.full(len(self), size)

    def check(self, name: str) -> None:
        """Raises a DataError if the rows cannot go into a batch or a user's function.

        Warns if they would lose something there.
        """
        return None


@dataclass(frozen=True, eq=False)
class Dense(Column):
    """Numbers of one shape."""

    values: Array  # (rows, ...)
    time: Any = None  # the Arrow type of the times that int64 values count

    @property
    def field(self) -> Field:
        return _field(self.values.dtype, self.values.shape[1:], self.time)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def __len__(self) -> int:
        return len(self.values)

    def take(self, index: Index) -> "Dense":
        if isinstance(index, slice) or not self.values.flags.c_contiguous:
            return Dense(self.values[index], self.time)
        return Dense(self.values.take(index, axis=0), self.time)

    def joins(self, other: Column) -> bool:
        return type(other) is Dense and other.time == self.time

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> "Dense":
        first = parts[0].values
        out = empty((sum(map(len, parts)), *first.shape[1:]), first.dtype)
        return Dense(np.concatenate([part.values for part in parts], out=out), parts[0].time)

    @classmethod
    def permute(cls, parts: Sequence[Self], order: Permutation) -> "Dense":
        first = parts[0].values
        out = empty((len(order.destinations), *first.shape[1:]), first.dtype)
        if len(parts) == 1 and first.flags.c_contiguous:
            # Scattered reads are quicker than scattered writes. "raise" would use a buffer.
            return Dense(first.take(order.sources, axis=0, out=out, mode="clip"), parts[0].time)
        start = 0
        for part in parts:
            scatter_rows(out, order.destinations[start : start + len(part)], part.values)
            start += len(part)
        return Dense(out, parts[0].time)

    def compact(self) -> "Dense":
        return self if self.values.flags.c_contiguous else Dense(self.array(copy=True), self.time)

    def expand(self) -> "Dense":
        return self

    def array(self, *, copy: bool = False) -> Array:
        return copy_of(self.values, self.values.dtype) if copy else self.values

    def in_memory(self) -> Runs:
        return Runs(self.values, None, 1)


@lru_cache(1024)
def _field(dtype: np.dtype, shape: tuple[int, ...], time: Any) -> Field:
    """Every join and stage asks each column for it."""
    return Field(dtype.name, shape, logical=time)


def as_bits(values: Array) -> Array:
    """As `Device.upload_bits` takes them."""
    is_unsigned = values.dtype.kind == "u" and values.itemsize > 1
    return values.view(f"i{values.itemsize}") if is_unsigned else values


def scatter_rows(out: Array, destinations: Array, values: Array, kernels: Any = None) -> None:
    """`out[destinations] = values`, moving each row as one item where it is contiguous."""
    is_plain = kernels and values.size and values.flags.c_contiguous and values.dtype == out.dtype
    if is_plain and kernels.scatter_rows(out, destinations, values):
        return
    if values.ndim > 1 and values.size and values[0].flags.c_contiguous:
        row = np.dtype((np.void, values[0].nbytes))
        out = out.reshape(len(out), -1).view(row)[:, 0]
        values = values.reshape(len(values), -1).view(row)[:, 0]
    out[destinations] = values
