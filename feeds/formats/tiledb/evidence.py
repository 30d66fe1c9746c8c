"""Whether an array still holds, at a timestamp, the cells that it held when it was opened.

TileDB itself would give fill values for what is gone, and show a backdated write.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feeds.core.errors import DataError
from feeds.formats.tiledb.address import Address
from feeds.formats.tiledb.contents import contents_of
from feeds.formats.tiledb.coverage import Bounds
from feeds.formats.tiledb.fragments import (
    Fragment,
    birth_of,
    commits_at,
    digest,
    fragments_at,
    mark_of,
    marks_of,
    stamps,
    vacuumed,
)
from feeds.order.arrays import Array

DELETES = (".del", ".upd")


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What was seen at opening."""

    birth: str  # the name of its first schema, which a copy shares and no other array does
    commits: str  # a digest of their names
    marks: bytes = field(repr=False)  # of its fragments
    superseded: bytes = field(repr=False)  # int64: the marks of writes that awaited a vacuum
    deletes: frozenset[str] = field(repr=False)
    box: Bounds | None
    cells: int
    contents: str = ""  # the digest of a small array
    needs_fragments: bool = False  # its rows' order depends on them, so none may be consolidated

    def is_untouched(self, address: Address, timestamp: int) -> bool:
        """A quick look. Arrays of old formats have no such commits, so it cannot clear them."""
        commits = commits_at(address.names_in("__commits"), timestamp)
        return bool(commits) and digest(commits) == self.commits

    def verify(self, address: Address, timestamp: int, array: Any) -> None:
        """`array` is open at `timestamp`."""
        if birth_of(address.names_in("__schema")) != self.birth:
            raise DataError(f"{address.uri} was replaced after it was opened. Open it again.")
        if self.is_untouched(address, timestamp):
            return
        fragments, superseded = fragments_at(address, timestamp)
        is_sparse = array.schema.sparse
        gone = self._consolidated(address, timestamp, fragments, is_sparse)
        if self.contents and self.box:
            is_same = contents_of(array, self.box) == self.contents
        elif not self._has_same_deletes(commits_at(address.names_in("__commits"), timestamp)):
            is_same = False
        elif is_sparse:
            is_same = not len(gone) or _cells_up_to(address, timestamp, fragments) == self.cells
        else:
            is_same = not len(gone) or self._is_made_of(gone, superseded)
        if not is_same:
            raise DataError(
                f"{address.uri} may no longer hold its cells of timestamp={timestamp}: since it "
                "was opened, its history was rewritten by a consolidation, or by a backdated "
                "write or delete. Open it again, and do not vacuum an array while it is read."
            )

    def _consolidated(
        self, address: Address, timestamp: int, fragments: list[Fragment], is_sparse: bool
    ) -> Array:
        """The marks of the fragments that are gone. A new one must span the time of each."""
        then, now = (
            np.frombuffer(marks, np.int64).reshape(-1, 3)
            for marks in (self.marks, marks_of(fragments))
        )
        gone = then[~np.isin(then[:, 2], now[:, 2])]
        merged = np.zeros(len(gone), bool)
        for index in np.flatnonzero(~np.isin(now[:, 2], then[:, 2])):
            new = fragments[index]
            inside = (gone[:, 0] >= new.start) & (gone[:, 1] <= new.end)
            merged |= inside
            first, last = new.box[0]
            is_apart = not self.box or last < self.box[0][0] or first > self.box[0][1]
            if not inside.any() and (is_sparse or not is_apart):
                raise DataError(
                    f"{address.uri} got a write dated {new.start} after it was opened at "
                    f"timestamp={timestamp}, which changes its rows. Open it again when its "
                    "writers have finished."
                )
        if not merged.all():
            raise vacuumed(address, timestamp)
        if self.needs_fragments and len(gone):
            raise DataError(
                f"{address.uri} was consolidated after it was opened, which can change the order "
                "of its duplicates. Open it again."
            )
        return gone[:, 2]

    def _has_same_deletes(self, commits: Sequence[str]) -> bool:
        deletes = {name for name in commits if name.endswith(DELETES)}
        are_folded = any(name.endswith(".con") for name in commits)  # into one file
        return deletes <= self.deletes if are_folded else deletes == self.deletes

    def _is_made_of(self, gone: Array, superseded: Sequence[str]) -> bool:
        """Until the vacuum, TileDB lists what a consolidation took in."""
        marks = np.array([mark_of(name) for name in superseded], np.int64)
        is_write = np.array([start == end for start, end in stamps(superseded)], bool)
        known = np.append(gone, np.frombuffer(self.superseded, np.int64))
        return bool(np.isin(gone, marks).all() and np.isin(marks[is_write], known).all())


def _cells_up_to(address: Address, timestamp: int, fragments: Sequence[Fragment]) -> int:
    """Consolidating a sparse array keeps every cell with its time, overwritten ones too."""
    cells = sum(fragment.cells for fragment in fragments)
    if (end := max(fragment.end for fragment in fragments)) > timestamp:
        with address.open(timestamp=(timestamp + 1, end)) as later:
            cells -= int(later.query().agg({later.schema.attr(0).name: "count"})[:])
    return cells
