"""An array as it was at one time, for any process.

`Snapshot.take` runs once, where the source is opened. Its `pinned` is small, and goes to the tasks.
"""

import copy
import hashlib
import os
import re
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tiledb

from feeds.columns.exact import python_value
from feeds.core.errors import DataError, whole_number
from feeds.formats.tiledb.address import Address

T = TypeVar("T")
Box = tuple[tuple[Any, Any], ...]  # (first, last) for each dimension; times are integers

CHANGED_REMEDY = (
    "If the array was written to since, open it with the timestamp= that the state had, as shown."
)
_STAMPED = re.compile(r"__(\d+)_(\d+)_[0-9a-f]{32}")


class Fragment(NamedTuple):
    name: str
    start: int  # of its timestamps; they differ after consolidation
    end: int
    box: Box
    cells: int
    tiles: tuple[Box, ...] = ()  # the bounding rectangles of a sparse fragment, if asked for
    schema: str = ""  # the name of the one that it was written with


@dataclass(frozen=True)
class Pinned:
    """A picklable array at a timestamp. A process opens it once, and checks that it is the same."""

    address: Address
    timestamp: int
    birth: str  # the name of its first schema, which a copy shares and no other array does
    marks: bytes = field(repr=False)  # int64 (fragments, 3): start, end, a digest of the name
    rows: tuple[Any, Any] | None  # the first and last coordinate written on the first dimension
    needs_fragments: bool = False  # its rows' order depends on them, so none may be consolidated

    @property
    def uri(self) -> str:
        return self.address.uri

    def read(self, action: Callable[[Any], T]) -> T:
        """`action(array)` on the open `tiledb.Array`. It may run twice, and must not close it."""
        try:
            return self._read_open(action)
        except DataError:
            # A vacuum pulls files from under an open array. Opening it again tells whether the
            # same cells are still there.
            if self._marks(_fragments(self.address, self.timestamp)) == self.marks:
                raise
        _opened.cache_clear()
        return self._read_open(action)

    def read_once(self, action: Callable[[Any], T]) -> T:
        """The same for planning: it closes the array, as an open one blocks `delete_fragments`."""
        with self.address.errors(), self._open() as array:
            return action(array)

    def _read_open(self, action: Callable[[Any], T]) -> T:
        with self.address.errors():
            array, lock = _opened(self, os.getpid())
            with lock:  # queries load and free metadata that an open array shares
                return action(array)

    def _open(self) -> Any:
        return tiledb.open(self.uri, timestamp=self.timestamp, ctx=self.address.context())

    def _verify(self, is_sparse: bool) -> None:
        """TileDB itself would give fill values for what is gone, and show a backdated write."""
        if _birth(self.address) != self.birth:
            raise DataError(f"{self.uri} was replaced after it was opened. Open it again.")
        fragments = _fragments(self.address, self.timestamp)
        if (marks := self._marks(fragments)) == self.marks:
            return
        then, now = (np.frombuffer(m, np.int64).reshape(-1, 3) for m in (self.marks, marks))
        gone = then[~np.isin(then[:, 2], now[:, 2])]
        merged = np.zeros(len(gone), bool)
        for index in np.flatnonzero(~np.isin(now[:, 2], then[:, 2])):
            new = fragments[index]
            inside = (gone[:, 0] >= new.start) & (gone[:, 1] <= new.end)
            merged |= inside
            first, last = new.box[0]
            is_apart = not self.rows or last < self.rows[0] or first > self.rows[1]
            if not inside.any() and (is_sparse or not is_apart):
                raise DataError(
                    f"{self.uri} got a write dated {new.start} after it was opened at "
                    f"timestamp={self.timestamp}, which changes its rows. Open it again when its "
                    "writers have finished."
                )
        if self.needs_fragments and merged.all():
            raise DataError(
                f"{self.uri} was consolidated after it was opened, which can change the order of "
                "its duplicates. Open it again."
            )
        if not merged.all():
            raise _vacuumed(self.address, self.timestamp)

    @staticmethod
    def _marks(fragments: Iterable[Fragment]) -> bytes:
        marks = [(f.start, f.end, int(digest(f.name)[:15], 16)) for f in fragments]
        return np.array(marks, np.int64).tobytes()


