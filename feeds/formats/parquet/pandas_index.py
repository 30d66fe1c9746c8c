"""An evenly spaced index, which pandas keeps in a file's metadata and not in a column."""

import json
from typing import NamedTuple

_KEY = b'"index_columns":'


class RangeIndex(NamedTuple):
    name: str
    values: range


def named_range_index(pandas_metadata: bytes) -> RangeIndex | None:
    # Only the start is parsed: the rest describes every column, and there may be 10,000 files.
    text = pandas_metadata.partition(_KEY)[2].lstrip()[:4096].decode(errors="replace")
    try:
        (index,), _ = json.JSONDecoder().raw_decode(text)
        values = range(index["start"], index["stop"], index["step"])
        fits = max(map(abs, (values.start, values.stop, values.step))) < 2**63 and len(values) >= 0
        is_named = index["kind"] == "range" and index["name"] is not None
        return RangeIndex(str(index["name"]), values) if is_named and fits else None
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None  # no pandas file, or its index is stored as columns
