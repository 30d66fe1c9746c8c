"""Arrow columns taken apart into leaves: a struct's fields, and tensors that Ray wrote.

The result is the same whether or not the process has registered a library's extension types.
"""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feeds.order.arrays import Array, offsets_of

types = pa.types
LISTS = (pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType, pa.FixedSizeListType)
RAY_TENSORS = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
RAY_RAGGED_TENSOR = "ray.data.arrow_variable_shaped_tensor"
MAX_RANK = 32


class Leaf(NamedTuple):
    path: tuple[str, ...]
    kind: pa.DataType
    width: int  # the Parquet columns that store it

    @property
    def name(self) -> str:
        return ".".join(self.path)


def leaf_types(field: pa.Field, parent: tuple[str, ...] = ()) -> Iterator[Leaf]:
    path, kind = (*parent, field.name), _storage(field.type)
    if tensor := _ray_tensor(field):
        yield Leaf(path, tensor, _width(kind))
    elif types.is_struct(kind):
        for child in kind:
            yield from leaf_types(child, path)
    elif _splits(field):
        for leaf in leaf_types(kind.value_field.with_name(field.name), parent):
            yield leaf._replace(kind=pa.large_list(leaf.kind))
    else:
        yield Leaf(path, field.type, _width(kind))


def leaf_arrays(field: pa.Field, values: pa.Array) -> Iterator[pa.Array]:
    """The values of each of `leaf_types(field)`."""
    if not _splits(field):
        yield values
        return
    values = values.storage if isinstance(values, pa.ExtensionArray) else values
    if tensor := _ray_tensor(field):
        yield _tensor_array(values, tensor)
    elif types.is_struct(values.type):
        for child, inner in zip(values.type, values.flatten(), strict=True):
            yield from leaf_arrays(child, inner)
    else:
        for inner in leaf_arrays(values.type.value_field, values.flatten()):
            yield pa.LargeListArray.from_arrays(offsets_of(list_lengths(values)), inner)


def list_lengths(lists: pa.Array) -> Array:
    """A null list has length 0."""
    lengths: Array = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
    return lengths


def _storage(kind: pa.DataType) -> pa.DataType:
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def _splits(field: pa.Field) -> bool:
    kind = _storage(field.type)
    if isinstance(kind, LISTS) and not types.is_map(kind):
        return bool(_ray_tensor(field)) or _splits(kind.value_field)
    return isinstance(kind, pa.StructType)


def _width(kind: pa.DataType) -> int:
    kind = _storage(kind)
    if not kind.num_fields:
        return 1
    return sum(_width(kind.field(i).type) for i in range(kind.num_fields))


def _ray_tensor(field: pa.Field) -> Any:
    """The Arrow type that stands for the field, if it is one of Ray's tensors."""
    kind = _storage(field.type)
    if isinstance(field.type, pa.ExtensionType):
        name, stored = field.type.extension_name, field.type.__arrow_ext_serialize__()
    elif kind.num_fields and (tags := field.metadata):
        name = tags.get(b"ARROW:extension:name", b"").decode(errors="replace")
        stored = tags.get(b"ARROW:extension:metadata", b"")
    else:
        return None
    try:
        if name in RAY_TENSORS:
            return pa.fixed_shape_tensor(kind.value_type, json.loads(stored))
        if name == RAY_RAGGED_TENSOR:
            if not 0 < (rank := json.loads(stored)) <= MAX_RANK:
                raise ValueError
            nested = kind.field("data").type.value_type
            for _ in range(rank):
                nested = pa.large_list(nested)
            return nested
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
        # Some releases of Ray pickled the shape.
        return pa.opaque(kind, "a tensor whose shape is not JSON", "Ray")
    return None


def _tensor_array(stored: pa.Array, kind: pa.DataType) -> pa.Array:
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, stored.cast(kind.storage_type))
    parts = dict(zip(stored.type.names, stored.flatten(), strict=True))
    rank = 1
    while types.is_large_list(kind := kind.value_type):
        rank += 1
    shapes = np.zeros((len(stored), rank), np.int64)
    shapes[list_lengths(parts["shape"]) > 0] = parts["shape"].flatten().to_numpy().reshape(-1, rank)
    if (shapes.prod(axis=1) != list_lengths(parts["data"])).any() or (shapes < 0).any():
        raise pa.ArrowInvalid("a tensor's shape does not fit its values")
    nested = parts["data"].flatten()
    for axis in reversed(range(rank)):
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        nested = pa.LargeListArray.from_arrays(offsets_of(lengths), nested)
    return nested
