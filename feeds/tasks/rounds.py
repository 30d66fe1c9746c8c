"""A round: a run of an epoch's rows, as a header and some blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from feeds.columns.base import Index
from feeds.columns.compiled import kernels_for_batches
from feeds.columns.merge_order import MergeOrder
from feeds.columns.rows import Rows, permute_rows
from feeds.core.errors import FeedError
from feeds.core.tally import Tally, checksum
from feeds.order.arrays import Array, offsets_of, ranges
from feeds.order.cursor import Cursor, Standing
from feeds.order.merging import Merge
from feeds.order.mixing import Turns
from feeds.stages.base import Trial


class Key(NamedTuple):
    """Where a round begins. A read can start at any key whose `offset` is 0."""

    epoch: int
    window: int
    start: int = 0  # as in a cursor
    offset: int = 0  # the rows that came of the window from `start` on
    slice_rows: int = 0  # where a resumed state has fixed it
    standing: Standing = Standing()  # of a mix's window


class Lost(FeedError):
    """Rows are gone, or cannot be had from here on. Reading again from the cursor gives them."""


class Probe(NamedTuple):
    """What the functions made of a window's first few rows."""

    row_bytes: int  # the most that one of them took or made for a row of the window
    trials: dict[str, Trial]


class Cost(NamedTuple):
    """Of the stages that run on slices, for each row of the window."""

    seconds: float
    nbytes: float


@dataclass(frozen=True, kw_only=True, eq=False)
class Header:
    key: Key
    next_key: Key
    is_last: bool = True  # of its task
    rows: int = 0
    sizes: Array | None = None  # of its batches, under `bucket`
    marks: Array | None = None  # (slices, 4): the row where each begins, its start, size and check
    check: int = 0  # of the window
    turns: Turns | None = None  # of a mix's window

    # A merged round has a block for each stripe and pool. Any other has one for each `width` ranks.
    pools: Array | None = None  # (pools, 3): each one's rows, and the first and the stop of these
    blocks: int = 1
    width: int = 1
    in_runs: bool = False

    nbytes: int = 0
    expanded_bytes: int = 0
    probe: Probe | None = None
    cost: Cost | None = None
    tally: Tally = field(default_factory=Tally)
    error: FeedError | None = None  # travels with the rows, so that every rank meets it

    @property
    def units(self) -> int:
        return self.rows if self.sizes is None else len(self.sizes)

    @property
    def ends_window(self) -> bool:
        return self.next_key[:2] != self.key[:2]

    @property
    def ends_epoch(self) -> bool:
        return self.next_key.epoch != self.key.epoch

    def cursor(self, inside: int, row: int) -> Cursor:
        """That before one of its rows, which is `row` of the epoch."""
        cursor = self._cursor(inside, row)
        return self.turns.added_to(cursor) if self.turns else cursor

    def _cursor(self, inside: int, row: int) -> Cursor:
        key = self.key
        if self.marks is None:
            return Cursor(
                key.epoch, key.window, key.start + key.offset + inside, row, check=self.check
            )
        number = np.searchsorted(self.marks[:, 0], inside, "right") - 1
        first, start, size, check = self.marks[number].tolist()
        used = inside - first + key.offset * (start == key.start)
        return Cursor(key.epoch, key.window, used, row, start, size, check)

    def rows_of_units(self, units: Array) -> Array:
        if self.sizes is None:
            return units
        return ranges(offsets_of(self.sizes)[units], self.sizes[units])

    @cached_property
    def merge(self) -> Merge:
        assert self.pools is not None
        return Merge(self.pools[:, 0])

    def taken(self, rows: Array) -> Array:
        """Each block's rows before each of these rows of a merged round, (rows, blocks)."""
        assert self.pools is not None
        return self._striped(self.merge.taken(rows + self.key.offset) - self.pools[:, 1])

    def blocks_between(self, low: float, high: float) -> range:
        """Those that hold this share of a merged round, when its rows are sorted by block."""
        assert self.pools is not None
        ends = np.cumsum(self._striped(np.diff(self.pools[:, 1:]).T))
        first = int(np.searchsorted(ends, low * self.rows, "right"))
        return range(first, min(int(np.searchsorted(ends, high * self.rows)) + 1, self.blocks))

    def _striped(self, of_pools: Array) -> Array:
        stripes = self.blocks // of_pools.shape[1]
        by_stripe = (of_pools[:, None] - np.arange(stripes)[:, None] + stripes - 1) // stripes
        counts: Array = by_stripe.reshape(len(of_pools), -1)
        return counts


