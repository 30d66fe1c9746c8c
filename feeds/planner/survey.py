"""The pass that counts each chunk's rows, and finds where groups begin."""

import zlib
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feeds.columns.arrow import rows_to_arrow
from feeds.core.errors import DataError
from feeds.core.tally import Tally, checksum
from feeds.formats.source import Reader, Span
from feeds.order.arrays import Array, offsets_of
from feeds.order.grouping import ordered_groups
from feeds.planner.chunks import Chunks
from feeds.planner.runner import Needs, Runner, with_progress
from feeds.stages.placed import Survey
from feeds.stages.split import require_key


@dataclass(frozen=True)
class _Found:
    counts: Array  # (chunks of the pool,)
    runs: list[tuple[pa.Array, Array]]  # for each piece, the keys of its runs and their lengths
    dropped: Counter[str]
    trail: list[int]


def survey(
    chunks: Chunks, by: str | None, enough: int | None, pool_rows: int, run: Runner, needs: Needs
) -> tuple[Survey, Counter[str]]:
    """The survey, and the rows dropped on the way. Chunks after `enough` rows count as empty."""
    if by is None and chunks.counts is not None:
        return _one_group(chunks.counts), Counter()
    pools = ordered_groups(chunks.stored_rows, pool_rows)
    columns = [] if by is None else [by]
    items = (
        (chunks.reader([Span(chunk) for chunk in pools[pool]], columns, 0), len(pools[pool]), by)
        for pool in range(len(pools))
    )
    counts = np.zeros(len(chunks.stored_rows), np.int64)
    runs: list[tuple[pa.Array, Array]] = []
    dropped: Counter[str] = Counter()
    done = total = check = 0
    for found in with_progress(run(_survey_pool, items, needs), len(pools), "counting rows"):
        counts[done : done + len(found.counts)] = found.counts
        done, total = done + len(found.counts), total + int(found.counts.sum())
        runs += found.runs
        check = checksum([check, *found.trail, *found.counts.tolist()])
        dropped += found.dropped
        if enough is not None and total >= enough:
            dropped["take"] += int(chunks.stored_rows[done:].sum())
            break
    if by is None or not runs:
        return _one_group(counts, check), dropped
    groups = _group_bounds(runs, by)
    return Survey(
        offsets_of(counts), groups, checksum([check, zlib.crc32(groups.tobytes())])
    ), dropped


def _one_group(counts: Array, check: int = 0) -> Survey:
    bounds = offsets_of(counts)
    return Survey(bounds, bounds[[0, -1]], check)


def _survey_pool(item: tuple[Reader, int, str | None]) -> _Found:
    read, chunks, by = item
    tally, counts, runs = Tally(), np.zeros(chunks, np.int64), []
    for index, rows in read(tally):
        counts[index] += len(rows)
        if by is not None:
            require_key(rows.schema, by, "by=")
            keys = rows_to_arrow(rows.only([by]), "typed")[by].combine_chunks()
            starts = _run_starts(keys)
            runs.append((keys.take(starts), np.diff(starts, append=len(rows))))
    return _Found(counts, runs, tally.dropped, sorted(tally.trail.values()))


def _run_starts(keys: pa.Array) -> Array:
    codes = pc.dictionary_encode(keys, null_encoding="encode").indices.to_numpy()
    return np.flatnonzero(np.diff(codes, prepend=-1))


def _group_bounds(runs: list[tuple[pa.Array, Array]], by: str) -> Array:
    keys = pa.concat_arrays([keys for keys, _ in runs])
    bounds = offsets_of(np.concatenate([lengths for _, lengths in runs]))
    starts = _run_starts(keys)  # a group may span pieces
    groups = keys.take(starts)
    codes = pc.dictionary_encode(groups, null_encoding="encode").indices.to_numpy()
    if (returning := np.flatnonzero(codes != np.arange(len(codes)))).size:
        first = int(returning[0])
        raise DataError(
            f"column {by!r} is not grouped: {groups[first].as_py()!r} comes back at row "
            f"{bounds[starts[first]]:,}, after {groups[first - 1].as_py()!r}. Sort the data by "
            f"{by!r}, and then by time."
        )
    return np.append(bounds[starts], bounds[-1])
