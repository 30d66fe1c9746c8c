"""The contents of files, which travel as paths until something needs the bytes."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from feeds.columns.base import Column, Index
from feeds.columns.text import Text
from feeds.core.schema import Field
from feeds.core.warning import running_tally
from feeds.order.arrays import Array, offsets_of
from feeds.storage.ahead import READS_AHEAD
from feeds.storage.base import File
from feeds.storage.stores import Stores

AHEAD_BYTES = 64 << 20
READS_AT_ONCE = 12  # as waking the thread that sends them takes as long as sending one


@dataclass(frozen=True, eq=False)
class Files(Column):
    stores: Stores
    token: str  # the same wherever `stores` is, however it was pickled
    paths: Text
    sizes: Array  # int64 (rows,)
    versions: Array  # int64 (rows,)
    turn: "tuple[_Fetcher, int] | None" = None  # of a longer run of rows, and where these begin

    @property
    def field(self) -> Field:
        return Field("bytes")

    @property
    def nbytes(self) -> int:
        return self.paths.nbytes + self.sizes.nbytes + self.versions.nbytes

    @property
    def expanded_bytes(self) -> int:
        return int(self.sizes.sum())

    def __len__(self) -> int:
        return len(self.sizes)

    def take(self, index: Index) -> "Files":
        turn = None
        if self.turn and isinstance(index, slice) and (rows := range(len(self))[index]).step == 1:
            turn = self.turn[0], self.turn[1] + rows.start
        paths, sizes, versions = self.paths.take(index), self.sizes[index], self.versions[index]
        return Files(self.stores, self.token, paths, sizes, versions, turn)

    def joins(self, other: Column) -> bool:
        return isinstance(other, Files) and other.token == self.token

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> "Files":
        return replace(
            parts[0],
            paths=Text.concat([part.paths for part in parts]),
            sizes=np.concatenate([part.sizes for part in parts]),
            versions=np.concatenate([part.versions for part in parts]),
            turn=None,
        )

    def compact(self) -> "Files":
        sizes, versions = np.ascontiguousarray(self.sizes), np.ascontiguousarray(self.versions)
        return Files(self.stores, self.token, self.paths.compact(), sizes, versions)

    def in_turn(self) -> "Files":
        return replace(self, turn=(_Fetcher(self), 0))

    def contents(self) -> Iterator[Any]:
        """Each file's bytes, while the next ones are under way."""
        fetcher, first = self.turn or (_Fetcher(self), 0)
        return map(fetcher.result, range(first, first + len(self)))

    def expand(self) -> Text:
        buffers = [None, pa.py_buffer(offsets_of(self.sizes))]
        buffers.append(pa.py_buffer(b"".join(self.contents())))
        return Text(pa.Array.from_buffers(pa.large_binary(), len(self), buffers))


class _Fetcher:
    def __init__(self, files: Files) -> None:
        self._files = files
        self._started: dict[int, Future[Any]] = {}  # consecutive rows

    def result(self, row: int) -> Any:
        started, sizes = self._started, self._files.sizes
        if row != next(iter(started), row):  # a stage has passed some rows over, or gone back
            for other in [other for other in started if other < row or row not in started]:
                started.pop(other).cancel()
        if len(started) <= READS_AHEAD - READS_AT_ONCE:
            fitting = sizes[row : row + READS_AHEAD].cumsum().searchsorted(AHEAD_BYTES, "right")
            for later in range(row + len(started), row + max(int(fitting), 1)):
                started[later] = self._start(later)
        data = started.pop(row).result()
        if tally := running_tally():
            tally.bytes_read += len(data)
        return data

    def _start(self, row: int) -> Future[Any]:
        files = self._files
        file = File(
            files.paths.values[row].as_py(), int(files.sizes[row]), int(files.versions[row])
        )
        try:
            return files.stores[file.path].fetch(file, 0, file.size, keep=True)
        except Exception as error:  # it belongs to its own row, and the rows before it are good
            failed: Future[Any] = Future()
            failed.set_exception(error)
            return failed