@dataclass(frozen=True, eq=False)
class Snapshot:
    """What an array held at a time. Two openings with no write between them find the same."""

    pinned: Pinned  # at the last change to cells or schema
    fragments: list[Fragment]
    timestamp: int  # of the last change of any kind, metadata included
    has_deletes: bool  # so the fragments' counts of cells may be too high
    has_evolved: bool

    @classmethod
    def take(cls, address: Address, timestamp: int | None, *, tiles: bool = False) -> "Snapshot":
        """`timestamp` comes from `milliseconds`. With `tiles`, sparse fragments list theirs."""
        address.require_array()
        limit = min(now(), timestamp) if timestamp is not None else now()
        fragments = _fragments(address, limit, tiles)
        commits = address.names_in("__commits")
        deletes = [name for name in commits if name.endswith((".del", ".upd", ".con"))]
        times = [(f.start, f.end) for f in fragments]
        birth = _birth(address)
        evolutions = stamps(name for name in address.names_in("__schema") if name != birth)
        times += [*stamps(deletes), *evolutions]
        changed = _last(times, limit)
        if not fragments and timestamp is not None and (later := _fragments(address, now())):
            raise DataError(
                f"{address.uri} holds nothing at timestamp={timestamp}: its first write is dated "
                f"{min(f.start for f in later)}. Timestamps are milliseconds since 1970."
            )
        last = max(changed, _last(stamps(address.names_in("__meta")), limit)) or limit
        ends = [end for fragment in fragments for end in fragment.box[0]]
        rows = (min(ends), max(ends)) if ends else None
        pinned = Pinned(address, changed or last, birth, Pinned._marks(fragments), rows)
        return cls(pinned, fragments, last, bool(deletes), bool(evolutions))

    @property
    def identity(self) -> str:
        """Equal for a moved copy and after consolidation; different after a write."""
        return digest(self.pinned.birth, self.pinned.timestamp if self.fragments else 0)

    @property
    def box(self) -> Box | None:
        """The bounds of all that was written."""
        return bounds(fragment.box for fragment in self.fragments)

    def metadata(self) -> dict[str, object]:
        address = self.pinned.address
        with (
            address.errors(),
            tiledb.open(address.uri, timestamp=self.timestamp, ctx=address.context()) as array,
        ):
            return {key: copy.copy(array.meta[key]) for key in array.meta}  # or they are views

    def ranges(self, tiles: int) -> list[tuple[Any, Any]]:
        """A sparse array's first dimension, so many tiles at a time. Neighbours share an end."""
        if self.box is None:
            return []
        first, last = self.box[0]
        ends = sorted(tile[0][1] for fragment in self.fragments for tile in fragment.tiles)
        return list(pairwise([first, *sorted({*ends[tiles - 1 :: tiles], last})]))


def bounds(boxes: Iterable[Box]) -> Box | None:
    axes = zip(*boxes, strict=True)
    return tuple((min(a for a, _ in axis), max(b for _, b in axis)) for axis in axes) or None


def milliseconds(timestamp: object, call: str) -> int | None:
    """A user's `timestamp=` as TileDB counts time."""
    if isinstance(timestamp, datetime):
        timestamp = int(timestamp.timestamp() * 1000)
    return None if timestamp is None else whole_number(f"{call}'s timestamp", timestamp, least=0)


def now() -> int:
    return time.time_ns() // 1_000_000


def digest(*things: object) -> str:
    return hashlib.sha256(ascii(things).encode()).hexdigest()[:24]


def plain_coordinate(value: Any) -> Any:
    """A coordinate as an int, a float or bytes."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        return int(value.astype(np.int64))
    if isinstance(value, str):
        return value.encode()
    return python_value(value)


@lru_cache(maxsize=32)
def _opened(pinned: Pinned, process: int) -> tuple[Any, Any]:
    array = pinned._open()
    pinned._verify(array.schema.sparse)
    return array, threading.RLock()


def _fragments(address: Address, timestamp: int, tiles: bool = False) -> list[Fragment]:
    """The fragments that a read at `timestamp` uses."""
    with address.errors():
        context = address.context()
        schema = tiledb.ArraySchema.load(address.uri, ctx=context)
        tiles = tiles and schema.sparse
        info = tiledb.main.PyFragmentInfo(address.uri, _with_integer_times(schema), tiles, context)
        uris, times, cells = info.get_uri(), info.get_timestamp_range(), info.get_cell_num()
        boxes = info.get_nonempty_domain()
        rectangles = info.get_mbrs() if tiles else [()] * len(uris)
        found: list[Fragment] = []
        for uri, (start, end), box, count, inner, made_with in zip(
            uris, times, boxes, cells, rectangles, info.get_array_schema_name(), strict=True
        ):
            if start <= timestamp < end and not _keeps_history(address, uri, schema.sparse):
                found += _merged_into(address, info.get_to_vacuum(), start, timestamp)
            elif start <= timestamp:
                own = tuple(map(_box, inner))
                found.append(Fragment(_name(uri), start, end, _box(box), count, own, made_with))
    return sorted(found, key=lambda fragment: (fragment.start, fragment.name))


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
            with tiledb.open(address.uri, timestamp=(first, last), ctx=address.context()) as array:
                if box := array.nonempty_domain():
                    found.append(Fragment(name, first, last, _box(box), 0))
    if not any(fragment.start == start for fragment in found):
        raise _vacuumed(address, timestamp)
    return found


def _vacuumed(address: Address, timestamp: int) -> DataError:
    return DataError(
        f"{address.uri} no longer holds its cells of timestamp={timestamp}: fragments were "
        "vacuumed or deleted. Open it without timestamp= to read it as it is now, and do not "
        "vacuum an array while it is read."
    )


def _box(pairs: Any) -> Box:
    return tuple((plain_coordinate(first), plain_coordinate(last)) for first, last in pairs)


def _with_integer_times(schema: Any) -> Any:
    """What PyFragmentInfo asks of a schema. Given the real one, it fails on times before 1970."""
    dimensions = [
        SimpleNamespace(isvar=d.isvar, dtype=np.dtype("int64") if d.dtype.kind in "mM" else d.dtype)
        for d in schema.domain
    ]
    return SimpleNamespace(domain=SimpleNamespace(ndim=schema.ndim, dim=dimensions.__getitem__))


def _birth(address: Address) -> str:
    names = [name for name in address.names_in("__schema") if _STAMPED.match(name)]
    return min(names, key=lambda name: (stamps([name]), name), default="")


def _name(uri: str) -> str:
    return uri.rstrip("/").rpartition("/")[2]


def stamps(names: Iterable[str]) -> list[tuple[int, int]]:
    """The ranges of time in the names of TileDB's files."""
    return [(int(m[1]), int(m[2])) for m in map(_STAMPED.match, names) if m]


def _last(times: Iterable[tuple[int, int]], limit: int) -> int:
    return max((min(end, limit) for start, end in times if start <= limit), default=0)
