"""Folders in which a log says which files count: finding them, and refusing their dead rows."""

import gzip
import json
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from feeds.core.errors import DataError
from feeds.formats.parquet import patterns
from feeds.storage.ahead import read_ahead
from feeds.storage.base import AccessError, File, Store
from feeds.storage.places import is_url, joined, parent
from feeds.storage.stores import Stores

R = TypeVar("R")

DELTA, HUDI, ICEBERG = "a Delta Lake table", "a Hudi table", "an Iceberg table"
STREAM = "the output of a Spark stream"
FOLDERS = {"_delta_log": DELTA, ".hoodie": HUDI, "_spark_metadata": STREAM}
REMEDIES = {
    DELTA: "Read the table with feeds.read_delta.",
    ICEBERG: "Read the table with feeds.read_iceberg.",
    HUDI: "Export the table to a folder of plain Parquet files, and read that.",
}
MAX_REMOTE_FOLDERS = 64  # each costs four requests
THREADS = 16
# What a log that is damaged, or in another form, makes its reader raise.
LOG_ERRORS = (ValueError, KeyError, TypeError, AttributeError, RecursionError, OSError, EOFError)
_HUDI_FILE = re.compile(r"(?:^|/)([^/_]+)_\d+-\d+-\d+_\d+\.parquet$")
# Partitions, Iceberg's data folder, and the prefixes with which Delta and Iceberg spread files.
_INNER_FOLDER = re.compile(r".+=.*|data|\d+|[A-Za-z0-9]{2}")
_DELTA_FILE = re.compile(r"(\d+)\.(json|checkpoint(\..+)?\.(parquet|json))")

Logs = dict[str, str]  # what each folder is, by its path


def logs_among(root: str, listed: Iterable[str]) -> Logs:
    """The logs that a listing of `root` came across."""
    logs = {}
    for name in listed:
        *folders, last = name.split("/")
        for depth, folder in enumerate(folders):
            if kind := _log_kind(folder, last):
                logs[joined(root, "/".join(folders[:depth])).rstrip("/")] = kind
    return logs


def logs_above(roots: Iterable[str], real: Mapping[str, str], stores: Stores) -> Logs:
    """The logs in or above the folders that were listed, and those that links lead to."""
    starts = {*roots, *(target.rpartition("/")[0] for p, target in real.items() if p != target)}
    is_deep = any(map(_HUDI_FILE.search, real.values()))  # its partitions can have any name
    folders = sorted({f for start in starts for f in _possible_tables(start or "/", is_deep)})
    remote = sorted(filter(is_url, folders), key=lambda folder: folder.count("/"))
    probed = [*(f for f in folders if not is_url(f)), *remote[:MAX_REMOTE_FOLDERS]]
    kinds = for_each_folder(probed, lambda folder: _log_in(stores[folder], folder), stores)
    return {folder: kind for folder, kind in zip(probed, kinds, strict=True) if kind}


