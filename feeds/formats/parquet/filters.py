"""`filter=`: the columns that it reads, and the rows that it keeps."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import acero

from feeds.core.errors import DataError, RecipeError, nearest_names
from feeds.formats.parquet.columns import UnitedColumn
from feeds.formats.parquet.footer import one_line
from feeds.order.arrays import Array

Path = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class RowFilter:
    expression: pc.Expression
    paths: dict[str, Path]  # the columns that it reads, each as the expression spells it

    def kept(self, arrays: Mapping[str, pa.Array], rows: int) -> Array:
        """The numbers of the rows for which it is true."""
        nodes = [
            acero.Declaration(
                "table_source", acero.TableSourceNodeOptions(self.table(arrays, rows))
            ),
            acero.Declaration("project", acero.ProjectNodeOptions([self.expression])),
        ]
        mask = acero.Declaration.from_sequence(nodes).to_table(use_threads=False).column(0)
        if not pa.types.is_boolean(mask.type):
            raise pa.ArrowTypeError(f"it gives {mask.type}, not true or false")
        kept: Array = mask.fill_null(False).to_numpy().nonzero()[0]
        return kept

    def table(self, arrays: Mapping[str, pa.Array], rows: int) -> pa.Table:
        columns = _nested({path: arrays[name] for name, path in self.paths.items()})
        return pa.table(columns or {"": pa.nulls(rows)})


def as_expression(given: object) -> pc.Expression:
    if isinstance(given, pc.Expression):
        return given
    try:
        if isinstance(given, list):
            return pq.filters_to_expression(given)
    except (ValueError, TypeError, IndexError, pa.ArrowException):
        pass
    raise RecipeError(
        f"read_parquet: filter must be a pyarrow expression such as pc.field('year') >= 2020, or a "
        f"list such as [('year', '>=', 2020)], not {given!r}."
    )


def mentioned(
    expression: pc.Expression | None, columns: Mapping[str, UnitedColumn]
) -> dict[str, UnitedColumn]:
    """The columns that the expression reads, and maybe a few more."""
    if expression is None:
        return {}
    text = str(expression)
    return {n: c for n, c in columns.items() if n in text or f"Name({c.path[-1]})" in text}


def bind(expression: pc.Expression, columns: Mapping[str, UnitedColumn]) -> RowFilter:
    """Finds the columns that the expression reads, as those that it fails without."""
    text = str(expression)
    for name in re.findall(r"is_(?:null|valid)\(([^,()]+)[,)]", text):
        if name not in columns and any(column.path[0] == name for column in columns.values()):
            raise RecipeError(
                f"read_parquet: filter tests the struct {name!r}. Test a field of it."
            )
    likely = mentioned(expression, columns)
    empty = {name: pa.nulls(0, column.kind) for name, column in likely.items()}
    # A struct's field is field("a", "b") to pyarrow, and "a.b" everywhere else in a feed.
    paths = {
        name: (name,) if name in text else column.path
        for name, column in likely.items()
        if not column.problem
    }
    if failure := _failure(RowFilter(expression, paths), empty):
        missing = re.match(
            r"No match for FieldRef\.(?:Name|Nested)\((.*?)\) in ", failure, re.DOTALL
        )
        if not missing:
            raise RecipeError(
                f"read_parquet: cannot apply filter={describe(expression)}: {failure}."
            )
        name = ".".join(re.findall(r"FieldRef\.Name\((.*?)\)", missing[1])) or missing[1]
        if name in columns and (problem := columns[name].problem):
            raise DataError(problem)
        raise RecipeError(
            f"read_parquet: filter names column {name!r}, which does not exist. "
            f"{nearest_names(name, columns)}"
        )
    for name in list(paths):
        others = {other: path for other, path in paths.items() if other != name}
        if not _failure(RowFilter(expression, others), empty):
            paths = others
    return RowFilter(expression, paths)


def describe(expression: pc.Expression) -> str:
    """One line that is the same in every process, even if the values of `isin` came from a set."""
    text = str(expression)
    if "value_set=" not in text:
        return text
    stored = pa.ipc.open_file(expression.__reduce__()[1][0]).read_all()
    options: list[Any] = [c[0].as_py() for c in stored.columns if pa.types.is_struct(c.type)]
    sets = [sorted(set(map(str, one.get("value_set") or ()))) for one in options]
    digest = hashlib.sha256(repr(sets).encode()).hexdigest()[:12]
    short = re.sub(r"\{value_set=.*?null_matching_behavior=\w+\}", "...", text, flags=re.DOTALL)
    return f"{short} with values {digest}"


def _failure(candidate: RowFilter, empty: Mapping[str, pa.Array]) -> str | None:
    try:
        candidate.kept(empty, 0)
    except pa.ArrowException as error:
        return one_line(error)
    return None


def _nested(arrays: Mapping[Path, pa.Array]) -> dict[str, pa.Array]:
    columns = {}
    for top in dict.fromkeys(path[0] for path in arrays):
        if (top,) in arrays:
            columns[top] = arrays[(top,)]
        else:
            fields = _nested({path[1:]: a for path, a in arrays.items() if path[0] == top})
            columns[top] = pa.StructArray.from_arrays(list(fields.values()), list(fields))
    return columns
