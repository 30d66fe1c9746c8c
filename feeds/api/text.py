"""Feeds of JSON-lines and CSV files."""

import codecs
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from feeds.api.feed import Feed
from feeds.api.parquet import Path, full_paths
from feeds.core.errors import RecipeError, flag, one_of
from feeds.core.schema import column_names
from feeds.core.warning import warn
from feeds.formats.parquet.partitions import arrow_type
from feeds.formats.text.blocks import CODECS, Blocks
from feeds.formats.text.csv import Csv
from feeds.formats.text.dialect import Dialect
from feeds.formats.text.jsonl import JsonLines
from feeds.formats.text.listing import list_files
from feeds.formats.text.source import TextSource
from feeds.recipe.recipe import Recipe
from feeds.storage.stores import Stores


def read_jsonl(
    paths: Path | Iterable[Path],
    *,
    columns: str | Iterable[str] | None = None,
    types: Mapping[str, Any] | None = None,
    encoding: str = "utf-8",
    compression: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Feed:
    """A feed of files, folders or globs that hold one JSON object a line.

    It parses up to 256 MB now, to learn the keys and their types. `types` sets some, as in
    `{"score": "float32"}`. By default, a file's ending tells its `compression`.
    """
    common = _common("read_jsonl", columns, types, encoding, compression)
    return _feed(paths, JsonLines(**common), storage_options, {})


def read_csv(
    paths: Path | Iterable[Path],
    *,
    columns: str | Iterable[str] | None = None,
    types: Mapping[str, Any] | None = None,
    encoding: str = "utf-8",
    compression: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Feed:
    """As `read_jsonl`, for CSV. `options` are pyarrow's, such as `delimiter` and `skip_rows`.

    Opening reads each plain file once, to cut it outside quotes. `newlines_in_values=False` says
    that no value holds a line break, and saves that.
    """
    common = _common("read_csv", columns, types, encoding, compression)
    spans = flag("newlines_in_values", options.get("newlines_in_values", True))
    dialect = Csv(**common, options=options, records_span_lines=spans)
    return _feed(paths, dialect, storage_options, options)


def _common(call: str, columns: Any, types: Any, encoding: str, compression: Any) -> dict[str, Any]:
    one_of("compression", compression, (None, *dict.fromkeys(CODECS.values())))
    try:
        encoding = codecs.lookup(encoding).name.replace("utf-8-sig", "utf-8")
    except (LookupError, TypeError):
        raise RecipeError(f'{call}: {encoding!r} is no encoding, as "cp1252" is.') from None
    if isinstance(types, pa.Schema):
        types = dict(zip(types.names, types.types, strict=True))
    if not isinstance(types, Mapping | None):
        raise RecipeError(
            f"{call}: types must be a dict such as {{'id': 'string'}}, not {types!r}."
        )
    kinds = {name: arrow_type(given) for name, given in (types or {}).items()}
    for name in (name for name, kind in kinds.items() if kind is None):
        raise RecipeError(
            f"{call}: {(types or {})[name]!r} is no type for {name!r}. Use an Arrow type, or a "
            "name such as 'int32', 'float64', 'bool', 'string', 'date' or 'timestamp[us]'."
        )
    return {
        "columns": None if columns is None else column_names(columns, call),
        "types": kinds,
        "encoding": encoding,
        "compression": compression,
    }


def _feed(paths: Any, dialect: Dialect, storage_options: Any, options: Mapping[str, Any]) -> Feed:
    places, stores = full_paths(paths, dialect.call), Stores(storage_options)
    where = repr(places[0]) if len(places) == 1 else f"[{places[0]!r} and {len(places) - 1:,} more]"
    chosen = {**options, "types": {name: str(kind) for name, kind in sorted(dialect.types.items())}}
    selection = ", ".join(f"{n}={value!r}" for n, value in sorted(chosen.items()) if value != {})
    files = list_files(places, stores, dialect.endings)
    source = TextSource(files, Blocks(dialect, stores), where, selection)
    for remark in source.remarks():
        warn(remark)
    return Feed(Recipe(source))