def files_by_log(logs: Logs, real: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """For each folder with a log, the files in it: their names there, by their paths."""
    found: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for path, target in real.items() if logs else ():
        for folder in (target, path):
            whole = folder
            while folder and folder not in logs:
                folder = folder.rpartition("/")[0]
            if folder:
                found[folder][path] = whole.removeprefix(f"{folder}/")
                break
    return found


def refuse_dead_rows(
    logs: Logs, real: Mapping[str, str], by_hand: Collection[str], stores: Stores
) -> list[str]:
    """Refuses a table's files, unless they were picked one by one and may all be live.

    It returns a warning for each table whose log cannot tell for sure.
    """
    checks = {DELTA: _dead_in_delta, ICEBERG: _dead_in_iceberg, HUDI: _dead_in_hudi}
    warnings = []
    for folder, names in files_by_log(logs, real).items():
        if (kind := logs[folder]) == STREAM:
            continue
        remedy = REMEDIES[kind]
        claim = f"{folder}/ is {kind}, whose files include rows that were deleted or replaced"
        if not all(path in by_hand for path in names):
            raise DataError(f"{claim}. {remedy}")
        store, given, older = stores[folder], set(names.values()), None
        try:
            dead = checks[kind](store, folder, given)
            older = _older_delta_version(store, folder, given) if dead and kind == DELTA else None
        except (*LOG_ERRORS, zlib.error, pa.ArrowException):
            dead = "its log is unreadable"
        if older is not None:
            warnings.append(
                f"The files given are version {older} of the Delta Lake table {folder}/. In its "
                f"newest, {dead}. Choose with read_delta(uri, version={older}), or read_delta(uri)."
            )
        elif dead:
            raise DataError(f"{claim}: {dead}. {remedy}")
        elif kind != DELTA:
            warnings.append(f"{claim}. The files given may hold some. {remedy}")
    return warnings


def refuse_writing(folder: str, listed: Iterable[str], stores: Stores) -> None:
    real = folder if is_url(folder) else os.path.realpath(folder)
    logs = logs_among(folder, listed) | logs_above({folder, real}, {}, stores)
    for table, kind in logs.items():
        raise DataError(
            f"{table}/ is {kind}, whose log says which files count. Write to another folder."
        )


def for_each_folder(folders: Sequence[str], job: Callable[[str], R], stores: Stores) -> list[R]:
    """The job's results in order. Folders in a bucket are asked about side by side."""
    if not (remote := next(filter(is_url, folders), None)):
        return list(map(job, folders))
    stores[remote]  # made once, before the threads share it
    with ThreadPoolExecutor(THREADS) as threads:
        return list(threads.map(job, folders))


def files_in(store: Store, folder: str, start: str = "") -> dict[str, File]:
    """By name, those that lie in the folder itself."""
    files = store.walk(folder, start, lambda _: False)
    return {n: f for f in files if "/" not in (n := f.path.removeprefix(joined(folder, "")))}


def contents(store: Store, files: Iterable[File]) -> Iterator[bytes]:
    return (bytes(data) for _, data in read_ahead(files, lambda f: store.fetch(f, 0, f.size)))


def json_lines(data: bytes) -> list[Any]:
    return [json.loads(line) for line in data.splitlines() if line.strip()]


def _log_kind(folder: str, file: str) -> str | None:
    if folder == "metadata" and file.endswith((".metadata.json", ".metadata.json.gz")):
        return ICEBERG
    return FOLDERS.get(folder)


def _possible_tables(folder: str, is_deep: bool) -> Iterator[str]:
    """The folder, and those above it of which it may be a part."""
    yield folder
    while is_deep or _INNER_FOLDER.fullmatch(folder.rpartition("/")[2]):
        if folder == (folder := parent(folder)):
            return
        yield folder


def _log_in(store: Store, folder: str) -> str | None:
    with suppress(AccessError):  # access may end at what was asked for
        for name, kind in FOLDERS.items():
            if store.has_folder(joined(folder, name)):
                return kind
        files = islice(store.walk(joined(folder, "metadata"), enter=lambda _: False), 10_000)
        return next(filter(None, (_log_kind("metadata", file.path) for file in files)), None)
    return None


def _dead_in_delta(store: Store, folder: str, names: set[str]) -> str | None:
    *_, (_, is_whole) = _delta_versions(store, folder, from_first=False)
    dead = min((name for name in names if not is_whole.get(name)), default=None)
    if dead in is_whole:
        return f"some rows of {dead} were deleted"
    return dead and f"{dead} is not one of its live files"


def _older_delta_version(store: Store, folder: str, names: set[str]) -> int | None:
    """A version whose files are exactly these."""
    for version, is_whole in _delta_versions(store, folder, from_first=True):
        if is_whole.keys() == names and all(is_whole.values()):
            return version
    return None


def _delta_versions(
    store: Store, folder: str, *, from_first: bool
) -> Iterator[tuple[int, dict[str, bool]]]:
    """Each version's live files, and whether they have all their rows. It is one dict, changed.

    It starts at the last checkpoint, or at the first version that the log still tells.
    """
    log = joined(folder, "_delta_log")
    files = [(m, f) for n, f in files_in(store, log).items() if (m := _DELTA_FILE.fullmatch(n))]
    commits = {int(m[1]): f for m, f in files if m[2] == "json"}
    starts = [int(m[1]) for m, _ in files if m[2] != "json"] + [-1] * (0 in commits)
    start = (min if from_first else max)(starts, default=-1)
    checkpoint = [f for m, f in files if m[2] != "json" and int(m[1]) == start]
    later = sorted(version for version in commits if version > start)
    is_whole: dict[str, bool] = {}

    def apply(actions: list[Any]) -> None:
        # A commit that deletes some of a file's rows both removes and adds the file.
        for removed in filter(None, (action.get("remove") for action in actions)):
            is_whole.pop(unquote(removed["path"]), None)
        for added in filter(None, (action.get("add") for action in actions)):
            is_whole[unquote(added["path"])] = not added.get("deletionVector")

    for actions in _delta_actions(store, log, checkpoint):
        apply(actions)
    yield start, is_whole
    changes = _delta_actions(store, log, [commits[version] for version in later])
    for version, actions in zip(later, changes, strict=True):
        apply(actions)
        yield version, is_whole


def _delta_actions(store: Store, log: str, files: list[File]) -> Iterator[list[Any]]:
    for file, data in zip(files, contents(store, files), strict=True):
        if file.path.endswith(".json"):
            actions = json_lines(data)
        else:
            columns = ["add.path", "add.deletionVector", "sidecar.path"]
            actions = pq.ParquetFile(pa.BufferReader(data)).read(columns).to_pylist()
        if ".checkpoint" in file.path.rpartition("/")[2]:
            actions = [action for action in actions if not action.get("remove")]  # tombstones
            names = [a["sidecar"]["path"].rpartition("/")[2] for a in actions if a.get("sidecar")]
            sidecars = files_in(store, joined(log, "_sidecars")) if names else {}
            yield from _delta_actions(store, log, [sidecars[name] for name in names])
        yield actions


def _dead_in_iceberg(store: Store, folder: str, names: set[str]) -> str | None:
    """By the totals of the current snapshot. Its list of files is in Avro."""
    files = files_in(store, joined(folder, "metadata"))
    newest = max((n for n in files if _log_kind("metadata", n)), key=patterns.natural_order)
    (data,) = contents(store, [files[newest]])
    table = json.loads(gzip.decompress(data) if ".gz" in newest else data)
    snapshots = {one["snapshot-id"]: one for one in table["snapshots"]}
    totals = snapshots[table["current-snapshot-id"]].get("summary", {})
    if int(totals.get("total-delete-files", 0)):
        return "it has files of deletes"
    live = int(totals.get("total-data-files", len(names)))
    return f"it has {live:,} live file(s), not {len(names):,}" if len(names) > live else None


def _dead_in_hudi(store: Store, folder: str, names: set[str]) -> str | None:
    """By the files' names, which begin with the file group of which each is a version."""
    groups: dict[str, str] = {}
    for name in sorted(names):
        if not (match := _HUDI_FILE.search(name)):
            return f"{name} is not one of its base files"
        if (other := groups.setdefault(name[: match.end(1)], name)) != name:
            return f"{name} replaces {other}"
    return None
