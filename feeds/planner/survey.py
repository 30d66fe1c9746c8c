"""The pass that counts each chunk's rows, and finds where series begin and break."""

import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import pyarrow as pa

from feeds.columns.rows import Rows, concat_rows
from feeds.core.errors import DataError
from feeds.core.schema import Field
from feeds.core.tally import Tally, checksum
from feeds.formats.source import Reader, Span
from feeds.order.arrays import Array, offsets_of
from feeds.order.grouping import Groups, ordered_groups
from feeds.planner.chunks import Chunks
from feeds.planner.runner import Needs, Runner, with_progress
from feeds.stages.keys import Keys, key_codes, key_text, keys_of, require_key
from feeds.stages.placed import Interleaving, Question, Survey
from feeds.stages.timing import time_text


@dataclass(frozen=True)
class _Runs:
    """Rows of one series in one chunk, with no gap or threshold among them. Arrays are (runs,)."""

    keys: Keys
    lengths: Array
    times: list[Array]  # the first and the last, if there is a clock
    reached: list[Array]  # for each threshold
    time_field: Field | None
    is_grouped: bool  # whether the chunk holds its series one after another
    where: str


@dataclass(frozen=True)
class _Found:
    counts: Array  # (chunks of the pool,)
    runs: list[_Runs]  # of each chunk that has rows
    dropped: Counter[str]
    trail: list[int]


def survey(
    chunks: Chunks, asked: Question, enough: int | None, pool_rows: int, run: Runner, needs: Needs
) -> tuple[Survey, Counter[str]]:
    """The survey, and the rows dropped on the way. Chunks after `enough` rows count as empty."""
    if not (columns := asked.columns) and chunks.counts is not None:
        return _one_group(chunks.counts, asked), Counter()
    pools = ordered_groups(chunks.stored_rows, pool_rows)
    items = (
        (chunks.reader([Span(chunk) for chunk in pools[pool]], columns, 0), len(pools[pool]), asked)
        for pool in range(len(pools))
    )
    counts = np.zeros(len(chunks.stored_rows), np.int64)
    runs: list[_Runs] = []
    dropped: Counter[str] = Counter()
    done = total = check = 0
    doing = "finding series" if columns else "counting rows"
    for found in with_progress(run(_survey_pool, items, needs), len(pools), doing):
        counts[done : done + len(found.counts)] = found.counts
        done, total = done + len(found.counts), total + int(found.counts.sum())
        runs += found.runs
        check = checksum([check, *found.trail, *found.counts.tolist()])
        dropped += found.dropped
        if enough is not None and total >= enough:
            dropped["take"] += int(chunks.stored_rows[done:].sum())
            break
    return _joined(runs, counts, asked, check) if runs else _one_group(
        counts, asked, check
    ), dropped


def _one_group(counts: Array, asked: Question, check: int = 0) -> Survey:
    bounds = offsets_of(counts)
    return Survey(
        bounds, bounds[[0, -1]], check, reached=dict.fromkeys(asked.thresholds, bounds[:1])
    )


def _survey_pool(item: tuple[Reader, int, Question]) -> _Found:
    read, chunks, asked = item
    tally, counts, runs = Tally(), np.zeros(chunks, np.int64), []
    for index, pieces in groupby(read(tally), key=lambda piece: piece[0]):
        if not (columns := asked.columns):
            counts[index] = sum(len(rows) for _, rows in pieces)
        elif len(rows := concat_rows([rows.only(columns) for _, rows in pieces])):
            counts[index] = len(rows)
            runs.append(_runs_of(rows, asked))
    return _Found(counts, runs, tally.dropped, sorted(tally.trail.values()))


def _runs_of(rows: Rows, asked: Question) -> _Runs:
    for name in asked.by:
        require_key(rows.schema, name, "by=")
    keys = keys_of(rows, asked.by)
    codes = key_codes(keys, len(rows))
    order: Array | slice = slice(None)
    if not (is_grouped := not (codes[1:] < codes[:-1]).any()):
        order = np.argsort(codes, kind="stable")
        codes, keys = codes[order], [column.take(order) for column in keys]
    clock = asked.clock
    field = clock.field_in(rows.schema) if clock else None
    times = [clock.times(rows)[order]] * 2 if clock else []
    reached = [threshold.is_reached(rows)[order] for threshold in asked.thresholds]
    ends = codes[1:] != codes[:-1]
    ends |= _gaps(asked, ~ends, keys, times, reached, field, lambda row: rows.where)
    for flags in reached:
        ends |= flags[1:] != flags[:-1]
    bounds = _bounds(ends)
    firsts = bounds[:-1]
    return _Runs(
        [column.take(firsts) for column in keys],
        np.diff(bounds),
        [times[0][firsts], times[1][bounds[1:] - 1]] if times else [],
        [flags[firsts] for flags in reached],
        field,
        is_grouped,
        rows.where,
    )


