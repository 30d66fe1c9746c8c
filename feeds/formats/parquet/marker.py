"""The file that makes a written folder whole or nothing.

Version 1 is {"version", "complete", "files": {name: size}, "replaced": [name], "writer"}. Readers
leave out the writer's parts that it does not list, and the files that it has replaced.
"""

import json
import re
from dataclasses import dataclass, field

from feeds.core.errors import DataError
from feeds.core.versions import readable_version
from feeds.storage.base import Store

NAME = "_feeds.json"
VERSION = 1
MAX_BYTES = 256 << 20
PART = re.compile(r"part-\d{5,}-\d{3,}-[0-9a-f]{12}\.feeds\.parquet")


def part_name(pool: int, number: int, attempt: str) -> str:
    return f"part-{pool:05}-{number:03}-{attempt}.feeds.parquet"


@dataclass(frozen=True, kw_only=True)
class Marker:
    complete: bool
    files: dict[str, int] = field(default_factory=dict)
    replaced: frozenset[str] = frozenset()
    # Tells one write from another: random while it lasts, none if it gave up, and then a digest of
    # its recipe.
    writer: str = ""

    def hides(self, name: str) -> bool:
        return name in self.replaced or (name not in self.files and bool(PART.fullmatch(name)))

    def to_bytes(self) -> bytes:
        saved = {"version": VERSION, "complete": self.complete, "files": self.files}
        saved |= {"replaced": sorted(self.replaced), "writer": self.writer}
        return json.dumps(saved, indent=1).encode()


def read_marker(store: Store, path: str) -> Marker | None:
    if (data := store.read(path, MAX_BYTES)) is None:
        return None
    try:
        saved = json.loads(data)
        readable_version(saved["version"], VERSION, path, DataError)
        return Marker(
            complete=saved["complete"] is True,
            files={name: int(size) for name, size in saved["files"].items()},
            replaced=frozenset(saved["replaced"]),
            writer=str(saved.get("writer", "unknown")),
        )
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        raise DataError(
            f"{path} is damaged, so it is unknown whether the folder is whole. Write the folder "
            "again, or delete this file to read whatever lies beside it."
        ) from None
