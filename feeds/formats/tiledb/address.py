"""Where a TileDB array is, and how to reach it."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import tiledb

from feeds.core.errors import DataError, RecipeError

Settings = tuple[tuple[str, str], ...]

DEFAULTS = {
    # Or TileDB hands its buffers back to the system after each query, and faults them in again.
    "sm.mem.malloc_trim": "false",
    "sm.enable_signal_handlers": "false",  # Ctrl-C is the program's business
    # TileDB-Py's own estimates for cells of varying length are wrong, and fail large reads.
    "py.exact_init_buffer_bytes": "true",
    "py.init_buffer_bytes": str(24 << 20),
    "py.max_incomplete_retries": "6",  # after which a read starts again with larger buffers
    # TileDB 2.30's background merge of tiles has a race that crashes sparse reads (in MergeUnit).
    "sm.query.sparse_global_order.preprocess_tile_merge": "0",
    "vfs.gcs.request_timeout_ms": "60000",  # how long it retries; its own 3 s end at a few 503s
}
REMOTE_REQUESTS = 16
LISTED_ARRAYS = 20
LOG_IN = (
    "Log in with `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS."
)
REMEDIES = {
    r'"code": ?401|UNAUTHENTICATED|[Cc]redentials': f"No valid credentials. {LOG_IN}",
    r'"code": ?403|PERMISSION_DENIED': f"This account has no permission there. {LOG_IN}",
    r"[Ee]ncrypt": "Check sm.encryption_type and sm.encryption_key in config=.",
    r"Retry policy exhausted": "The server kept failing; vfs.gcs.request_timeout_ms in config= "
    "sets how long to try.",
}
_SECRET = re.compile(r"key|secret|token|password|identity|credential")


@dataclass(frozen=True)
class Address:
    """A URI and TileDB settings. Unlike a context, it can be pickled."""

    uri: str
    config: Settings = field(default=(), repr=False)  # may hold credentials

    @classmethod
    def of(cls, uri: object, config: object, call: str) -> "Address":
        """Checks the arguments that a user gave to `call`."""
        text = os.fspath(uri) if isinstance(uri, os.PathLike) else uri
        if not isinstance(text, str) or not text or "\0" in text:
            raise RecipeError(f"{call} takes the path or URI of an array, not {uri!r}.")
        text = re.sub(r"^gcs://", "gs://", text.removeprefix("file://"))
        if text.startswith(("tiledb://", "mem://")):
            raise RecipeError(f"{call} takes a path or a gs:// URI, not {text!r}.")
        if re.match(r"gs:/[^/]", text):  # what pathlib makes of a URI
            text = text.replace("gs:/", "gs://", 1)
        text = text.rstrip("/") if "://" in text else os.path.abspath(os.path.expanduser(text))
        address = cls(text, _settings(config, call))
        try:
            address.context()
        except tiledb.TileDBError as error:
            raise RecipeError(f"{call}: TileDB refuses config=: {address._safe(error)}") from None
        return address

    @property
    def is_remote(self) -> bool:
        return "://" in self.uri

    def context(self) -> Any:
        """This process's `tiledb.Ctx` for these settings."""
        threads = _threads()
        requests = max(threads, REMOTE_REQUESTS) if self.is_remote else threads
        pools = {"sm.compute_concurrency_level": threads, "sm.io_concurrency_level": requests}
        settings = DEFAULTS | {key: str(count) for key, count in pools.items()}
        chosen = {key: value for key, value in settings.items() if not _in_environment(key)}
        return _context(tuple((chosen | dict(self.config)).items()), os.getpid())

    def files(self) -> Any:
        return tiledb.VFS(ctx=self.context())

    @contextlib.contextmanager
    def errors(self, doing: str = "read") -> Iterator[None]:
        """Turns what TileDB raises into a DataError that names the array."""
        try:
            yield
        except (tiledb.TileDBError, RuntimeError, MemoryError, UnicodeError) as error:
            said = self._safe(error)
            remedies = (remedy for sign, remedy in REMEDIES.items() if re.search(sign, said))
            remedy = next(remedies, "Check that the array is whole, and that you have access.")
            raise DataError(f"Cannot {doing} {self.uri}: {said.rstrip('.')}. {remedy}") from None

    def kind(self) -> str | None:
        """What TileDB finds here: "array", "group" or None."""
        with self.errors("open"):
            kind: str | None = tiledb.object_type(self.uri, ctx=self.context())
            return kind

    def names_in(self, folder: str = "") -> list[str]:
        """The entries of a folder under the URI; none if there is no such folder."""
        files, path = self.files(), f"{self.uri}/{folder}".rstrip("/")
        with self.errors("list"):
            entries = files.ls(path) if self.is_remote or files.is_dir(path) else []
        return sorted(entry.rstrip("/").rpartition("/")[2] for entry in entries)

    def require_array(self) -> None:
        kind = self.kind()
        if kind == "array":
            return
        if arrays := self._arrays_inside(kind):
            more = " and more" if len(arrays) > LISTED_ARRAYS else ""
            raise DataError(
                f"{self.uri} is a {kind or 'folder'}, not an array. It holds the arrays "
                f"{', '.join(arrays[:LISTED_ARRAYS])}{more}. Read one of them, or join several "
                "with read_tiledb({name: uri})."
            )
        found = "is a group that holds no array" if kind else "is not a TileDB array"
        if not self.is_remote and not os.path.exists(self.uri):
            found = "does not exist"
        raise DataError(f"{self.uri} {found}. Give the folder that holds __schema.")

    def _arrays_inside(self, kind: str | None) -> list[str]:
        """A search, nearest first, that gives up on a large tree."""
        arrays: list[str] = []
        waiting = self._members(kind)
        for _ in range(10 * LISTED_ARRAYS):
            if not waiting or len(arrays) > LISTED_ARRAYS:
                break
            member = waiting.pop(0)
            if (found := member.kind()) == "array":
                arrays.append(member.uri)
            elif found:
                waiting += member._members(found)
        return list(dict.fromkeys(arrays))

    def _members(self, kind: str | None) -> list["Address"]:
        uris = [f"{self.uri}/{name}" for name in self.names_in() if not name.startswith("__")]
        if kind == "group":
            with self.errors("open"), tiledb.Group(self.uri, ctx=self.context()) as group:
                uris += [member.uri.removeprefix("file://").rstrip("/") for member in group]
        return [Address(uri, self.config) for uri in dict.fromkeys(uris)]

    def _safe(self, error: BaseException) -> str:
        said = str(error).strip() or type(error).__name__
        for key, value in self.config:
            if value and _SECRET.search(key):
                said = said.replace(value, "...")
        return said[:600]


