"""From the paths that a user gives to the files that may hold rows."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, takewhile

from feeds.core.errors import DataError, nearest_names
from feeds.formats.parquet import marker, patterns
from feeds.storage.ahead import read_ahead
from feeds.storage.base import File, StorageError, Store
from feeds.storage.places import Stores, joined, parent, split

_TABLE_LOGS = {"_delta_log": "a Delta Lake", ".hoodie": "a Hudi"}


@dataclass(frozen=True)
class Listing:
    root: str  # the deepest folder that holds all the paths; "" if there is none
    files: list[File]  # in path order
    unsure: set[str]  # the paths of those whose names do not tell whether they are Parquet

    def name(self, path: str) -> str:
        return path.removeprefix(joined(self.root, "")) if self.root else path


def list_files(paths: Sequence[str], stores: Stores, *, skip_unfinished: bool = False) -> Listing:
    found: dict[str, File] = {}
    named, roots = set(), []
    for path, file in read_ahead(dict.fromkeys(paths), lambda path: stores[path].stat(path)):
        # On GCS, an empty object may stand for a folder of its name.
        if file and (file.size or not stores[path].has_folder(path)):
            found[path] = file
            named.add(path)
            roots.append(parent(path))
        else:
            root, files = _expanded(stores[path], path, skip_unfinished)
            found |= {file.path: file for file in files}
            roots.append(root)
    order = sorted(found, key=patterns.natural_order)
    unsure = {path for path in order if path not in named and not patterns.is_named_parquet(path)}
    return Listing(_common_folder(roots), [found[path] for path in order], unsure)


def walk(store: Store, root: str, pattern: Sequence[str] = ()) -> dict[str, File]:
    """By relative name, the files that may match, and those that tell what a folder is."""

    def enter(name: str) -> bool:
        *above, last = names = name.split("/")
        is_log = last in _TABLE_LOGS and patterns.matches(pattern, above, folder=True)
        return is_log or patterns.matches(pattern, names, folder=True)

    start = patterns.literal_start(pattern[0]) if pattern else ""
    return {f.path.removeprefix(joined(root, "")): f for f in store.walk(root, start, enter)}


def data_files(listed: dict[str, File], pattern: Sequence[str] = ()) -> dict[str, File]:
    ending = pattern[-1].rpartition(".")[2] if pattern else ""
    is_asked_for = patterns.is_named_otherwise(f".{ending}")
    return {
        name: file
        for name, file in listed.items()
        if patterns.matches(pattern, name.split("/"))
        and (is_asked_for or not patterns.is_named_otherwise(name))
        and (file.size or patterns.is_named_parquet(name))
    }


def refuse_tables(store: Store, root: str, listed: Iterable[str], used: Iterable[str]) -> None:
    """Refuses files that lie in a table whose log says which of them count."""
    tables: dict[str, str] = {}
    for name in listed:
        *folders, last = name.split("/")
        for depth, folder in enumerate(folders):
            if kind := _table_kind(folder, last):
                tables[joined(root, "".join(f"{above}/" for above in folders[:depth]))] = kind
    for folder in _possible_tables(root):
        with suppress(StorageError):  # access may end at the folder that was asked for
            tables |= {joined(folder, ""): kind for kind in _logs_in(store, folder)}
    for name in used if tables else ():
        for folder, kind in tables.items():
            if joined(root, name).startswith(folder):
                raise DataError(
                    f"{folder} is {kind} table, whose files include rows that were deleted or "
                    "replaced. Export the table to a folder of plain Parquet files, and read that."
                )


def _table_kind(folder: str, file: str) -> str | None:
    if folder == "metadata" and file.endswith((".metadata.json", ".metadata.json.gz")):
        return "an Iceberg"
    return _TABLE_LOGS.get(folder)


def _possible_tables(folder: str) -> Iterable[str]:
    """The folder, and those above it of which it may be a partition."""
    yield folder
    while (name := folder.rpartition("/")[2]) and ("=" in name or name == "data"):
        if folder == (folder := parent(folder)):
            return
        yield folder


def _logs_in(store: Store, folder: str) -> Iterable[str]:
    yield from (kind for log, kind in _TABLE_LOGS.items() if store.has_folder(joined(folder, log)))
    for file in islice(store.walk(joined(folder, "metadata"), enter=lambda _: False), 10_000):
        if kind := _table_kind("metadata", file.path):
            yield kind
            return


def _expanded(store: Store, path: str, skip_unfinished: bool) -> tuple[str, list[File]]:
    root, pattern = _root_and_pattern(store, path)
    listed = walk(store, root, pattern)
    if pattern and (own := store.stat(joined(root, marker.NAME)).result()):
        listed[marker.NAME] = own
    files = data_files(listed, pattern)
    refuse_tables(store, root, listed, files)
    for name, file in listed.items():
        *folders, last = name.split("/")
        if last != marker.NAME or not patterns.matches(pattern, folders, folder=True):
            continue
        if (found := marker.read_marker(store, file.path)) is None:
            continue
        folder = name.removesuffix(marker.NAME)
        is_refused = not found.complete and not skip_unfinished
        if is_refused and (not pattern or any(other.startswith(folder) for other in files)):
            raise DataError(
                f"{parent(file.path)} is still being written, or its writing was interrupted. Wait "
                "for it, or write it again with overwrite=True."
            )
        _apply_marker(found, file.path, folder, pattern, files)
    if not files:
        raise _nothing_found(store, path, root, pattern, list(listed))
    return root, list(files.values())


def _root_and_pattern(store: Store, path: str) -> tuple[str, list[str]]:
    """A folder whose name looks like a pattern, such as `run[1]`, is taken as it is."""
    root, names = split(path)
    for depth, name in enumerate(names):
        if patterns.has_wildcard(name) and not store.has_folder(joined(root, name)):
            return root, names[depth:]
        root = joined(root, name)
    return root, []


def _apply_marker(
    found: marker.Marker, path: str, folder: str, pattern: Sequence[str], files: dict[str, File]
) -> None:
    for name in [name for name in files if name.startswith(folder)]:
        if found.hides(name.removeprefix(folder)):
            del files[name]
    for name in found.files:
        if folder + name not in files and patterns.matches(pattern, (folder + name).split("/")):
            raise DataError(
                f"{parent(path)} lacks {name}, which was written to it. Copy or write the folder "
                f"again, or delete its {marker.NAME} to read the files that are left."
            )


def _nothing_found(
    store: Store, path: str, root: str, pattern: Sequence[str], listed: list[str]
) -> DataError:
    if pattern:
        near = listed or _names_in(store, root)
        hint = nearest_names("/".join(pattern), near) if near else f"Nothing is in {root}."
        return DataError(f"No Parquet file matches {path}. {hint}")
    if listed or store.has_folder(path):
        return DataError(f"There is no Parquet file in {path}. {nearest_names('', listed)}")
    near = _names_in(store, parent(path))
    hint = nearest_names(path.rpartition("/")[2], near) if near else "Check its spelling."
    return DataError(f"There is no file or folder {path}. {hint}")


def _names_in(store: Store, folder: str) -> list[str]:
    """Some of the files and folders in a folder, to suggest."""
    names: list[str] = []

    def note(name: str) -> bool:
        names.append(name)
        return False

    with suppress(StorageError):
        for file in islice(store.walk(folder, enter=note), 3000):
            names.append(file.path.removeprefix(joined(folder, "")).partition("/")[0])
    return sorted(set(names))


def _common_folder(folders: list[str]) -> str:
    levels = zip(*([root, *names] for root, names in map(split, set(folders))), strict=False)
    shared = [names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)]
    if not shared:
        return ""
    return joined(shared[0], "/".join(shared[1:])) if shared[1:] else shared[0]
