"""CSV."""

import codecs
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as csv

from feeds.core.errors import RecipeError, nearest_names
from feeds.core.warning import warn
from feeds.formats.parquet.widening import wider
from feeds.formats.text.dialect import Data, Dialect, Header, Kinds

READING = ("skip_rows", "skip_rows_after_names", "column_names", "autogenerate_column_names")
PARSING = ("delimiter", "quote_char", "double_quote", "escape_char", "newlines_in_values")
CONVERTING = (
    *("null_values", "true_values", "false_values", "decimal_point", "timestamp_parsers"),
    *("strings_can_be_null", "quoted_strings_can_be_null"),
)
OPTIONS = (*READING, *PARSING, *CONVERTING)
SAMPLED_VALUES = 1000
# For warnings only: what pyarrow leaves as text stays text.
NUMBER = r"^ *[-+]?[$€£]?-?\d+([,. ]\d{3})*([.,]\d+)? *[%€]? *$"
DATE = r"^ *(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](\d\d?|[A-Z][a-z]{2})[-/. ]\d{4})( *$|[ T]\d\d?:)"
BLANK = re.compile(rb"(?:%b)?[\r\n]*+" % codecs.BOM_UTF8)


@dataclass(frozen=True, kw_only=True)
class Csv(Dialect):
    call: str = "read_csv"
    endings: tuple[str, ...] = (".csv", ".tsv")
    options: Mapping[str, Any]

    def __post_init__(self) -> None:
        for name, value in self.options.items():
            if name not in OPTIONS:
                raise RecipeError(
                    f"read_csv has no option {name!r}. {nearest_names(name, OPTIONS)}"
                )
            if isinstance(value, str) and name.endswith(("_values", "_names", "_parsers")):
                raise RecipeError(f"read_csv: {name} cannot be text, as {value!r} is.")
        try:
            csv.ReadOptions(**self._given(READING)).validate()
            self._parsing().validate()
            csv.ConvertOptions(**self._given(CONVERTING))
        except (TypeError, ValueError, OverflowError) as error:
            raise RecipeError(f"read_csv cannot take {dict(self.options)}: {error}.") from None

    def whole_records(self, block: bytes) -> int:
        end = block.rfind(b"\n") + 1
        while (closed := self._closed(block, end)) < end:
            end = block.rfind(b"\n", 0, closed) + 1
        return end

    def header(self, first_block: Data) -> Header:
        return tuple(self._read(first_block, None, {}).column_names)

    def infer(self, block: Data, header: Header) -> pa.Table:
        block = bytes(block)
        if self._closed(block, len(block)) < len(block):  # pyarrow would take the rest for a value
            raise pa.ArrowInvalid("a quote is never closed")
        table = self._read(block, header, self.types)
        for field in table.schema:
            is_chosen = self.columns is None or field.name in self.columns
            if pa.types.is_binary(field.type) and is_chosen and field.name not in self.types:
                raise pa.ArrowInvalid(f"column {field.name!r} holds invalid UTF8")
            if pa.types.is_string(field.type) and is_chosen and field.name not in self.types:
                _warn_of_text(field.name, table[field.name])
        if spaced := [name for name in table.column_names if name != name.strip()]:
            warn(
                f"Column {spaced[0]!r} has a space around its name. read_csv keeps such spaces, in "
                "text too, and a quote after one opens no value. Remove them, or name the columns "
                "with column_names= and skip_rows=1."
            )
        empty = b"\n" + self._parsing().delimiter.encode() * (table.num_columns - 1)
        if table.num_columns > 1 and (empty + b"\n" in block or empty + b"\r" in block):
            warn(
                "read_csv found lines of separators alone, as spreadsheets write them, and reads "
                "each as a row of nulls. Delete them, or leave them out with filter."
            )
        return table

    def unite(self, a: pa.DataType, b: pa.DataType) -> pa.DataType:
        if a == b or pa.null() in (a, b):
            return b if a == pa.null() else a
        is_zoned = {bool(getattr(kind, "tz", None)) for kind in (a, b)}
        is_apart = {pa.bool_(), pa.string()} & {a, b} or len(is_zoned) > 1
        common = None if is_apart else wider(a, b)
        return pa.string() if common is None else common

    def parse(self, block: Data, header: Header, kinds: Kinds, *, are_all: bool) -> pa.Table:
        table = self._read(block, header, kinds, [] if are_all else list(kinds))
        if new := [name for name in table.column_names if name not in kinds]:
            raise pa.ArrowInvalid(f"it has a new column {new[0]!r}")
        for name in kinds.keys() - set(table.column_names):
            table = table.append_column(name, pa.nulls(len(table), kinds[name]))
        return table

    def remedy(self, failure: str) -> str:
        if "UTF8" in failure:
            return 'Pass the encoding=, such as "cp1252" or "utf-16", or the compression=.'
        if "conversion error" in failure:
            return "Give the column a type that fits in types=, or pass null_values=."
        if "new column" in failure:
            return "Name it in types=, or the columns to read in columns=."
        if "quote" in failure:
            return "Mend the line, or pass quote_char=False if quotes are plain text."
        return (
            "Pass delimiter= for another separator, skip_rows= for lines above the header, or "
            "column_names= with skip_rows=1 to name the columns; or mend the line."
            + " Quoted line breaks need newlines_in_values=True."
            * (not self.records_span_lines)
        )

    def _given(self, names: tuple[str, ...]) -> dict[str, Any]:
        return {name: self.options[name] for name in names if name in self.options}

    def _parsing(self) -> csv.ParseOptions:
        return csv.ParseOptions(**self._given(PARSING) | {"newlines_in_values": True})

    def _read(
        self, block: Data, header: Header, kinds: Mapping[str, Any], only: list[str] | None = None
    ) -> pa.Table:
        if BLANK.fullmatch(block):
            return pa.schema({name: kinds[name] for name in only or ()}).empty_table()
        if 0 in block[:4]:
            raise pa.ArrowInvalid("it is not UTF8 text")
        if block[-1:] != b"\n":  # or a lone header is refused
            block = bytes(block) + b"\n"
        reading = self._given(READING) if header is None else {"column_names": header}
        table = csv.read_csv(
            pa.BufferReader(block),
            csv.ReadOptions(use_threads=False, block_size=len(block) + 1, **reading),
            self._parsing(),
            csv.ConvertOptions(
                column_types=dict(kinds),
                include_columns=only,
                include_missing_columns=True,
                **self._given(CONVERTING),
            ),
        )
        if header is None and not only:
            self._check_names(table)
        return table

    def _check_names(self, table: pa.Table) -> None:
        try:
            names = table.column_names
        except UnicodeDecodeError:
            raise pa.ArrowInvalid("the header holds invalid UTF8") from None
        if len(set(names)) < len(names) or "" in names[1:]:  # pandas leaves its index unnamed
            raise pa.ArrowInvalid(f"the header has empty or repeated names: {names!r:.100}")
        if len(names) == 1 and "delimiter" not in self.options and set(names[0]) & set(";\t|"):
            raise pa.ArrowInvalid(f"the header is the one name {names[0]!r:.100}")

    def _closed(self, block: bytes, end: int) -> int:
        """`end`, or the place of a quote that is still open there. pyarrow does not tell."""
        parsing = self._parsing()
        quote, escape = (
            c.encode() if c else b"" for c in (parsing.quote_char, parsing.escape_char)
        )
        if not self.records_span_lines or not any(c and c in block for c in (quote, escape)):
            return end
        parts = {b"Q": quote, b"E": escape, b"D": parsing.delimiter.encode()}
        escaped = b"|E." if escape else b""
        doubled = b"|QQ" if parsing.double_quote else b""
        quoted = rb"|(?<![^D\r\n])Q(?:[^QE]++%b%b)*+Q|(?<=[^D\r\n])Q" % (escaped, doubled)
        # An escaped line end ends no record, and a quote after an escaped letter opens no value.
        outside = rb"|E(?:[^\n]|\n(?=.))" + b"Q*+" * bool(quote) if escape else b""
        pattern = rb"(?:[^QE]++%b%b)*+" % (outside, quoted if quote else b"")
        pattern = re.sub(b"[QED]", lambda letter: re.escape(parts[letter[0]]), pattern)
        start = len(codecs.BOM_UTF8) * block.startswith(codecs.BOM_UTF8)
        found = re.match(pattern, memoryview(block)[start:end], re.DOTALL)
        assert found
        return min(start + found.end(), end)


def _warn_of_text(name: str, texts: pa.ChunkedArray) -> None:
    def are_mostly(pattern: str) -> bool:
        found = pc.match_substring_regex(texts[:SAMPLED_VALUES], pattern)
        return bool((pc.mean(found).as_py() or 0) > 0.5)

    if are_mostly(DATE):
        warn(
            f"Column {name!r} is read as text, although it holds mostly dates. Give their form, "
            f"as in timestamp_parsers=['%d/%m/%Y'], or keep the text with "
            f"types={{{name!r}: 'string'}}."
        )
    elif are_mostly(NUMBER):
        warn(
            f"Column {name!r} is read as text, although it holds mostly numbers. With "
            f"types={{{name!r}: 'float64'}} an error names the odd line; 'string' keeps the text. "
            "A decimal comma needs decimal_point=','."
        )