def _settings(config: Any, call: str) -> Settings:
    if isinstance(config, tiledb.Ctx):
        config = config.config()
    if isinstance(config, tiledb.Config):
        usual = tiledb.Config().dict()
        config = {key: value for key, value in config.dict().items() if usual.get(key) != value}
    if not isinstance(config, Mapping | None):
        raise RecipeError(
            f"{call}: config= takes a dict of TileDB settings, not a {type(config).__name__}."
        )
    settings = {
        str(key): str(value).lower() if isinstance(value, bool) else str(value)
        for key, value in (config or {}).items()
    }
    return tuple(sorted(settings.items()))


def _in_environment(key: str) -> bool:
    return f"TILEDB_{key.upper().replace('.', '_')}" in os.environ


def _threads() -> int:
    """Ray sets OMP_NUM_THREADS to a task's CPUs, so tasks on every core do not oversubscribe."""
    given = os.environ.get("OMP_NUM_THREADS", "")
    return max(int(given), 1) if given.isdecimal() else min(os.cpu_count() or 1, 16)


@lru_cache(maxsize=16)
def _context(settings: Settings, process: int) -> Any:
    with _starting_batch_threads():
        return tiledb.Ctx(tiledb.Config(dict(settings)))


@contextlib.contextmanager
def _starting_batch_threads() -> Iterator[None]:
    """Threads that start meanwhile never preempt the one that wakes them.

    A query runs its own pieces of work, but spins if one of TileDB's threads has taken them first.
    """
    is_changed = False
    with contextlib.suppress(AttributeError, OSError):  # not Linux, or not allowed
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            is_changed = True
    try:
        yield
    finally:
        if is_changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
