"""Files on a disk that every node sees under the same path."""

import os
import secrets
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from feeds.storage.base import AccessError, File, Opened, Range, Store, changed_error
from feeds.storage.disk_faults import PASSING, disk_error, retried
from feeds.storage.ranges import coalesced

THREADS = 16
SLOW_SECONDS = 0.0005
READS_BETWEEN_TRIALS = 32
ADVICE_GAP = 64 << 10


class LocalStore(Store):
    _reads_until_trial = 0
    _was_slow = False

    def stat(self, path: str) -> Future[File | None]:
        found: Future[File | None] = Future()
        found.set_result(retried("read", path, partial(_stat, path)))
        return found

    def has_folder(self, path: str) -> bool:
        return retried("read", path, partial(_is_folder, path))

    def walk(
        self, folder: str, start: str = "", enter: Callable[[str], bool] = lambda name: True
    ) -> Iterator[File]:
        if self.has_folder(folder):
            yield from _walk(folder, "", start, enter, frozenset())

    def fetch(self, file: File, start: int, stop: int, *, keep: bool = False) -> Future[Any]:
        # Threads pay on a network disk. On a quick one, handing a small read over costs more than
        # the read, so now and then one is timed here.
        if self._reads_until_trial > 0:
            self._reads_until_trial -= 1
            return _threads(os.getpid()).submit(_read, file, start, stop)
        done: Future[Any] = Future()
        began = time.perf_counter()
        done.set_result(_read(file, start, stop))
        is_slow = time.perf_counter() - began > SLOW_SECONDS
        self._reads_until_trial = READS_BETWEEN_TRIALS if is_slow and self._was_slow else 0
        self._was_slow = is_slow
        return done

    def open(self, file: File, parts: Sequence[Sequence[Range]], *, streamed: bool) -> Opened:
        opened = retried("read", file.path, partial(_OpenedFile, file))
        if not streamed and hasattr(os, "posix_fadvise"):
            # The kernel reads ahead while earlier parts are decoded.
            with suppress(OSError):
                for start, stop in coalesced([r for part in parts for r in part], ADVICE_GAP):
                    os.posix_fadvise(opened.fileno, start, stop - start, os.POSIX_FADV_WILLNEED)
        return opened

    def write(self, path: str, data: Any, *, replace: bool = True) -> bool:
        return retried("write", path, partial(_write, Path(path), data, replace))

    def delete(self, paths: Sequence[str]) -> None:
        for path in paths:
            retried("delete", path, partial(Path(path).unlink, missing_ok=True))


class _OpenedFile(Opened):
    def __init__(self, file: File) -> None:
        self._file = file
        try:
            self._source = pa.OSFile(os.fsencode(file.path))
        except FileNotFoundError:
            raise AccessError(
                f"{changed_error(file)} On a cluster, a local path must be on a disk that every "
                "node shares."
            ) from None
        self._twin = None
        try:
            self.fileno: int = self._source.fileno()
        except AttributeError:  # a fault up to pyarrow 24; a file replaced by now fails the check
            self._twin = open(file.path, "rb", buffering=0)  # noqa: SIM115
            self.fileno = self._twin.fileno()

    def source(self) -> Any:
        return self._source

    def check(self, failure: Exception | None = None) -> None:
        if isinstance(failure, OSError) and failure.errno in PASSING:
            raise disk_error("read", self._file.path, failure) from None
        now = retried("read", self._file.path, partial(os.fstat, self.fileno))
        if (now.st_size, now.st_mtime_ns) != (self._file.size, self._file.version):
            raise changed_error(self._file)

    def close(self) -> None:
        self._source.close()
        if self._twin:
            self._twin.close()


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """One pool a process, because a forked child inherits no threads."""
    return ThreadPoolExecutor(THREADS, "feeds-disk")


def _is_folder(path: str) -> bool:
    """os.path.isdir would take a failing mount for a missing folder."""
    try:
        return stat.S_ISDIR(os.stat(path).st_mode)
    except OSError as error:
        if error.errno in PASSING:
            raise
    except ValueError:
        pass
    return False


def _stat(path: str) -> File | None:
    try:
        found = os.stat(path)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    return File(path, found.st_size, found.st_mtime_ns) if stat.S_ISREG(found.st_mode) else None


def _walk(
    folder: str, name: str, start: str, enter: Callable[[str], bool], above: frozenset[str]
) -> Iterator[File]:
    if (real := os.path.realpath(folder)) in above:  # a link back to a folder that holds it
        return
    folders, files = retried("list", folder, partial(_entries, folder, start))
    yield from files
    for entry in folders:
        if enter(inner := name + entry.name):
            yield from _walk(entry.path, f"{inner}/", "", enter, above | {real})


def _entries(folder: str, start: str) -> tuple[list[os.DirEntry[str]], list[File]]:
    """The folders and the files whose names begin with `start`."""
    folders, files = [], []
    for entry in [entry for entry in os.scandir(folder) if entry.name.startswith(start)]:
        if entry.is_dir():
            folders.append(entry)
        elif file := _stat(entry.path):
            files.append(file)
        elif entry.is_symlink():  # broken: reading it fails, so its rows are not lost unseen
            files.append(File(entry.path, 0, 0))
    return folders, files


def _read(file: File, start: int, stop: int) -> Any:
    def once() -> Any:
        with closing(_OpenedFile(file)) as opened:
            data = opened.source().read_at(stop - start, start)
            opened.check()
            return data

    return retried("read", file.path, once)


def _write(target: Path, data: Any, replace: bool) -> bool:
    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with draft.open("xb") as out:
            out.write(data)
            out.flush()
            os.fsync(out.fileno())
        return _publish(draft, target, replace)
    finally:
        with suppress(OSError):
            draft.unlink()


def _publish(draft: Path, target: Path, replace: bool) -> bool:
    if not replace:
        try:
            os.link(draft, target)
            return True
        except OSError:  # it exists, or this file system has no hard links
            if target.exists():
                return target.samefile(draft)  # NFS may make the link and still report a failure
    draft.replace(target)
    return True
