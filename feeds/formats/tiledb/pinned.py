"""An array as it was at one time, for any process."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from feeds.core.errors import DataError
from feeds.formats.tiledb.address import Address
from feeds.formats.tiledb.fragments import birth_of, fragments_at, marks_of, vacuumed

T = TypeVar("T")


@dataclass(frozen=True)
class PinnedArray:
    """A picklable array at a timestamp. A process opens it once, and checks that it is the same."""

    address: Address
    timestamp: int
    birth: str  # the name of its first schema, which a copy shares and no other array does
    marks: bytes = field(repr=False)  # of its fragments
    rows: tuple[Any, Any] | None  # the first and last coordinate written on the first dimension
    needs_fragments: bool = False  # its rows' order depends on them, so none may be consolidated

    @property
    def uri(self) -> str:
        return self.address.uri

    def read(self, action: Callable[..., T], *arguments: Any) -> T:
        """`action(array, *arguments)` on the open array. It may run twice; it must not close it."""
        try:
            return self._read_open(action, arguments)
        except DataError:
            # A vacuum pulls files from under an open array. Opening it again tells whether the
            # same cells are still there.
            if marks_of(fragments_at(self.address, self.timestamp)) == self.marks:
                raise
        _opened.cache_clear()
        return self._read_open(action, arguments)

    def read_once(self, action: Callable[[Any], T]) -> T:
        """The same for planning: it closes the array, as an open one blocks `delete_fragments`."""
        with self.address.errors(), self.address.open(timestamp=self.timestamp) as array:
            return action(array)

    def _read_open(self, action: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        with self.address.errors():
            array, lock = _opened(self, os.getpid())
            with lock:  # queries load and free metadata that an open array shares
                return action(array, *arguments)

    def _verify(self, is_sparse: bool) -> None:
        """TileDB itself would give fill values for what is gone, and show a backdated write."""
        if birth_of(self.address) != self.birth:
            raise DataError(f"{self.uri} was replaced after it was opened. Open it again.")
        fragments = fragments_at(self.address, self.timestamp)
        if (marks := marks_of(fragments)) == self.marks:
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
            raise vacuumed(self.address, self.timestamp)


@lru_cache(maxsize=32)
def _opened(pinned: PinnedArray, process: int) -> tuple[Any, Any]:
    array = pinned.address.open(timestamp=pinned.timestamp)
    pinned._verify(array.schema.sparse)
    return array, threading.RLock()