def _joined(found: list[_Runs], counts: Array, asked: Question, check: int) -> Survey:
    origins = np.repeat(np.arange(len(found)), [len(runs.lengths) for runs in found])
    keys = [pa.concat_arrays(one) for one in zip(*(runs.keys for runs in found), strict=True)]
    codes = key_codes(keys, len(origins))
    is_grouped = all(runs.is_grouped for runs in found) and not (codes[1:] < codes[:-1]).any()
    order = np.argsort(codes, kind="stable")

    def in_order(of_chunks: list[list[Array]]) -> list[Array]:
        return [np.concatenate(one)[order] for one in zip(*of_chunks, strict=True)]

    codes, origins, keys = codes[order], origins[order], [column.take(order) for column in keys]
    (lengths,) = in_order([[runs.lengths] for runs in found])
    times, reached = in_order([r.times for r in found]), in_order([r.reached for r in found])
    goes_on, field = codes[1:] == codes[:-1], found[0].time_field
    is_gap = _gaps(asked, goes_on, keys, times, reached, field, lambda r: found[origins[r]].where)
    bounds, series = offsets_of(lengths), _bounds(~goes_on)
    groups, gaps = bounds[series], bounds[1:-1][is_gap]
    cuts = [groups[1:] - np.add.reduceat(lengths * flags, series[:-1]) for flags in reached]
    decided, interleaving = [groups, gaps, *cuts], None
    if not is_grouped:
        portions = _bounds(~goes_on | (origins[1:] != origins[:-1]))
        chunks = np.flatnonzero(counts)[origins[portions[:-1]]]
        sizes = np.bincount(chunks, minlength=len(counts))
        of_chunks = Groups(np.argsort(order[portions[:-1]]), offsets_of(sizes))
        interleaving = Interleaving(bounds[portions], chunks, of_chunks)
        decided += [interleaving.bounds, chunks]
    check = checksum([check, zlib.crc32(np.concatenate(decided).tobytes())])
    at = dict(zip(asked.thresholds, cuts, strict=True))
    return Survey(offsets_of(counts), groups, check, gaps, at, interleaving)


def _bounds(ends: Array) -> Array:
    """Of the runs of n items. `ends` is (n - 1,), and marks the items that end one."""
    return np.concatenate([[0], np.flatnonzero(ends) + 1, [len(ends) + 1]])


def _gaps(
    asked: Question,
    goes_on: Array,
    keys: Keys,
    times: list[Array],
    reached: list[Array],
    field: Field | None,
    where: Callable[[int], str],
) -> Array:
    """Which of n rows or runs a gap follows, (n - 1,). It refuses a series that goes backwards."""

    def disorder(row: int, column: str, how: str) -> DataError:
        series = f" of series {key_text(keys, row)}" if keys else ""
        return DataError(
            f"column {column!r}{where(row)} is out of order: the rows{series} go back {how}. Sort "
            f"the rows and the files by {column!r}, or name in by= all the columns that tell "
            "series apart."
        )

    gaps = np.zeros(len(goes_on), bool)
    if asked.clock and field:
        before, after = times[1][:-1], times[0][1:]
        if (is_back := goes_on & (after < before)).any():
            row = int(is_back.argmax())
            how = f"from {time_text(before[row], field)} to {time_text(after[row], field)}"
            raise disorder(row + 1, asked.clock.column, how)
        gaps = goes_on & asked.clock.is_gap(before, after, field)
    for at, flags in zip(asked.thresholds, reached, strict=True):
        if (is_back := goes_on & flags[:-1] & ~flags[1:]).any():
            raise disorder(int(is_back.argmax()) + 1, at.column, f"to before {at.value!r}")
    return gaps
