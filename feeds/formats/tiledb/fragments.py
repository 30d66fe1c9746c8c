"""What the names and footers of an array's files say about its writes."""

import hashlib
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import tiledb

from feeds.columns.exact import python_value
from feeds.core.errors import DataError
from feeds.formats.tiledb import native
from feeds.formats.tiledb.address import Address
from feeds.formats.tiledb.coverage import Bounds

_STAMPED = re.compile(r"__(\d+)_(\d+)_[0-9a-f]{32}")


class Fragment(NamedTuple):
    name: str
    start: int  # of its timestamps; they differ after consolidation
    end: int
    box: Bounds
    cells: int
    tiles: tuple[Bounds, ...] = ()  # the bounding rectangles of a sparse fragment, if asked for
    schema: str = ""  # the name of the one that it was written with


def commits_at(names: Iterable[str], timestamp: int) -> list[str]:
    """Of the names in `__commits`, those that a read at `timestamp` depends on."""
    return [name for name in names if _start(name) <= timestamp]


def fragments_at(
    address: Address, timestamp: int, tiles: bool = False
) -> tuple[list[Fragment], list[str]]:
    """The fragments that a read at `timestamp` uses, and the names of the writes up to then that
    were consolidated, and await the vacuum.
    """
    with address.errors():
        context = address.context()
        schema = tiledb.ArraySchema.load(address.uri, ctx=context)
        tiles = tiles and schema.sparse
        footers, merged = native.footers(address.uri, schema, tiles, context)
        found: list[Fragment] = []
        for uri, (start, end), box, count, inner, made_with in footers:
            if start <= timestamp < end and not _keeps_history(address, uri, schema.sparse):
                found += _merged_into(address, merged, start, timestamp)
            elif start <= timestamp:
                own = tuple(map(_box, inner))
                found.append(Fragment(_name(uri), start, end, _box(box), count, own, made_with))
    writes = [name for name in map(_name, merged) if _start(name) <= timestamp]
    return sorted(found, key=lambda fragment: (fragment.start, fragment.name)), writes


def _keeps_history(address: Address, fragment: str, is_sparse: bool) -> bool:
    """Whether a consolidated fragment has a timestamp for each cell."""
    return is_sparse and bool(address.files().is_file(f"{fragment.rstrip('/')}/t.tdb"))


def _merged_into(address: Address, uris: list[str], start: int, timestamp: int) -> list[Fragment]:
    """The fragments up to `timestamp` that were consolidated and still await the vacuum."""
    names = {_name(uri) for uri in uris} & set(address.names_in("__fragments"))
    found = []
    for name in names:
        ((first, last),) = stamps([name])
        if start <= first and last <= timestamp:
            with address.open(timestamp=(first, last)) as array:
                if box := array.nonempty_domain():
                    found.append(Fragment(name, first, last, _box(box), 0))
    if not any(fragment.start == start for fragment in found):
        raise vacuumed(address, timestamp)
    return found


def vacuumed(address: Address, timestamp: int) -> DataError:
    return DataError(
        f"{address.uri} no longer holds its cells of timestamp={timestamp}: fragments were "
        "vacuumed or deleted. Open it without timestamp= to read it as it is now, and do not "
        "vacuum an array while it is read."
    )


def _box(pairs: Any) -> Bounds:
    return tuple((plain_coordinate(first), plain_coordinate(last)) for first, last in pairs)


def birth_of(schemas: Iterable[str]) -> str:
    names = [name for name in schemas if _STAMPED.match(name)]
    return min(names, key=lambda name: (stamps([name]), name), default="")


def _name(uri: str) -> str:
    return uri.rstrip("/").rpartition("/")[2]


def _start(name: str) -> int:
    return min((start for start, _ in stamps([name])), default=0)


def stamps(names: Iterable[str]) -> list[tuple[int, int]]:
    """The ranges of time in the names of TileDB's files."""
    return [(int(m[1]), int(m[2])) for m in map(_STAMPED.match, names) if m]


def digest(*things: object) -> str:
    return hashlib.sha256(ascii(things).encode()).hexdigest()[:24]


def plain_coordinate(value: Any) -> Any:
    """A coordinate as an int, a float or bytes."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        return int(value.astype(np.int64))
    if isinstance(value, str):
        return value.encode()
    return python_value(value)


def marks_of(fragments: Iterable[Fragment]) -> bytes:
    """int64 (fragments, 3): start, end and a digest of the name. Identities depend on it."""
    marks = [(f.start, f.end, mark_of(f.name)) for f in fragments]
    return np.array(marks, np.int64).tobytes()


def mark_of(name: str) -> int:
    return int(digest(name)[:15], 16)
