"""What an array held when a source was opened. Only its `pinned` goes to the tasks."""

import copy
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import Any

import numpy as np

from feeds.core.errors import DataError, whole_number
from feeds.formats.tiledb.address import Address
from feeds.formats.tiledb.contents import contents_if_small
from feeds.formats.tiledb.coverage import Bounds, bounds
from feeds.formats.tiledb.evidence import DELETES, Evidence
from feeds.formats.tiledb.fragments import (
    Fragment,
    birth_of,
    commits_at,
    digest,
    fragments_at,
    mark_of,
    marks_of,
    stamps,
)
from feeds.formats.tiledb.pinned import PinnedArray
from feeds.formats.tiledb.replacing import whole_array

EPOCH = datetime.fromtimestamp(0, UTC)
CHANGED_REMEDY = (
    "If the array was written to since, open it with the timestamp= that the state had, as shown. "
    "No timestamp brings back fragments that were vacuumed or deleted."
)


@dataclass(frozen=True, eq=False)
class ArrayVersion:
    """What an array held at a time. Two openings with no write between them find the same."""

    pinned: PinnedArray  # at the last change to cells or schema
    fragments: list[Fragment]
    timestamp: int  # of the last change of any kind, metadata included
    metadata: dict[str, object]
    has_deletes: bool  # so the fragments' counts of cells may be too high
    has_evolved: bool

    @classmethod
    def take(
        cls, address: Address, timestamp: int | None, *, tiles: bool = False
    ) -> "ArrayVersion":
        """`timestamp` comes from `milliseconds`. With `tiles`, sparse fragments list theirs."""
        address = whole_array(address)
        limit = min(now(), timestamp) if timestamp is not None else now()
        # Listed first, so that a commit that lands meanwhile makes the tasks look closely.
        listed = address.names_in("__commits")
        commits = commits_at(listed, limit)
        fragments, superseded = fragments_at(address, limit, tiles)
        deletes = [name for name in listed if name.endswith((*DELETES, ".con"))]
        times = [(f.start, f.end) for f in fragments]
        schemas = address.names_in("__schema")
        birth = birth_of(schemas)
        evolutions = stamps(name for name in schemas if name != birth)
        times += [*stamps(deletes), *evolutions]
        changed = _last(times, limit)
        if not fragments and timestamp is not None and (later := fragments_at(address, now())[0]):
            raise DataError(
                f"{address.uri} holds nothing at timestamp={timestamp}: its first write is dated "
                f"{min(f.start for f in later)}. Timestamps are milliseconds since 1970."
            )
        last = max(changed, _last(stamps(address.names_in("__meta")), limit)) or limit
        evidence = Evidence(
            birth=birth,
            commits=digest(commits),
            marks=marks_of(fragments),
            superseded=np.array([mark_of(name) for name in superseded], np.int64).tobytes(),
            deletes=frozenset(name for name in commits if name.endswith(DELETES)),
            box=bounds(fragment.box for fragment in fragments),
            cells=sum(fragment.cells for fragment in fragments),
        )
        with address.errors(), address.open(timestamp=last) as array:
            metadata = {key: copy.copy(array.meta[key]) for key in array.meta}  # or they are views
            # One dense write has nothing to be consolidated with.
            if array.schema.sparse or len(fragments) > 1 or _spans_time(fragments):
                evidence = replace(evidence, contents=contents_if_small(address, array, fragments))
        pinned = PinnedArray(address, changed or last, evidence)
        return cls(pinned, fragments, last, metadata, bool(deletes), bool(evolutions))

    @property
    def identity(self) -> str:
        """Equal for a moved copy and after consolidation; different after a write."""
        return digest(self.pinned.evidence.birth, self.pinned.timestamp if self.fragments else 0)

    @property
    def box(self) -> Bounds | None:
        """The bounds of all that was written."""
        return self.pinned.evidence.box

    @property
    def checksum(self) -> str:
        """Different for any other cells. Only a small array's outlasts a consolidation."""
        evidence = self.pinned.evidence
        return evidence.contents or digest(evidence.marks, sorted(evidence.deletes))

    @property
    def is_consolidated(self) -> bool:
        return _spans_time(self.fragments)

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
        timestamp = (timestamp.astimezone(UTC) - EPOCH) // timedelta(milliseconds=1)
    return None if timestamp is None else whole_number(f"{call}'s timestamp", timestamp, least=0)


def now() -> int:
    return time.time_ns() // 1_000_000


def _spans_time(fragments: Iterable[Fragment]) -> bool:
    return any(fragment.start < fragment.end for fragment in fragments)


def _last(times: Iterable[tuple[int, int]], limit: int) -> int:
    return max((min(end, limit) for start, end in times if start <= limit), default=0)
