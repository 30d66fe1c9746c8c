"""What an array held when a source was opened. Only its `pinned` goes to the tasks."""

import copy
import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from typing import Any

from feeds.core.errors import DataError, whole_number
from feeds.formats.tiledb.address import Address
from feeds.formats.tiledb.coverage import Bounds, bounds
from feeds.formats.tiledb.fragments import (
    Fragment,
    birth_of,
    digest,
    fragments_at,
    marks_of,
    stamps,
)
from feeds.formats.tiledb.pinned import PinnedArray

CHANGED_REMEDY = (
    "If the array was written to since, open it with the timestamp= that the state had, as shown."
)


@dataclass(frozen=True, eq=False)
class ArrayVersion:
    """What an array held at a time. Two openings with no write between them find the same."""

    pinned: PinnedArray  # at the last change to cells or schema
    fragments: list[Fragment]
    timestamp: int  # of the last change of any kind, metadata included
    has_deletes: bool  # so the fragments' counts of cells may be too high
    has_evolved: bool

    @classmethod
    def take(
        cls, address: Address, timestamp: int | None, *, tiles: bool = False
    ) -> "ArrayVersion":
        """`timestamp` comes from `milliseconds`. With `tiles`, sparse fragments list theirs."""
        address.require_array()
        limit = min(now(), timestamp) if timestamp is not None else now()
        fragments = fragments_at(address, limit, tiles)
        commits = address.names_in("__commits")
        deletes = [name for name in commits if name.endswith((".del", ".upd", ".con"))]
        times = [(f.start, f.end) for f in fragments]
        birth = birth_of(address)
        evolutions = stamps(name for name in address.names_in("__schema") if name != birth)
        times += [*stamps(deletes), *evolutions]
        changed = _last(times, limit)
        if not fragments and timestamp is not None and (later := fragments_at(address, now())):
            raise DataError(
                f"{address.uri} holds nothing at timestamp={timestamp}: its first write is dated "
                f"{min(f.start for f in later)}. Timestamps are milliseconds since 1970."
            )
        last = max(changed, _last(stamps(address.names_in("__meta")), limit)) or limit
        ends = [end for fragment in fragments for end in fragment.box[0]]
        rows = (min(ends), max(ends)) if ends else None
        pinned = PinnedArray(address, changed or last, birth, marks_of(fragments), rows)
        return cls(pinned, fragments, last, bool(deletes), bool(evolutions))

    @property
    def identity(self) -> str:
        """Equal for a moved copy and after consolidation; different after a write."""
        return digest(self.pinned.birth, self.pinned.timestamp if self.fragments else 0)

    @property
    def box(self) -> Bounds | None:
        """The bounds of all that was written."""
        return bounds(fragment.box for fragment in self.fragments)

    def metadata(self) -> dict[str, object]:
        address = self.pinned.address
        with address.errors(), address.open(timestamp=self.timestamp) as array:
            return {key: copy.copy(array.meta[key]) for key in array.meta}  # or they are views

    def ranges(self, tiles: int) -> list[tuple[Any, Any]]:
        """A sparse array's first dimension, so many tiles at a time. Neighbours share an end."""
        if self.box is None:
            return []
        first, last = self.box[0]
        ends = sorted(tile[0][1] for fragment in self.fragments for tile in fragment.tiles)
        return list(pairwise([first, *sorted({*ends[tiles - 1 :: tiles], last})]))


def milliseconds(timestamp: object, call: str) -> int | None:
    """A user's `timestamp=` as TileDB counts time."""
    if isinstance(timestamp, datetime):
        timestamp = int(timestamp.timestamp() * 1000)
    return None if timestamp is None else whole_number(f"{call}'s timestamp", timestamp, least=0)


def now() -> int:
    return time.time_ns() // 1_000_000


def _last(times: Iterable[tuple[int, int]], limit: int) -> int:
    return max((min(end, limit) for start, end in times if start <= limit), default=0)
