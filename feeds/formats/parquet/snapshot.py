"""The files that a feed was first opened with, kept so that a restarted job sees the same ones.

Version 1 is {"format", "version", "root", "files": [[name, size, footer]]}. `footer` is a digest
of the footer, "bad" for a file that was skipped, or null if it was not read.
"""

import json
from dataclasses import dataclass, replace

from feeds.core.errors import DataError, StateError
from feeds.core.versions import readable_version
from feeds.formats.parquet.listing import Listing
from feeds.storage.base import File, Store

FORMAT = "feeds.parquet.snapshot"
VERSION = 1
MAX_BYTES = 256 << 20
BAD = "bad"


@dataclass(frozen=True)
class Snapshot:
    path: str
    root: str
    files: dict[str, tuple[int, str | None]]

    def restrict(self, listing: Listing) -> tuple[Listing, dict[str, str | None]]:
        """The listing as it was, and each file's footer by path. The folder may have moved."""
        listed = {file.path: file for file in listing.files}
        root = self.root
        if not any(_path(root, name) in listed for name in self.files):
            root = listing.root
        gone, footers = [], {}
        for name, (size, footer) in self.files.items():
            path = _path(root, name)
            if footer != BAD and (path not in listed or listed[path].size != size):
                raise self.mismatch(path, "has changed" if path in listed else "is not found")
            gone += [] if path in listed else [File(path, size, 0)]
            footers[path] = footer
        files = [*(file for file in listing.files if file.path in footers), *gone]
        return replace(listing, root=root, files=files, unsure=set()), footers

    def mismatch(self, path: str, how: str) -> DataError:
        return DataError(
            f"{path}, which the snapshot {self.path} holds, {how}. Restore the file, or use a new "
            "snapshot to start afresh on the data as it is now."
        )

    def save(self, store: Store) -> bool:
        """False if another process has saved one first."""
        head = json.dumps({"format": FORMAT, "version": VERSION, "root": self.root})
        lines = ",\n".join(json.dumps([name, *entry]) for name, entry in self.files.items())
        text = f'{head[:-1]}, "files": [\n{lines}\n]}}\n'
        return store.write(self.path, text.encode(), replace=False)


def load_snapshot(store: Store, path: str) -> Snapshot | None:
    if (data := store.read(path, MAX_BYTES)) is None:
        if store.has_folder(path):
            raise StateError(f"snapshot={path} is a folder. Name a file, such as snapshot.json.")
        return None
    try:
        saved = json.loads(data)
        if saved["format"] != FORMAT:
            raise ValueError
        readable_version(saved["version"], VERSION, f"The snapshot {path}", StateError)
        files = {name: (size, footer) for name, size, footer in saved["files"]}
        texts = [saved["root"], *files, *(footer or "" for _, footer in files.values())]
        if not files or not all(isinstance(text, str) for text in texts):
            raise ValueError
        return Snapshot(path, saved["root"], files)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise StateError(
            f"{path} is not a snapshot of Parquet files, or is damaged. Restore it, or name a file "
            "that does not exist yet."
        ) from None


def _path(root: str, name: str) -> str:
    return f"{root.rstrip('/')}/{name}" if root else name
