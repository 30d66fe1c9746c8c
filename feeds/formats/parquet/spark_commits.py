"""The files that Spark's failed and overwritten jobs leave behind, by its own records."""

import json
import re
from collections.abc import Mapping
from itertools import accumulate
from urllib.parse import unquote

from feeds.core.errors import DataError
from feeds.formats.parquet import table_logs
from feeds.formats.parquet.table_logs import LOG_ERRORS, Logs, contents, files_in
from feeds.storage.base import Store
from feeds.storage.places import joined
from feeds.storage.stores import Stores

_BATCH = re.compile(r"(\d+)(\.compact)?")
_TRANSACTION = re.compile(r"-tid-(\d+)-[^/]*$")  # in the names of Databricks' files


def uncommitted(logs: Logs, real: Mapping[str, str], stores: Stores) -> tuple[set[str], list[str]]:
    """The paths that Spark would not read, and a warning that says so."""
    stale: set[str] = set()
    for folder, names in table_logs.files_by_log(logs, real).items():
        if logs[folder] == table_logs.STREAM:
            listed = _in_stream_log(stores[folder], joined(folder, "_spark_metadata"))
            stale |= {path for path, name in names.items() if name not in listed}
    tagged = {path: m for path, target in real.items() if (m := _TRANSACTION.search(target))}
    folders = sorted({real[path].rpartition("/")[0] for path in tagged})
    found = table_logs.for_each_folder(folders, lambda f: _undone(stores[f], f), stores)
    undone = dict(zip(folders, found, strict=True))
    for path, match in tagged.items():
        folder, _, name = real[path].rpartition("/")
        if {name, match[1]} & undone[folder]:
            stale.add(path)
    if not stale:
        return stale, []
    text = (
        f"{len(stale):,} file(s), such as {min(stale)}, which Spark's records (_spark_metadata or "
        "_committed_*) do not list: a job failed, is still running, or was overwritten. To read "
        "them anyway, copy them to another folder."
    )
    if len(stale) == len(real):
        raise DataError(f"There is nothing to read but {text}")
    return stale, [f"Left out {text}"]


def _in_stream_log(store: Store, log: str) -> set[str]:
    batches = sorted(
        (int(match[1]), bool(match[2]), file)
        for name, file in files_in(store, log).items()
        if (match := _BATCH.fullmatch(name))
    )
    start = max((number for number, is_compact, _ in batches if is_compact), default=0)
    files = [file for number, _, file in batches if number >= start]
    paths: set[str] = set()
    for file, data in zip(files, contents(store, files), strict=True):
        try:
            version, _, lines = data.partition(b"\n")
            if version.strip() != b"v1":
                raise ValueError
            for entry in table_logs.json_lines(lines):
                change = paths.discard if entry.get("action") == "delete" else paths.add
                change(str(entry["path"]))
        except LOG_ERRORS:
            raise _damaged(file.path) from None
    return {name for path in paths for form in {path, unquote(path)} for name in _endings(form)}


def _endings(path: str) -> list[str]:
    """What a file may be called inside its folder. The log's paths are from before any move."""
    return list(accumulate(reversed(path.split("/")), lambda below, name: f"{name}/{below}"))


def _undone(store: Store, folder: str) -> set[str]:
    """The names of the files that a commit removed, and the transactions with no commit."""
    marks = files_in(store, folder, "_")
    started = (name.removeprefix("_started_") for name in marks if name.startswith("_started_"))
    undone = {number for number in started if f"_committed_{number}" not in marks}
    commits = [file for name, file in marks.items() if name.startswith("_committed_") and file.size]
    for file, data in zip(commits, contents(store, commits), strict=True):
        try:
            undone.update(json.loads(data).get("removed", ()))
        except LOG_ERRORS:
            raise _damaged(file.path) from None
    return undone


def _damaged(path: str) -> DataError:
    return DataError(
        f"{path} is damaged, so it is unknown which files Spark committed. Restore it, or copy "
        "the files that you want to another folder."
    )
