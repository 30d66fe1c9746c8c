"""Files at any URL that fsspec can reach, such as s3:// and hf://."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import fsspec

from feeds.core.errors import FeedError, RecipeError, StorageError, missing_extra
from feeds.storage.ahead import read_ahead
from feeds.storage.base import AccessError, File, Opened, Range, Store, changed_error
from feeds.storage.cache import DiskCache
from feeds.storage.places import joined, parent
from feeds.storage.remote_file import RemoteFile

THREADS = 32
S3 = ("s3", "s3a")
# What file systems call the thing that changes with a file's bytes, the surest first.
VERSION_KEYS = (
    "ETag",
    "etag",
    "blob_id",
    "sha",
    "mtime",
    "LastModified",
    "last_modified",
    "created",
)
# Clients have error classes of their own, with no common base.
PASSING_NAMES = ("Connect", "Timeout", "Payload", "IncompleteRead", "Disconnected")


class FsspecStore(Store):
    """Every read is followed by a look at the file's version, as few stores can read by one."""

    def __init__(self, root: str, options: Mapping[str, Any], cache: DiskCache | None) -> None:
        self._root, self._options, self._cache = root, dict(options), cache
        scheme = root.partition(":")[0]
        self._is_s3 = scheme in S3
        try:
            fsspec.get_filesystem_class(scheme)
        except ValueError:
            raise RecipeError(f"fsspec knows no {scheme}:// URLs. Check the spelling.") from None
        except ImportError as error:
            if self._is_s3:
                raise missing_extra(f"An {scheme}:// URL", "s3fs", "s3") from None
            raise RecipeError(f"A {scheme}:// URL needs another package: {error}") from None

    def stat(self, path: str) -> Future[File | None]:
        return _threads(os.getpid()).submit(self._stat, path)

    def has_folder(self, path: str) -> bool:
        with self._trying("list", path) as system:
            return bool(system.isdir(path))

    def walk(
        self, folder: str, start: str = "", enter: Callable[[str], bool] = lambda name: True
    ) -> Iterator[File]:
        level, submit = [folder], _threads(os.getpid()).submit
        while level:
            listings, level = read_ahead(level, lambda one: submit(self._entries, one)), []
            for path, info in (entry for _, entries in listings for entry in entries):
                if not (name := path.removeprefix(joined(folder, ""))).startswith(start):
                    continue
                if info["type"] == "directory":
                    level += [path] if enter(name) else []
                elif file := self._stat(path) if info["size"] is None else _file(path, info):
                    yield file

    def fetch(self, file: File, start: int, stop: int, *, keep: bool = False) -> Future[Any]:
        return _threads(os.getpid()).submit(lambda: self._ranges(file, [(start, stop)], keep)[0])

    def open(self, file: File, parts: Sequence[Sequence[Range]], *, streamed: bool) -> Opened:
        def fetch(ranges: list[Range]) -> Future[list[Any]]:
            return _threads(os.getpid()).submit(self._ranges, file, ranges, True)

        return RemoteFile(file.size, parts, fetch, streamed=streamed)

    def write(self, path: str, data: Any, *, replace: bool = True) -> bool:
        with self._trying("write", path) as system:
            if not self._is_s3:  # where it would make a bucket
                system.makedirs(parent(path), exist_ok=True)
            try:
                system.pipe_file(path, bytes(data), mode="overwrite" if replace else "create")
            except FileExistsError:
                return False
        return True

    def delete(self, paths: Sequence[str]) -> None:
        for _ in read_ahead(paths, lambda path: _threads(os.getpid()).submit(self._delete, path)):
            pass

    @contextmanager
    def _trying(self, verb: str, path: str) -> Iterator[Any]:
        """Gives the file system, which fsspec keeps for equal options, and words its errors."""
        try:
            options = {"use_listings_cache": False} | self._options
            yield fsspec.core.url_to_fs(self._root, **options)[0]
        except FeedError:
            raise
        except Exception as error:
            failed = f"Cannot {verb} {path}: {type(error).__name__}: {str(error).rstrip('.')}."
            if _is_passing(error):
                raise StorageError(f"{failed} Check the connection, and try again.") from None
            raise AccessError(
                f"{failed} Check the URL, and the credentials in storage_options or on each node."
            ) from None

    def _stat(self, path: str) -> File | None:
        with self._trying("read", path) as system, suppress(FileNotFoundError):
            system.invalidate_cache(path)
            info = system.info(path)
            return None if info["type"] == "directory" else _file(path, info)
        return None

    def _entries(self, folder: str) -> list[tuple[str, Any]]:
        missing = (FileNotFoundError, NotADirectoryError)
        with self._trying("list", folder) as system, suppress(*missing):
            above = joined(system._strip_protocol(folder), "")
            listed = ((info["name"].rstrip("/"), info) for info in system.ls(folder, detail=True))
            return [
                (joined(folder, name.removeprefix(above)), info)
                for name, info in listed
                if name.startswith(above)
            ]
        return []

    def _ranges(self, file: File, ranges: list[Range], keep: bool) -> list[Any]:
        """Callers group only near neighbours, so one request gets them all."""
        disk = self._cache if keep else None
        keys = {r: f"{file.path} {file.size} {file.version} {r[0]} {r[1]}" for r in ranges}
        found = {r: disk.get(keys[r], r[1] - r[0]) if disk else None for r in ranges}
        if missing := [r for r in ranges if found[r] is None]:
            first, last = min(missing)[0], max(stop for _, stop in missing)
            body = memoryview(self._download(file, first, last) if last > first else b"")
            for start, stop in missing:
                found[start, stop] = body[start - first : stop - first]
                if disk:
                    disk.put(keys[start, stop], found[start, stop])
        return [found[r] for r in ranges]

    def _download(self, file: File, start: int, stop: int) -> bytes:
        try:
            with self._trying("read", file.path) as system:
                data: bytes = system.cat_file(file.path, start=start, end=stop)
        finally:  # a change explains a failure too
            if self._stat(file.path) != file:
                raise changed_error(file)
        if len(data) != stop - start:
            raise AccessError(
                f"The server of {file.path} does not send parts of it. Copy it first."
            )
        return data

    def _delete(self, path: str) -> None:
        with self._trying("delete", path) as system, suppress(FileNotFoundError):
            system.rm_file(path)


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """One pool a process, because a forked child inherits no threads."""
    return ThreadPoolExecutor(THREADS, "feeds-fsspec")


def _file(path: str, info: Mapping[str, Any]) -> File:
    if info["size"] is None:
        raise AccessError(f"The server does not tell the size of {path}. Copy it first.")
    mark = next((info[key] for key in VERSION_KEYS if info.get(key)), "")
    text = str(mark.timestamp() if hasattr(mark, "timestamp") else mark).strip('"')
    return File(path, int(info["size"]), int.from_bytes(hashlib.sha256(text.encode()).digest()[:7]))


def _is_passing(error: Exception) -> bool:
    if isinstance(error, PermissionError | FileNotFoundError | IsADirectoryError):
        return False
    is_named = any(word in type(error).__name__ for word in PASSING_NAMES)
    return is_named or isinstance(error, OSError) or getattr(error, "status", 0) in range(500, 600)
