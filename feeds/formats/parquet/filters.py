"""`filter=`: the columns that it reads, and the rows that it keeps."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from itertools import product

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from feeds.core.errors import DataError, RecipeError, nearest_names
from feeds.formats.parquet.columns import UnitedColumn
from feeds.formats.parquet.expressions import (
    Call,
    FieldPath,
    Node,
    is_field,
    nodes_of,
    tree_of,
    with_literals,
)
from feeds.formats.parquet.footer import one_line
from feeds.formats.parquet.partitions import TEXT
from feeds.formats.parquet.spelling import spelled
from feeds.order.arrays import Array


@dataclass(frozen=True, eq=False)
class RowFilter:
    expression: pc.Expression
    paths: dict[str, list[FieldPath]]  # the columns that it reads, as the expression spells them
    kinds: dict[str, pa.DataType]  # the type in which it sees each

    def kept(self, arrays: Mapping[str, pa.Array], rows: int) -> Array:
        """The numbers of the rows for which it is true."""
        from pyarrow import acero  # it loads pandas, which only a filter then pays for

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
        spread = {path: arrays[name] for name, paths in self.paths.items() for path in paths}
        spread = {path: getattr(values, "storage", values) for path, values in spread.items()}
        return pa.table(_nested(spread) or {"": pa.nulls(rows)})

    def no_rows(self) -> dict[str, pa.Array]:
        return {name: pa.nulls(0, kind) for name, kind in self.kinds.items()}


def as_expression(given: object, call: str = "read_parquet") -> pc.Expression | None:
    """`filter=`, checked. A list of no conditions keeps every row."""
    if given is None or (isinstance(given, list | tuple) and given in ([], (), [[]])):
        return None
    with suppress(ValueError, TypeError, IndexError, pa.ArrowException):
        if isinstance(given, list | tuple | pc.Expression):
            expression = pq.filters_to_expression(given)
            tree_of(expression)
            return expression
    raise RecipeError(
        f"{call}: filter must be a pyarrow expression such as pc.field('year') >= 2020, or a "
        f"list such as [('year', '>=', 2020)], not {given!r}."
    )


def filtered_columns(expression: pc.Expression) -> dict[str, list[FieldPath]]:
    """A struct's field is field("a", "b") to pyarrow, and "a.b" everywhere else in a feed."""
    found: dict[str, list[FieldPath]] = {}
    for path in dict.fromkeys(filter(is_field, nodes_of(tree_of(expression)))):
        found.setdefault(".".join(path), []).append(path)
    return found


def bind(
    expression: pc.Expression,
    columns: Mapping[str, UnitedColumn],
    other_type: Callable[[str], pa.DataType | None],
    call: str = "read_parquet",
) -> RowFilter:
    """The filter over these columns. It may see a folder's key in `other_type(key)`."""
    nodes = nodes_of(tree_of(expression))
    paths: dict[str, list[FieldPath]] = {}
    for name, spellings in filtered_columns(expression).items():
        paths |= _columns_behind(name, spellings, columns, nodes, call)
    kinds = {name: columns[name].kind for name in paths}
    others = {n: k for n in paths if columns[n].is_folder_key and (k := other_type(n)) is not None}
    # Literals decide first: `isin` would cast its values to the key's type, and match nothing.
    literals = {name: set(_is_text_beside(name, nodes)) for name in others}
    asked = {n: kind for n, kind in others.items() if literals[n] == {kind == TEXT}}
    possible = {n: kind for n, kind in others.items() if not literals[n]}
    tried = (asked, *(asked | {n: k} for n, k in possible.items()), asked | possible, {})
    decimals = {name for name, kind in kinds.items() if pa.types.is_decimal(kind)}
    forms = [expression]
    if decimals:
        forms.append(with_literals(expression, partial(_beside_decimals, decimals)))
    failures = []
    for changes, form in product(tried, forms):
        candidate = RowFilter(form, paths, kinds | changes)
        try:
            candidate.kept(candidate.no_rows(), 0)
            return candidate
        except pa.ArrowException as error:
            failures.append(one_line(error))
    keys = "".join(
        f" The folders' key {name!r} is text; partition_types= gives it another type."
        for name in paths
        if columns[name].is_folder_key and kinds[name] == TEXT
    )
    raise RecipeError(f"{call}: cannot apply filter={spelled(expression)}: {failures[0]}.{keys}")


def _columns_behind(
    name: str,
    spellings: list[FieldPath],
    columns: Mapping[str, UnitedColumn],
    nodes: list[Node],
    call: str,
) -> dict[str, list[FieldPath]]:
    """The column of this name, or the fields of the struct."""
    inner = {n: [c.path] for n, c in columns.items() if c.path[: len(spellings[0])] == spellings[0]}
    found = {name: spellings} if name in columns else inner
    if not found:
        raise RecipeError(
            f"{call}: filter names column {name!r}, which does not exist. "
            f"{nearest_names(name, columns)}"
        )
    if name in columns:
        if problem := columns[name].problem:
            raise DataError(problem)
    elif any(one.function != "struct_field" for one in _calls_on(name, nodes)):
        raise RecipeError(f"{call}: filter tests the struct {name!r}. Test a field of it.")
    return {n: paths for n, paths in found.items() if not columns[n].problem}


def _beside_decimals(decimals: set[str], call: Call, literal: pa.Scalar) -> pa.Scalar:
    """Arrow compares a decimal column with a small integer only if that is a decimal too."""
    if not pa.types.is_integer(literal.type) or not literal.is_valid:
        return literal
    names = map(".".join, filter(is_field, nodes_of(call)))
    return literal if decimals.isdisjoint(names) else pa.scalar(Decimal(literal.as_py()))


def _calls_on(name: str, nodes: list[Node]) -> Iterator[Call]:
    for node in nodes:
        if isinstance(node, Call) and name in map(".".join, filter(is_field, node.arguments)):
            yield node


def _is_text_beside(name: str, nodes: list[Node]) -> Iterator[bool]:
    """For each literal or set that meets the column in a call, whether it is text."""
    for call in _calls_on(name, nodes):
        kinds = [node.type for node in call.arguments if isinstance(node, pa.Scalar)]
        kinds += [call.options["value_set"].values.type] if "value_set" in call.options else []
        for kind in (k.value_type if pa.types.is_dictionary(k) else k for k in kinds):
            if not pa.types.is_null(kind):
                yield kind in (pa.string(), TEXT, pa.string_view(), pa.binary())


def _nested(arrays: Mapping[FieldPath, pa.Array]) -> dict[str, pa.Array]:
    columns = {}
    for top in dict.fromkeys(path[0] for path in arrays):
        if (top,) in arrays:
            columns[top] = arrays[(top,)]
        else:
            fields = _nested({path[1:]: a for path, a in arrays.items() if path[0] == top})
            columns[top] = pa.StructArray.from_arrays(list(fields.values()), list(fields))
    return columns
