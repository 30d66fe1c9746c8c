"""The tasks of a mix: those that make its feeds' rows in portions, and the one that interleaves."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feeds.columns.base import Permutation
from feeds.columns.conforming import conform
from feeds.columns.padded import lists_cut_to
from feeds.columns.rows import Rows, concat_rows, permute_rows
from feeds.columns.text import Text
from feeds.core.errors import FeedError
from feeds.core.schema import Schema
from feeds.core.tally import Tally, checksum
from feeds.formats.source import Reader
from feeds.order.arrays import Array
from feeds.stages.pad import as_ragged
from feeds.tasks.blocks import BLOCK_BYTES, NO_ROWS
from feeds.tasks.pools import Pool, Window
from feeds.tasks.rounds import Header, Key, Round
from feeds.tasks.slices import Slicer, Slices
from feeds.tasks.work import Work, as_feed_error

NO_HEADER = Header(key=Key(0, 0), next_key=Key(0, 0))  # of a round that only holds a block


@dataclass(kw_only=True, eq=False)
class Portion:
    """Some consecutive rows of a feed: what came of a slice, or else a round."""

    key: Key  # with `slice_rows` only if the rows are not those of the window, one for one
    stop: int = 0  # in the window,
    of_window: int = 0  # which has this many rows
    stored_rows: int = 0  # behind the window
    ends_window: bool = False
    ends_epoch: bool = False
    rows: int = 0
    lengths: Array | None = None  # of the column that the mix measures
    row_bytes: int = 0  # for each row of the window, as far as the probe tells
    nbytes: int = 0
    seconds: float = 0.0
    check: int = 0
    tally: Tally = field(default_factory=Tally)
    error: FeedError | None = None
    block: int = 0  # of its job,
    first: int = 0  # and its first row in that

    @property
    def stored(self) -> float:
        """About the stored rows behind it."""
        share = (self.stop - self.key.start) / self.of_window if self.of_window else 1
        return self.stored_rows * share


class Made(NamedTuple):
    """What a job gives."""

    about: Any
    blocks: Sequence[Any]  # rows; or, away from the task, what the runner loads them from


Job = Callable[[], Made]


@dataclass(frozen=True)
class FeedWork:
    """The jobs of one feed. Each gives an error as a value, which is due only at its rows."""

    work: Callable[[], Work]
    measured: str | None

    def pool(self, pool: Pool) -> Made:
        rounds = list(self.work().of_pool(pool))
        return Made([one.header for one in rounds], [b for one in rounds for b in one.blocks])

    def slices(self, slices: Slices, of_window: int) -> Made:
        return _in_blocks(self._of_slices(self.work(), slices, of_window))

    def windows(self, windows: list[tuple[Key, list[Pool]]]) -> Made:
        """Small ones, each from its key on."""
        work = self.work()
        return _in_blocks(chain.from_iterable(self._of_window(work, *one) for one in windows))

    def _of_window(self, work: Work, key: Key, pools: list[Pool]) -> Iterator[tuple[Portion, Rows]]:
        window, rounds = pools[0].window, list(work.rounds_here(pools))
        if not work.slice_stages:
            for portion, one in zip(portions_of_rounds(window, rounds), rounds, strict=True):
                yield portion, one.between(0, portion.rows) if portion.rows else NO_ROWS
            return
        rows = sum(one.header.rows for one in rounds)
        for some in Slicer(work.slice_stages, window, key).cut_all(iter(rounds), rows + 1):
            yield from self._of_slices(work, some, rows)

    def _of_slices(
        self, work: Work, slices: Slices, of_window: int
    ) -> Iterator[tuple[Portion, Rows]]:
        stages, window, tally = work.slice_stages, slices.window, slices.tally
        assert stages
        key = window.key._replace(slice_rows=0 if stages.is_plain else slices.size)
        common = replace(
            _nothing_of(window, of_window), row_bytes=slices.probe.row_bytes if slices.probe else 0
        )
        for start, parts in slices.each():
            began = time.perf_counter()
            tally.trail.clear()
            made = list(stages.run(parts, stages.context(slices, start, tally)))
            rows = concat_rows(made or [NO_ROWS])
            decided = checksum([slices.check, *sorted(tally.trail.values())])
            yield (
                replace(
                    common,
                    key=key._replace(start=start),
                    stop=min(start + slices.size, slices.stop),
                    rows=len(rows),
                    lengths=rows[self.measured].lengths() if self.measured and made else None,
                    seconds=time.perf_counter() - began,
                    check=slices.check if stages.is_plain else decided,
                    tally=tally.drain(),
                ),
                rows,
            )
        if slices.next_key[:2] != key[:2]:
            yield _end_of(window, of_window, tally.drain()), NO_ROWS


def portions_of_rounds(window: Window, rounds: list[Round]) -> Iterator[Portion]:
    """One for each round of a window that has no slices."""
    nothing = _nothing_of(window, sum(one.header.rows for one in rounds))
    for header in (one.header for one in rounds):
        yield replace(
            nothing,
            key=window.key._replace(start=header.key.offset),
            stop=header.key.offset + header.rows,
            ends_window=header.ends_window,
            ends_epoch=header.ends_epoch,
            rows=header.rows,
            nbytes=header.nbytes,
            seconds=sum(header.tally.seconds.values()),
            check=header.check,
            tally=header.tally,
            error=header.error,
        )


def _nothing_of(window: Window, of_window: int) -> Portion:
    return Portion(key=window.key, of_window=of_window, stored_rows=window.stored_rows)


def _end_of(window: Window, of_window: int, tally: Tally) -> Portion:
    return replace(
        _nothing_of(window, of_window),
        key=window.key._replace(start=of_window),
        stop=of_window,
        ends_window=True,
        ends_epoch=window.ends_epoch,
        tally=tally,
    )


def _in_blocks(made: Iterator[tuple[Portion, Rows]]) -> Made:
    portions: list[Portion] = []
    groups: list[list[Rows]] = [[]]
    first = nbytes = 0
    try:
        for portion, rows in made:
            if (
                len(rows)
                and groups[-1]
                and (nbytes > BLOCK_BYTES or not _joins(groups[-1][0], rows))
            ):
                groups.append([])
                first = nbytes = 0
            portion.block, portion.first, portion.nbytes = len(groups) - 1, first, rows.nbytes
            portions.append(portion)
            groups[-1] += [rows] if len(rows) else []
            first, nbytes = first + len(rows), nbytes + portion.nbytes
    except Exception as error:
        portions.append(Portion(key=Key(0, 0), error=as_feed_error(error).with_traceback(None)))
    return Made(portions, [concat_rows(group or [NO_ROWS]).compact() for group in groups])


def _joins(rows: Rows, others: Rows) -> bool:
    """Rows that differ are left for the task that conforms them, whichever job made them."""
    return rows.schema == others.schema


def read_stored(readers: list[Reader]) -> Made:
    """A block for each pool, with the tally and any error of its read."""
    about, blocks = [], []
    for read in readers:
        tally, rows, failure = Tally(), NO_ROWS, None
        try:
            rows = concat_rows([piece for _, piece in read(tally)] or [NO_ROWS]).compact()
        except Exception as error:
            failure = as_feed_error(error).with_traceback(None)
        about.append(replace(NO_HEADER, tally=tally, error=failure))
        blocks.append(rows)
    return Made(about, blocks)


def read_again(stored: Round, tally: Tally) -> Iterator[tuple[int, Rows]]:
    """A reader of one such block."""
    if stored.header.error:
        raise stored.header.error
    tally.dropped.update(stored.header.tally.dropped)
    tally.trail.update(stored.header.tally.trail)
    if len(rows := stored.take(0, slice(None))):
        yield 0, rows


class Run(NamedTuple):
    """Some consecutive rows of a round."""

    round: Round
    start: int
    stop: int


@dataclass(frozen=True, kw_only=True)
class Interleaver:
    """The reader of a window of a mix."""

    runs: list[list[Run]]  # of each feed
    begun: list[int]  # for each feed, the items of its first row that were delivered before,
    packed: tuple[str, ...]  # in these columns
    feeds: Array  # (rows,)
    names: list[str]
    schema: Schema
    tally: Tally
    error: FeedError | None = None

    def __call__(self, tally: Tally) -> Iterator[tuple[int, Rows]]:
        tally.add(self.tally)
        if self.error:
            raise self.error
        if not len(self.feeds):
            return
        began = time.perf_counter()
        _fetch([run.round for runs in self.runs for run in runs])
        pieces = [
            conform(run.round.between(run.start, run.stop).only(self.schema), self.schema)
            for runs in self.runs
            for run in runs
        ]
        places = np.argsort(self.feeds, kind="stable")
        mixed = permute_rows(pieces, Permutation(places))
        if any(self.begun):
            mixed = self._without_begun(mixed, places)
        source = Text(pa.array(self.names, pa.large_string()).take(self.feeds))
        tally.seconds["mix"] += time.perf_counter() - began
        yield 0, mixed.with_columns({n: source if n == "source" else mixed[n] for n in self.schema})

    def _without_begun(self, rows: Rows, places: Array) -> Rows:
        gone = np.zeros(len(rows), np.int64)
        for feed in np.flatnonzero(self.begun):
            gone[places[np.count_nonzero(self.feeds < feed)]] = self.begun[feed]
        lists = {n: as_ragged(c, n, "pack") for n, c in rows.only(self.packed).columns.items()}
        cut = {n: lists_cut_to(c, c.lengths() - gone, at_start=True) for n, c in lists.items()}
        return rows.with_columns(rows.columns | cut)


def _fetch(rounds: list[Round]) -> None:
    """In one request, as there may be hundreds."""
    single = [one for one in dict.fromkeys(rounds) if one.header.pools is None]
    loaded = single[0].load([one.blocks[0] for one in single]) if single else []
    for one, rows in zip(single, loaded, strict=True):
        one.blocks, one.load = [rows], list
