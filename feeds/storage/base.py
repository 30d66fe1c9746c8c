"""The contract of a place that holds files."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from feeds.core.errors import DataError

GS = "gs://"

Range = tuple[int, int]  # start, stop


class File(NamedTuple):
    """One version of a file."""

    path: str  # absolute, or a URL
    size: int
    version: int  # the generation, the time of the last change, or a digest of the store's tag


def revision_of(files: Iterable[File]) -> str:
    """A digest that changes when any of them is written again."""
    return hashlib.sha256(repr([tuple(file) for file in files]).encode()).hexdigest()


class AccessError(DataError):
    """The bytes cannot be had, and waiting will not help. It says nothing against the file."""


def changed_error(file: File) -> AccessError:
    return AccessError(
        f"{file.path} was replaced, changed or deleted after the feed was opened. Leave files as "
        "they are while a job reads them, and write new data under new names."
    )


class Opened(ABC):
    """Parts of a file, on their way to memory."""

    @abstractmethod
    def source(self) -> Any:
        """What pyarrow can read the parts from."""

    @abstractmethod
    def check(self, failure: Exception | None = None) -> None:
        """Raises if what was read so far may not be the file's bytes.

        `failure` is what a reader of `source` raised, which may be the storage's fault.
        """

    @abstractmethod
    def close(self) -> None: ...


class Store(ABC):
    """Picklable, and shared by threads. Its methods raise AccessError or StorageError."""

    @abstractmethod
    def stat(self, path: str) -> Future[File | None]:
        """The file at `path`, if there is one."""

    @abstractmethod
    def has_folder(self, path: str) -> bool: ...

    @abstractmethod
    def walk(
        self, folder: str, start: str = "", enter: Callable[[str], bool] = lambda name: True
    ) -> Iterator[File]:
        """The files under `folder` whose names begin with `start`, in no order.

        It may leave out the folders for whose relative name `enter` is false.
        """

    @abstractmethod
    def fetch(self, file: File, start: int, stop: int, *, keep: bool = False) -> Future[Any]:
        """Some of the file's bytes. With `keep`, they go through the cache, if there is one."""

    @abstractmethod
    def open(self, file: File, parts: Sequence[Sequence[Range]], *, streamed: bool) -> Opened:
        """Starts to read. Each part lists ranges that are always wanted together.

        If `streamed`, each range will be read front to back, and little of it is held at a time.
        """

    @abstractmethod
    def write(self, path: str, data: Any, *, replace: bool = True) -> bool:
        """Writes a whole file or nothing. Without `replace`, False says that it existed."""

    @abstractmethod
    def delete(self, paths: Sequence[str]) -> None:
        """Files that do not exist are no error."""

    def read(self, path: str, most: int) -> bytes | None:
        """A small file's contents, if it exists."""
        if (file := self.stat(path).result()) is None:
            return None
        if file.size > most:
            raise DataError(f"{path} has {file.size:,} bytes; feeds reads at most {most:,} of it.")
        return self._read_whole(file, most)

    def _read_whole(self, file: File, most: int) -> bytes:
        return bytes(self.fetch(file, 0, file.size).result())
