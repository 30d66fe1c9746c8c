"""The footers that this process used last. A shuffle comes back to each file many times."""

import threading
from collections import OrderedDict
from typing import Any

from feeds.formats.parquet.catalog import CatalogFile
from feeds.formats.parquet.footer import Footer, digest_of, parse_footer
from feeds.storage.base import File, changed_error

KEPT_FOOTER_BYTES = 4 << 20  # as stored; parsed, they take some ten times as much


class _FooterCache:
    def __init__(self) -> None:
        self._kept: OrderedDict[tuple[File, str], Footer] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, entry: CatalogFile) -> Footer | None:
        with self._lock:
            if footer := self._kept.get(key := (entry.file, entry.digest)):
                self._kept.move_to_end(key)
            return footer

    def add(self, entry: CatalogFile, data: Any) -> Footer:
        if digest_of(data) != entry.digest:
            raise changed_error(entry.file)
        footer = parse_footer(entry.file, data)
        with self._lock:
            if self._kept.setdefault((entry.file, entry.digest), footer) is footer:
                self._bytes += footer.length
            while self._bytes > KEPT_FOOTER_BYTES and len(self._kept) > 1:
                self._bytes -= self._kept.popitem(last=False)[1].length
        return footer


FOOTERS = _FooterCache()
