"""Files on this node's disk that are written once and then mapped: the entries of `Feed.cache`.

An entry is its buffers, each at a multiple of ALIGNMENT; a JSON trailer; the trailer's length; and
a CRC-32 of the entry's name and all those bytes. Entries lie in a folder named for the format
version, so releases never read each other's. Whatever goes wrong in here is a miss.
"""

import json
import os
import secrets
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa

from feeds.storage.cache import has_room

FOLDER = "feeds-rows-v1"
ALIGNMENT = 64
MAPPED_BYTES, MAPPED_ENTRIES = 16 << 30, 1024  # that stay mapped, each with its page tables
LENGTH, CRC = struct.Struct("<Q"), struct.Struct("<I")

Version = tuple[int, int, int]  # of a file


class MappedEntry(NamedTuple):
    contents: dict[str, Any]
    buffers: list[pa.Buffer]


class Draft:
    """An entry that is being written. After a fault, its methods do nothing."""

    def __init__(self, path: Path, name: str) -> None:
        self.fault: str | None = None
        self._path, self._draft = path, path.with_name(f"{secrets.token_hex(8)}.tmp")
        self._file: BinaryIO | None = None
        self._crc, self._size = zlib.crc32(name.encode()), 0
        self._places: list[tuple[int, int]] = []

    def add(self, data: memoryview) -> int:
        """Returns the buffer's number."""
        self._write(bytes(-self._size % ALIGNMENT))
        self._places.append((self._size, data.nbytes))
        self._write(data)
        return len(self._places) - 1

    def commit(self, contents: dict[str, Any]) -> None:
        """Of two writers the later one wins, and both wrote the same."""
        trailer = json.dumps({"buffers": self._places, "contents": contents}).encode()
        self._write(trailer + LENGTH.pack(len(trailer)))
        self._write(CRC.pack(self._crc))
        if self._file and not self.fault:
            with self._guarded():
                self._file.close()
                self._draft.replace(self._path)

    def give_up(self, reason: str) -> None:
        self.fault = self.fault or reason
        self.discard()

    def discard(self) -> None:
        if self._file:
            with suppress(OSError):
                self._file.close()
            with suppress(OSError):
                self._draft.unlink()

    def _write(self, data: bytes | memoryview) -> None:
        if self.fault:
            return
        with self._guarded():
            if not self._file:
                self._draft.parent.mkdir(parents=True, exist_ok=True)
                self._file = self._draft.open("xb")
            if not has_room(self._draft.parent, len(data)):
                return self.give_up("its disk is nearly full")
            self._size += self._file.write(data)
            self._crc = zlib.crc32(data, self._crc)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.give_up(error.strerror or str(error))


class Entries:
    """The first that it opens stay mapped while it lives. Mapping again is slow."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._mapped: dict[str, tuple[Version, MappedEntry]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Entries, (self.folder,)

    def open(self, name: str) -> MappedEntry | None:
        path = os.path.join(self.folder, FOLDER, name)
        try:
            if (known := self._mapped.pop(name, None)) and known[0] == _version(os.stat(path)):
                self._mapped[name] = known
                return known[1]
            with pa.memory_map(path) as file:  # the buffer outlives the file's descriptor
                version, whole = _version(os.fstat(file.fileno())), file.read_buffer()
        except OSError:
            return None
        entry = _checked(name, version, whole)
        if entry and len(self._mapped) < MAPPED_ENTRIES and self._mapped_bytes() < MAPPED_BYTES:
            self._mapped[name] = version, entry
        return entry

    @contextmanager
    def draft(self, name: str) -> Iterator[Draft]:
        draft = Draft(Path(self.folder, FOLDER, name), name)
        try:
            yield draft
        finally:
            draft.discard()

    def _mapped_bytes(self) -> int:
        return sum(size for (_, size, _), _ in list(self._mapped.values()))


def _version(found: os.stat_result) -> Version:
    return found.st_ino, found.st_size, found.st_ctime_ns


def _checked(name: str, version: Version, whole: pa.Buffer) -> MappedEntry | None:
    if (end := whole.size - CRC.size) < LENGTH.size:
        return None
    if not (verdicts := _verdicts(name, version)):
        crc = zlib.crc32(whole[:end], zlib.crc32(name.encode()))
        verdicts.append((crc,) == CRC.unpack(whole[end:]))
    if not verdicts[0]:
        return None
    (length,) = LENGTH.unpack(whole[end - LENGTH.size : end])
    trailer = json.loads(whole.slice(end - LENGTH.size - length, length).to_pybytes())
    return MappedEntry(trailer["contents"], [whole.slice(*one) for one in trailer["buffers"]])


@lru_cache(1 << 16)
def _verdicts(name: str, version: Version) -> list[bool]:
    """Whether that version of an entry is whole. Each process finds out once, as it takes long."""
    return []