@dataclass(eq=False)
class Round:
    header: Header
    blocks: Sequence[Any]  # rows, or what `load` turns into rows
    load: Callable[[list[Any]], list[Rows]] = list
    _loaded: dict[int, Rows] = field(default_factory=dict)

    def fetch(self, numbers: Sequence[int]) -> None:
        if missing := [number for number in numbers if number not in self._loaded]:
            loaded = self.load([self.blocks[number] for number in missing])
            self._loaded.update(zip(missing, loaded, strict=True))

    def take(self, block: int, index: Index) -> Rows:
        self.fetch([block])
        return self._loaded[block].take(index)

    def in_order(self, start: int, stop: int) -> tuple[list[Rows], MergeOrder]:
        """Some consecutive rows of a merged round: a part of each block, and how to join them."""
        header = self.header
        assert header.pools is not None
        firsts, stops = header.merge.taken(np.array([start, stop]) + header.key.offset)
        pools, stripes = len(firsts), header.blocks // len(firsts)
        bounds = offsets_of(stops - firsts).tolist()
        runs, sizes = [], np.zeros(header.blocks, np.int64)
        for pool, first in enumerate((firsts - header.pools[:, 1]).tolist()):
            for skip in range(min(stripes, bounds[pool + 1] - bounds[pool])):
                row, stripe = divmod(first + skip, stripes)
                own = range(bounds[pool] + skip, bounds[pool + 1], stripes)
                runs.append((block := stripe * pools + pool, slice(row, row + len(own)), own))
                sizes[block] = len(own)
        runs.sort()  # by block, as the sizes are

        def turns() -> Array:
            found: Array = (kernels_for_batches() or Merge).turns(header.merge, firsts, stops)
            if stripes == 1:
                return found
            places, blocks = np.argsort(found, kind="stable"), np.empty(len(found), np.int32)
            for block, _, own in runs:
                blocks[places[own.start : own.stop : stripes]] = block
            return blocks

        self.fetch([block for block, _, _ in runs])
        return [self.take(block, rows) for block, rows, _ in runs], MergeOrder(sizes, turns)

    def between(self, start: int, stop: int) -> Rows:
        """Some consecutive rows of a round that is merged, or is one block."""
        if self.header.pools is None:
            return self.take(0, slice(start, stop))
        return permute_rows(*self.in_order(start, stop))


def merged(parts: Sequence[Round]) -> Round:
    """One round of a window, from that of each of its pools."""
    headers = [part.header for part in parts]
    if failed := [part for part in parts if part.header.error]:
        return failed[0]
    if (first := headers[0]).pools is None:
        return parts[0]
    tally = Tally()
    for header in headers:
        tally.add(header.tally)
    pools = np.concatenate([header.pools for header in headers if header.pools is not None])
    _, before, after = pools.sum(axis=0).tolist()
    header = replace(
        first,
        key=first.key._replace(offset=before),
        next_key=first.next_key if first.ends_window else first.key._replace(offset=after),
        rows=after - before,
        check=checksum([header.check for header in headers]),
        pools=pools,
        blocks=first.blocks * len(parts),
        nbytes=sum(header.nbytes for header in headers),
        expanded_bytes=sum(header.expanded_bytes for header in headers),
        tally=tally,
    )
    blocks = [part.blocks[stripe] for stripe in range(first.blocks) for part in parts]
    return Round(header, blocks, parts[0].load)
