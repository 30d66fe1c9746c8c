"""Where a TileDB array is, and how to reach it."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import tiledb

from feeds.core.errors import DataError, RecipeError, StorageError
from feeds.formats.tiledb.contexts import Settings, context_for, files_of, settings_of
from feeds.storage.base import AccessError
from feeds.storage.places import full_path, is_url

T = TypeVar("T")

LISTED_ARRAYS = 20
LOG_IN = (
    "Log in with `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS."
)
REMEDIES = {
    r'"code": ?401|UNAUTHENTICATED|[Cc]redentials': f"No valid credentials. {LOG_IN}",
    r'"code": ?403|PERMISSION_DENIED': f"This account has no permission there. {LOG_IN}",
    r"No space left|quota exceeded": "Free some space there.",
    r"[Ee]ncrypt": "Check sm.encryption_type and sm.encryption_key in config=.",
    r"Retry policy exhausted": "The server kept failing; vfs.gcs.request_timeout_ms in config= "
    "sets how long to try.",
}
_REFUSED = re.compile(r'"code": ?40[13]|UNAUTHENTICATED|PERMISSION_DENIED|Invalid Credentials')
_PASSING = re.compile(
    r'Retry policy exhausted|CURL error|"code": ?(408|429|5\d\d)|No space left|quota exceeded'
    r"|Stale file handle|Input/output error|timed out|Too many open files"
)
_SECRET = re.compile(r"key|secret|token|password|identity|credential")


@dataclass(frozen=True)
class Address:
    """A URI and TileDB settings. Unlike a context, it can be pickled."""

    uri: str
    config: Settings = field(default=(), repr=False)  # may hold credentials

    @classmethod
    def of(cls, uri: object, config: object, call: str) -> "Address":
        """Checks the arguments that a user gave to `call`."""
        text = full_path(uri, call, any_scheme=True)
        if text.startswith(("tiledb://", "mem://")):
            raise RecipeError(f"{call} takes a path or a gs:// URI, not {text!r}.")
        address = cls(text, settings_of(config, call))
        try:
            address.context()
        except tiledb.TileDBError as error:
            raise RecipeError(f"{call}: TileDB refuses config=: {address._safe(error)}") from None
        return address

    @property
    def is_remote(self) -> bool:
        return is_url(self.uri)

    def context(self) -> Any:
        """This process's `tiledb.Ctx` for these settings."""
        return context_for(self.config, self.is_remote)

    def inside(self, name: str) -> "Address":
        return Address(f"{self.uri}/{name}", self.config)

    def for_bookkeeping(self) -> "Address":
        """The same place, for writing a schema or metadata.

        An upload in parts puts temporary objects beside its own. While they are there, and for good
        if one's deletion is refused, TileDB takes them for schemas or metadata, and fails.
        """
        direct = dict(self.config) | {"vfs.gcs.use_multi_part_upload": "false"}
        return Address(self.uri, tuple(sorted(direct.items()))) if self.is_remote else self

    def open(self, mode: str = "r", timestamp: int | tuple[int, int] | None = None) -> Any:
        return tiledb.open(self.uri, mode, timestamp=timestamp, ctx=self.context())

    def files(self) -> Any:
        return files_of(self.context())

    @contextlib.contextmanager
    def errors(self, doing: str = "read") -> Iterator[None]:
        """Turns what TileDB raises into a DataError that names the array."""
        try:
            yield
        except (tiledb.TileDBError, RuntimeError, MemoryError, UnicodeError, OSError) as error:
            said = self._safe(error)
            remedies = (remedy for sign, remedy in REMEDIES.items() if re.search(sign, said))
            remedy = next(remedies, "Check that the array is whole, and that you have access.")
            kind = StorageError if _PASSING.search(said) else DataError
            kind = AccessError if _REFUSED.search(said) else kind
            raise kind(f"Cannot {doing} {self.uri}: {said.rstrip('.')}. {remedy}") from None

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


def twice(action: Callable[[], T], after: type[DataError] = DataError) -> T:
    """TileDB never repeats a refused request, though GCS at times refuses a good token."""
    try:
        return action()
    except after:
        return action()
