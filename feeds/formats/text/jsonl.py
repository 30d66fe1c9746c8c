"""JSON lines."""

import codecs
import re
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.json as json

from feeds.formats.text.dialect import Data, Dialect, Header, Kinds

types = pa.types
FIRST_LETTER = re.compile(rb"\S")
NULL_LINE = re.compile(rb"\n[ \t\r]*null")


@dataclass(frozen=True, kw_only=True)
class JsonLines(Dialect):
    call: str = "read_jsonl"
    endings: tuple[str, ...] = (".jsonl", ".ndjson", ".json")

    def infer(self, block: Data, header: Header) -> pa.Table:
        is_declared = self.columns is not None and self.types.keys() >= set(self.columns)
        return _read(block, dict(self.types), "ignore" if is_declared else "infer")

    def unite(self, a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
        schemas = [pa.schema({"": _times_as_text(kind)}) for kind in (a, b)]
        try:
            return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        except pa.ArrowException:
            return None

    def parse(self, block: Data, header: Header, kinds: Kinds, *, are_all: bool) -> pa.Table:
        return _read(block, kinds, "error" if are_all else "ignore")

    def remedy(self, failure: str) -> str:
        if "unexpected field" in failure:
            return "Name the key in types=, or the keys to read in columns=."
        if "Column()" not in failure and ("changed from" in failure or "convert" in failure):
            return (
                "Give the key a type that fits in types=, or name the others there and in columns=."
            )
        return (
            "Each line must be one JSON object, with null in place of NaN and Infinity. For a file "
            "that is not UTF-8, pass encoding=."
        )


def _read(block: Data, kinds: Kinds, others: str) -> pa.Table:
    block = block[3:] if block[:3] == codecs.BOM_UTF8 else block
    if not (first := FIRST_LETTER.search(block)):
        return pa.schema(kinds).empty_table()
    if first[0] != b"{":  # some releases of pyarrow crash on a first line of null
        raise pa.ArrowInvalid("it is not a JSON object")
    # The parser knows no dates or times of day, and only a cast can make them.
    late = {n: k for n, k in kinds.items() if types.is_date(k) or types.is_time(k)}
    schema = pa.schema(kinds | dict.fromkeys(late, pa.string()))
    table = json.read_json(
        pa.BufferReader(block),
        json.ReadOptions(use_threads=False, block_size=len(block) + 1),
        json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=others),
    )
    # They take a later one for a row of nulls.
    if all(values.null_count for values in table.columns) and NULL_LINE.search(block):
        raise pa.ArrowInvalid("it is not a JSON object")
    table.validate(full=True)  # the parser lets bytes through that are not UTF-8
    for name, kind in late.items():
        table = table.set_column(table.column_names.index(name), name, table[name].cast(kind))
    return table


def _times_as_text(kind: pa.DataType) -> pa.DataType:
    """pyarrow takes a string for a time if it looks like one."""
    if types.is_struct(kind):
        return pa.struct([child.with_type(_times_as_text(child.type)) for child in kind])
    if types.is_list(kind):
        return pa.list_(_times_as_text(kind.value_type))
    return pa.string() if types.is_timestamp(kind) else kind
