"""An array as it was at one time, for any process."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, TypeVar

from feeds.core.errors import DataError, StorageError
from feeds.formats.tiledb.address import Address, twice
from feeds.formats.tiledb.evidence import Evidence
from feeds.formats.tiledb.replacing import is_draft, whole_array
from feeds.storage.base import AccessError

T = TypeVar("T")

OPEN_ARRAYS = 256  # a mix of more opens them again and again


@dataclass(frozen=True)
class PinnedArray:
    """A picklable array at a timestamp. A process opens it once, and checks that it is the same."""

    address: Address
    timestamp: int
    evidence: Evidence

    @property
    def uri(self) -> str:
        return self.address.uri

    def read(self, action: Callable[..., T], *arguments: Any) -> T:
        """`action(array, *arguments)` on the open array. It may run twice; it must not close it."""
        try:
            return twice(partial(self._read_open, action, arguments), AccessError)
        except (AccessError, StorageError):
            raise
        except DataError:
            # A vacuum pulls files from under an open array. Opening it again tells whether the
            # same cells are still there.
            if self.evidence.is_untouched(self.address, self.timestamp):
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


@lru_cache(maxsize=OPEN_ARRAYS)
def _opened(pinned: PinnedArray, process: int) -> tuple[Any, Any]:
    address = whole_array(pinned.address) if is_draft(pinned.address) else pinned.address
    array = address.open(timestamp=pinned.timestamp)
    pinned.evidence.verify(address, pinned.timestamp, array)
    return array, threading.RLock()
