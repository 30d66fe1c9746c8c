"""Rows as the Arrow table that a writer stores, from which they can be read again unchanged."""

from collections import defaultdict
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from feeds.columns.arrow import rows_to_arrow
from feeds.columns.fields import nulls_of
from feeds.columns.leaves import list_lengths, lists_of
from feeds.columns.logical import with_logical
from feeds.columns.rows import Rows
from feeds.core.schema import Schema


class _Member(NamedTuple):
    names: list[str]  # the parts of the column's name, below the struct that is being made
    nesting: tuple[str, ...]  # what lies between each part and the next
    values: pa.Array


def stored_table(rows: Rows, schema: Schema) -> pa.Table:
    """With the times, decimals, structs and maps of the feed's `schema`, and with null lists.

    Lists that are no longer aligned become a struct of lists, which is read as the same columns.
    """
    columns = {
        name: with_logical(rows[name], field.logical, f"column {name!r}{rows.where}")
        for name, field in schema.items()
    }
    flat = rows_to_arrow(rows.with_columns(columns), "stored")
    members = [
        _member(name, schema, values.chunk(0))
        for name, values in zip(columns, flat.columns, strict=True)
    ]
    return pa.table(_children(members))


def stored_schema(schema: Schema) -> pa.Schema:
    """That of `stored_table`, for no rows."""
    rows = Rows({name: nulls_of(field, 0) for name, field in schema.items()}, 0)
    return stored_table(rows, schema).schema


def _member(name: str, schema: Schema, values: pa.Array) -> _Member:
    first, *rest = name.split(".")
    if len(rest) != len(schema[name].nesting):
        return _Member([name], (), values)
    names, nesting = [first], []
    for part, between in zip(rest, schema[name].nesting, strict=True):
        if between and ".".join(names) not in schema:
            names.append(part)
            nesting.append(between)
        else:
            names[-1] += f".{part}"
    return _Member(names, tuple(nesting), values)


def _children(members: list[_Member]) -> dict[str, pa.Array]:
    groups = defaultdict(list)
    for member in members:
        groups[member.names[0]].append(member)
    return {
        name: _nested(group, group[0].nesting[0].split()) if group[0].nesting else group[0].values
        for name, group in groups.items()
    }


def _nested(members: list[_Member], wrappers: list[str]) -> pa.Array:
    lists = members[0].values
    if wrappers[0] == "struct" or not _are_aligned(members):
        fields = _children([_Member(m.names[1:], m.nesting[1:], m.values) for m in members])
        return pa.StructArray.from_arrays(list(fields.values()), list(fields))
    inner = [member._replace(values=member.values.flatten()) for member in members]
    items = _nested(inner, wrappers[1:] or ["struct"])
    nested = lists_of(items, lists)
    is_map = wrappers[0] == "map" and sorted(items.type.names) == ["key", "value"]
    if not is_map or items.field("key").null_count:
        return nested
    offsets, nulls = nested.offsets.cast(pa.int32()), nested.is_null()
    return pa.MapArray.from_arrays(offsets, items.field("key"), items.field("value"), mask=nulls)


def _are_aligned(members: list[_Member]) -> bool:
    if not all(pa.types.is_large_list(member.values.type) for member in members):
        return False
    first, *others = (member.values for member in members)
    return all(
        (list_lengths(first) == list_lengths(other)).all()
        and pc.is_null(first).equals(pc.is_null(other))
        for other in others
    )
