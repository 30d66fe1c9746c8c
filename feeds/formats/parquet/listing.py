"""From the paths that a user gives to the files that may hold rows."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice, takewhile

from feeds.core.errors import DataError, nearest_names
from feeds.formats.parquet import marker, path_warnings, patterns, table_logs
from feeds.formats.parquet.spark_commits import uncommitted
from feeds.storage.ahead import read_ahead
from feeds.storage.base import AccessError, File, Store
from feeds.storage.places import is_url, joined, parent, split
from feeds.storage.stores import Stores


@dataclass(frozen=True)
class Listing:
    root: str  # the deepest folder that holds all the paths; "" if there is none
    files: list[File]  # in the order of reading
    unsure: set[str]  # the paths of those whose names do not tell whether they are Parquet
    is_whole: bool  # False if the paths may have picked some of a folder's partitions
    warnings: list[str]
    order_warning: str | None

    def name(self, path: str) -> str:
        return path.removeprefix(joined(self.root, "")) if self.root else path


def list_files(
    paths: Sequence[str], stores: Stores, *, sort_paths: bool, for_snapshot: bool = False
) -> Listing:
    """With `for_snapshot`, a saved list says which files count, whatever logs and markers say."""
    found: dict[str, list[File]] = {}
    named, roots = set(), []
    hidden: list[str] = []
    logs: table_logs.Logs = {}
    for path, file in read_ahead(dict.fromkeys(paths), lambda path: stores[path].stat(path)):
        # On GCS, an empty object may stand for a folder of its name.
        if file and (file.size or not stores[path].has_folder(path)):
            found[path] = [file]
            named.add(path)
            roots.append(parent(path))
        else:
            root, pattern = root_and_pattern(stores[path], path)
            listed = walk(stores[path], root, pattern)
            found[path] = _chosen(stores[path], path, root, pattern, listed, for_snapshot)
            logs |= table_logs.logs_among(root, listed)
            hidden += path_warnings.underscored(root, pattern, listed)
            roots.append(root)
    asked = [file for path in paths for file in found[path]]
    files = {file.path: file for file in asked}
    warnings = path_warnings.left_out(set(hidden) - files.keys())
    if not for_snapshot:
        real, links = _real_paths(files)
        logs |= table_logs.logs_above(roots, real, stores)
        warnings += table_logs.refuse_dead_rows(logs, real, named | links, stores)
        stale, notes = uncommitted(logs, real, stores)
        asked = [file for file in asked if file.path not in stale]
        warnings += [
            *notes,
            *path_warnings.stray_parts((real[path] for path in named | links), stores),
        ]
        warnings += path_warnings.linked_twice(real) if sort_paths else []
    order = [file.path for file in asked]
    in_order = sorted(set(order), key=patterns.natural_order) if sort_paths and paths[1:] else order
    return Listing(
        root=(root := _common_folder(roots)),
        files=[files[path] for path in in_order],
        unsure={p for p in files if p not in named and not patterns.is_named_parquet(p)},
        is_whole=list(found) == [root] and not patterns.is_pair(root.rpartition("/")[2]),
        warnings=warnings,
        order_warning=path_warnings.reordered(order) if in_order != order else None,
    )


def walk(store: Store, root: str, pattern: Sequence[str] = ()) -> dict[str, File]:
    """By relative name, the files that may match, and those that tell what a folder is."""

    def enter(name: str) -> bool:
        *above, last = names = name.split("/")
        is_log = last in table_logs.FOLDERS and patterns.matches(pattern, above, folder=True)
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


def _chosen(
    store: Store,
    path: str,
    root: str,
    pattern: Sequence[str],
    listed: dict[str, File],
    skip_unfinished: bool,
) -> list[File]:
    """Those of the listed files that the path asks for, in path order."""
    if pattern and (own := store.stat(joined(root, marker.NAME)).result()):
        listed[marker.NAME] = own
    files = data_files(listed, pattern)
    markers = [name for name in listed if name.rpartition("/")[2] == marker.NAME]
    replaced: set[str] = set()
    for name in sorted(markers, key=len):  # an outer one may have replaced those inside it
        file, folders = listed[name], name.split("/")[:-1]
        if name in replaced or not patterns.matches(pattern, folders, folder=True):
            continue
        if (found := marker.read_marker(store, file.path)) is None:
            continue
        folder = name.removesuffix(marker.NAME)
        replaced |= {folder + other for other in found.replaced}
        is_refused = not found.complete and not skip_unfinished
        if is_refused and (not pattern or any(other.startswith(folder) for other in files)):
            raise DataError(
                f"{parent(file.path)} is still being written, or its writing was interrupted. Wait "
                "for it, or write it again with overwrite=True."
            )
        _apply_marker(found, file.path, folder, pattern, files)
    if not files:
        raise _nothing_found(store, path, root, pattern, list(listed))
    return sorted(files.values(), key=lambda file: patterns.natural_order(file.path))


def _real_paths(paths: Iterable[str]) -> tuple[dict[str, str], set[str]]:
    """Each path with its links followed, and the paths that are links themselves."""
    real, links, real_folder = {}, set(), cache(os.path.realpath)
    for path in paths:
        if is_url(path):
            real[path] = path
        elif os.path.islink(path):
            real[path] = os.path.realpath(path)
            links.add(path)
        else:
            folder, _, name = path.rpartition("/")
            real[path] = joined(real_folder(folder or "/"), name)
    return real, links


def root_and_pattern(store: Store, path: str) -> tuple[str, list[str]]:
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

    with suppress(AccessError):
        for file in islice(store.walk(folder, enter=note), 3000):
            names.append(file.path.removeprefix(joined(folder, "")).partition("/")[0])
    return sorted(set(names))


def _common_folder(folders: list[str]) -> str:
    levels = zip(*([root, *names] for root, names in map(split, set(folders))), strict=False)
    shared = [names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)]
    if not shared:
        return ""
    return joined(shared[0], "/".join(shared[1:])) if shared[1:] else shared[0]
