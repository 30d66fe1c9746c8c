"""An evenly spaced index, which pandas keeps in a file's metadata and not in a column."""

import json

_KEY = b'"index_columns":'


def named_ranges(pandas_metadata: bytes) -> dict[str, range]:
    """The index, or the levels of one, that have a name and are stored as a range."""
    # Only the start is parsed: the rest describes every column, and there may be 10,000 files.
    text = pandas_metadata.partition(_KEY)[2].lstrip()[:4096].decode(errors="replace")
    try:
        levels = json.JSONDecoder().raw_decode(text)[0] if text else ()
        ranges = {
            str(level["name"]): range(level["start"], level["stop"], level["step"])
            for level in levels
            if isinstance(level, dict) and level["kind"] == "range" and level["name"] is not None
        }
    except (ValueError, TypeError, KeyError, RecursionError):
        return {}
    return {n: r for n, r in ranges.items() if max(map(abs, (r.start, r.stop, r.step))) < 2**62}
