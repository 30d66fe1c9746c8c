"""A pyarrow expression as a tree, which pyarrow itself does not offer.

Arrow serialises an expression as a one-row table of its literals and options. The table's metadata
lists the nodes in prefix order.
"""

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias, TypeGuard

import pyarrow as pa
import pyarrow.compute as pc

FieldPath = tuple[str, ...]


class Call(NamedTuple):
    function: str
    arguments: list["Node"]
    options: dict[str, pa.Scalar]


Node: TypeAlias = Call | FieldPath | pa.Scalar


def tree_of(expression: pc.Expression) -> Node:
    """Raises Arrow's error for what it cannot serialise, such as a column named by its number."""
    return _parsed(_as_table(expression))[0]


def with_literals(
    expression: pc.Expression, change: Callable[[Call, pa.Scalar], pa.Scalar]
) -> pc.Expression:
    """With `change(call, literal)` in place of each literal."""
    table, sink = _as_table(expression), pa.BufferOutputStream()
    for column, call in _parsed(table)[1].items():
        table = table.set_column(column, "", pa.repeat(change(call, table.column(column)[0]), 1))
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    return expression.__reduce__()[0](sink.getvalue())


def nodes_of(tree: Node) -> list[Node]:
    """Every node from left to right, each call after its arguments."""
    found, waiting = [], [tree]  # no recursion: a list of 1,000 conditions is as deep
    while waiting:
        found.append(node := waiting.pop())
        if isinstance(node, Call):
            waiting += node.arguments
    return found[::-1]


def is_field(node: Node) -> TypeGuard[FieldPath]:
    return type(node) is tuple


def _as_table(expression: pc.Expression) -> pa.Table:
    return pa.ipc.open_file(expression.__reduce__()[1][0]).read_all()


def _parsed(table: pa.Table) -> tuple[Node, dict[int, Call]]:
    """The tree, and the call that takes each literal, by the literal's column."""
    entries = _metadata_in_order(table.schema)
    calls, literals = [Call("", [], {})], {}
    for key, text in entries:
        if key == "call":
            calls[-1].arguments.append(call := Call(text, [], {}))
            calls.append(call)
        elif key == "end":
            calls.pop()
        elif key == "options":
            options = table.column(int(text))[0]
            calls[-1].options.update((n, options[n]) for n in options if n != "_type_name")
        elif key == "literal":
            calls[-1].arguments.append(table.column(int(text))[0])
            literals[int(text)] = calls[-1]
        elif key == "nested_field_ref":
            calls[-1].arguments.append(tuple(next(entries)[1] for _ in range(int(text))))
        elif key == "field_ref":
            calls[-1].arguments.append((text,))
        else:
            raise pa.ArrowNotImplementedError(f"an expression holds a {key}")
    return calls[0].arguments[0], literals


def _metadata_in_order(schema: pa.Schema) -> Iterator[tuple[str, str]]:
    """From the FlatBuffer that Arrow's format defines, as `schema.metadata` drops repeated keys."""
    data = schema.serialize().to_pybytes()[8:]

    def number(place: int, form: str = "<i") -> int:
        return int(struct.unpack_from(form, data, place)[0])

    def member(table: int, index: int) -> int:
        place = table + number(table - number(table) + 4 + 2 * index, "<H")
        return place + number(place)

    def text(place: int) -> str:
        return str(data[place + 4 : place + 4 + number(place)], "utf-8")

    pairs = member(member(number(0), 2), 2)  # Message.header, Schema.custom_metadata
    for place in range(pairs + 4, pairs + 4 + 4 * number(pairs), 4):
        pair = place + number(place)
        yield text(member(pair, 0)), text(member(pair, 1))
