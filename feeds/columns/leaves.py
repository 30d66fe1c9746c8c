"""Arrow columns taken apart into leaves: a struct's fields, a map's keys and values, and the
tensors and vectors that Ray, Hugging Face and Spark write.

The result is the same whether or not the process has registered a library's extension types.
"""

import json
import re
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
HUGGING_FACE_ARRAY = re.compile(r"datasets\.[\w.]*Array\dDExtensionType")
MAX_RANK = 32
SPARK_VECTOR = pa.opaque(
    pa.struct(
        {
            "type": pa.int8(),
            "size": pa.int32(),
            "indices": pa.large_list(pa.int32()),
            "values": pa.large_list(pa.float64()),
        }
    ),
    "VectorUDT",
    "Spark",
)


class Leaf(NamedTuple):
    path: tuple[str, ...]
    kind: pa.DataType
    width: int  # the Parquet columns that store it; 0 for a field of the vector before it
    parents: tuple[str, ...] = ()  # what each name of the path but the last is, as in `nesting`

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def nesting(self) -> tuple[str, ...]:
        """As in Field."""
        kinds = zip(self.path, (*self.parents, ""), strict=True)
        dots = [one for name, kind in kinds for one in [*[""] * name.count("."), kind]]
        return tuple(dots[:-1]) if self.parents else ()


def leaf_types(field: pa.Field) -> Iterator[Leaf]:
    kind = _storage(field.type)
    if whole := _whole_type(field):
        yield Leaf((field.name,), whole, _width(kind))
        for child in SPARK_VECTOR.storage_type if whole == SPARK_VECTOR else ():
            yield Leaf((field.name, child.name), child.type, 0, ("",))
    elif types.is_struct(kind):
        for leaf in (leaf for child in kind for leaf in leaf_types(child)):
            yield leaf._replace(path=(field.name, *leaf.path), parents=("struct", *leaf.parents))
    elif _splits(field):
        for leaf in leaf_types(kind.field(0).with_name(field.name)):
            own = ["map" if types.is_map(kind) else p and f"list {p}" for p in leaf.parents[:1]]
            yield leaf._replace(kind=pa.large_list(leaf.kind), parents=(*own, *leaf.parents[1:]))
    else:
        yield Leaf((field.name,), field.type, _width(kind))


def leaf_arrays(field: pa.Field, values: pa.Array) -> Iterator[pa.Array]:
    """The values of each of `leaf_types(field)`."""
    if not _splits(field):
        yield values
        return
    values = values.storage if isinstance(values, pa.ExtensionArray) else values
    if whole := _whole_type(field):
        yield (array := _whole_array(values, whole))
        if whole == SPARK_VECTOR:
            layout, size, indices, cells = array.storage.flatten()
            # Spark stores nulls for a dense vector's size and indices, which a batch cannot hold.
            indices = type(indices).from_arrays(
                offsets_of(list_lengths(indices)), indices.flatten()
            )
            size = pc.coalesce(size, pc.list_value_length(cells).cast(size.type))
            yield from (layout, size, indices, cells)
    elif types.is_struct(values.type):
        for child, inner in zip(values.type, values.flatten(), strict=True):
            yield from leaf_arrays(child, inner)
    else:
        item = values.type.field(0)
        values = values.view(pa.list_(item)) if types.is_map(values.type) else values
        for inner in leaf_arrays(item, values.flatten()):
            yield lists_of(inner, values)


def lists_of(items: pa.Array, lists: pa.Array) -> pa.Array:
    """`lists`, with these items in place of its own."""
    nulls = lists.is_null() if lists.null_count else None
    return pa.LargeListArray.from_arrays(offsets_of(list_lengths(lists)), items, mask=nulls)


def list_lengths(lists: pa.Array) -> Array:
    """A null list has length 0."""
    lengths: Array = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
    return lengths


def _storage(kind: pa.DataType) -> pa.DataType:
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def _splits(field: pa.Field) -> bool:
    kind = _storage(field.type)
    if types.is_map(kind) or types.is_struct(kind):
        return True
    return isinstance(kind, LISTS) and (bool(_whole_type(field)) or _splits(kind.value_field))


def _width(kind: pa.DataType) -> int:
    kind = _storage(kind)
    if not kind.num_fields:
        return 1
    return sum(_width(kind.field(i).type) for i in range(kind.num_fields))


def _is_spark_vector(kind: pa.DataType) -> bool:
    """Spark names the type only in the file's metadata, which tools that copy the data drop."""
    known = SPARK_VECTOR.storage_type
    if not types.is_struct(kind) or kind.names != known.names:
        return False
    found = (
        pa.large_list(f.type.value_type) if isinstance(f.type, LISTS) else f.type for f in kind
    )
    return [*found] == [child.type for child in known]


def _whole_type(field: pa.Field) -> Any:
    """The Arrow type that stands for the field, if it is a library's tensor or vector."""
    kind = _storage(field.type)
    if _is_spark_vector(kind):
        return SPARK_VECTOR
    if isinstance(field.type, pa.ExtensionType):
        name, stored = field.type.extension_name, field.type.__arrow_ext_serialize__()
    elif kind.num_fields and (tags := field.metadata):
        name = tags.get(b"ARROW:extension:name", b"").decode(errors="replace")
        stored = tags.get(b"ARROW:extension:metadata", b"")
    else:
        return None
    if HUGGING_FACE_ARRAY.fullmatch(name):
        return _hugging_face_array(kind, stored)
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


def _hugging_face_array(kind: pa.DataType, stored: bytes) -> pa.DataType | None:
    """Nested lists, whose shape only the metadata tells. If that is damaged, they stay lists."""
    try:
        shape, _ = json.loads(stored)
        for _ in shape:
            kind = kind.value_type
        for size in reversed(shape):
            kind = pa.large_list(kind) if size is None else pa.list_(kind, max(size, 0))
    except (ValueError, TypeError, AttributeError, OverflowError):
        return None
    return kind


def _whole_array(stored: pa.Array, kind: pa.DataType) -> pa.Array:
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, stored.cast(kind.storage_type))
    if not types.is_struct(stored.type):
        return stored.cast(kind)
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
