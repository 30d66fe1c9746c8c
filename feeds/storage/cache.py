"""Remote bytes on this node's disk, shared by its processes.

An entry is one range of one generation of an object, followed by a checksum of its key and its
bytes. Entries lie in a folder named for the format version, so releases never read each other's.
"""

import fcntl
import hashlib
import os
import secrets
import shutil
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from feeds.core.errors import FeedWarning

FOLDER = "feeds-cache-v1"
DEFAULT_BYTES = 50 * 10**9
BLOCK = 4096  # what a small file takes on a disk
KEPT_SHARE = 0.9  # of the cap, after making room
MAX_SPARE_BYTES = 10 * 10**9  # a tenth of the disk stays free for Ray and checkpoints, up to this


@dataclass(frozen=True)
class DiskCache:
    """Whatever goes wrong in here is a miss."""

    folder: str
    most: int

    def get(self, key: str, size: int) -> memoryview | None:
        path = self._path(key)
        try:
            with path.open("rb", buffering=0) as file:
                entry = memoryview(file.read(size + 5))
        except OSError:
            return None
        if len(entry) != size + 4 or entry[size:] != _checksum(key, entry[:size]):
            return None
        with suppress(OSError):
            os.utime(path)
        return entry[:size]

    def put(self, key: str, data: Any) -> None:
        path = self._path(key)
        draft = path.with_name(f"{secrets.token_hex(8)}.tmp")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if self._reserve(draft, len(data) + 4):
                with draft.open("r+b") as file:
                    file.write(data)
                    file.write(_checksum(key, data))
                draft.replace(path)
        except OSError as error:
            with suppress(OSError):
                draft.unlink()
            if not isinstance(error, FileNotFoundError):  # another process made room
                self._warn(error.strerror)

    @property
    def _root(self) -> Path:
        return Path(self.folder, FOLDER)

    def _path(self, key: str) -> Path:
        name = hashlib.sha256(key.encode("utf-8", "backslashreplace")).hexdigest()[:40]
        return self._root / name[:2] / name

    def _reserve(self, draft: Path, size: int) -> bool:
        """Makes room, and an empty entry that other processes count at its full size."""
        if _on_disk(size) > self.most:
            return False
        if not has_room(self._root, size):
            self._warn("its disk is nearly full")
            return False
        with self._ledger() as ledger:
            # The ledger may count too much, which only brings the next recount forward.
            written = os.pread(ledger, 20, 0)
            used = int(written) if len(written) == 20 and written.isdigit() else None
            if used is None or used + _on_disk(size) > self.most:
                used = self._evict(int(self.most * KEPT_SHARE) - _on_disk(size))
            os.pwrite(ledger, b"%020d" % (used + _on_disk(size)), 0)
            with draft.open("xb") as file:
                file.truncate(size)
        return True

    @contextmanager
    def _ledger(self) -> Iterator[int]:
        ledger = os.open(self._root / "used", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            yield ledger
        finally:
            os.close(ledger)

    def _evict(self, target: int) -> int:
        """Deletes the entries that were used longest ago, and returns the bytes that remain."""
        entries: dict[Path, os.stat_result] = {}
        for _ in range(2):  # a draft that is renamed during one listing shows in the other
            for path in self._root.glob("??/*"):
                with suppress(FileNotFoundError):
                    entries[path] = entries.get(path) or path.stat()
        used = sum(_on_disk(found.st_size) for found in entries.values())
        for path in sorted(entries, key=lambda path: entries[path].st_mtime_ns):
            if used <= target:
                break
            with suppress(FileNotFoundError):
                path.unlink()
                used -= _on_disk(entries[path].st_size)
        return used

    def _warn(self, reason: str | None) -> None:
        with suppress(FeedWarning):  # even where warnings are errors, the run goes on
            warnings.warn(
                f"Cannot add to the cache in {self.folder}: {reason}. Reading goes on without it. "
                "Give cache= a folder that can be written, on a disk with room.",
                FeedWarning,
                stacklevel=1,
            )


def has_room(folder: Path, size: int) -> bool:
    disk = shutil.disk_usage(folder)
    return disk.free - size >= min(disk.total // 10, MAX_SPARE_BYTES)


def _on_disk(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def _checksum(key: str, data: Any) -> bytes:
    return zlib.crc32(data, zlib.crc32(key.encode("utf-8", "backslashreplace"))).to_bytes(4)
