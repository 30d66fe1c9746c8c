"""Rows in the types that were declared, that earlier calls decided, or that a mix shares."""

from collections.abc import Mapping

from feeds.columns.fields import common_field, has_values, in_field
from feeds.columns.rows import Rows
from feeds.core.errors import DataError, RecipeError
from feeds.core.schema import Field, Schema
from feeds.core.warning import warn


def undecided(rows: Rows) -> set[str]:
    """The columns that hold only nulls and empty lists, so that their type is a guess."""
    return {name for name, column in rows.columns.items() if not has_values(column)}


def conform(rows: Rows, schema: Schema) -> Rows:
    """The columns that `schema` names, in its fields. Others stay as they are. No value changes.

    A column without values takes any type, lists take any shape that they all have, and a time
    takes any unit that holds it. Another dtype is a DataError.
    """
    columns = dict(rows.columns)
    for name in filter(schema.__contains__, rows.columns):
        column, field = columns[name], schema[name]
        if (own := column.field) == field and own.logical == field.logical:
            continue
        subject = f"column {name!r}{rows.where}"
        if (fitted := in_field(column, field, subject)) is None:
            raise DataError(
                f"{subject} is {own}, which does not fit the {field} that is expected. Return "
                "that type, or declare the one that you return."
            )
        columns[name] = fitted
    return rows.with_columns(columns)


def settled(known: Schema, rows: Rows) -> tuple[Schema, Rows]:
    """What is known of a function's columns after one more result, and that result in those types.

    A column joins `known` with its first value, and an axis varies once it has been seen to. Types
    that clash are left for `require_same_schema` to report.
    """
    found, wanted = dict(known), {}
    for name, column in rows.columns.items():
        own, before = column.field, known.get(name)
        if before is None:
            if has_values(column):
                found[name] = own
        elif own != before or own.logical != before.logical:
            if not has_values(column):
                wanted[name] = before
            elif (common := common_field(before, own)) is not None:
                # Earlier rows have left in their unit, so later ones must keep to it.
                keeps_unit = own.dtype == "int64" and common.logical is not None
                logical = before.logical if keeps_unit else common.logical
                found[name] = wanted[name] = Field(own.dtype, common.shape, logical=logical)
    return found, conform(rows, wanted) if wanted else rows


def mixed_schema(schemas: Mapping[str, Schema]) -> Schema:
    """The columns of a mix of these feeds, to which each feed's rows are conformed."""
    (first, schema), *others = schemas.items()
    mixed = dict(schema)
    for name, other in others:
        for column in {**schema, **other}:
            ours, its = mixed.get(column), other.get(column)
            said = (
                f"mix: column {column!r} is {_described(ours)} in {first!r} and "
                f"{_described(its)} in {name!r}"
            )
            if ours is None or its is None or (common := common_field(ours, its)) is None:
                raise RecipeError(f"{said}. Match them with select, rename or cast.")
            if common.dtype == "int64" and (ours.logical is None) != (its.logical is None):
                warn(
                    f"{said}, so the numbers are mixed as they are, without a unit. If they count "
                    f'the same unit, add .cast({{"{column}": "int64"}}) to both feeds.'
                )
            elif getattr(common.time, "tz", None) and (_is_naive(ours) or _is_naive(its)):
                warn(f"{said}. Times without a zone are taken as UTC; a map can give them another.")
            mixed[column] = common
    return mixed


def _is_naive(field: Field) -> bool:
    return getattr(field.time, "tz", None) is None


def _described(field: Field | None) -> str:
    return "absent" if field is None else field.described
