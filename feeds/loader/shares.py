"""This rank's part of each round."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from feeds.columns.base import Permutation
from feeds.columns.merge_order import MergeOrder
from feeds.columns.merged import merge_rows
from feeds.columns.rows import Rows, permute_rows
from feeds.core.errors import DataError, changed_order_error
from feeds.order.arrays import Array, offsets_of, ranges
from feeds.order.cursor import Cursor
from feeds.order.dealing import Seating, places_in_runs, rows_by_block, units_of_rank_before
from feeds.order.layout import Layout
from feeds.planner.plan import Plan
from feeds.planner.runner import HERE
from feeds.runtime.server import Delivery
from feeds.tasks.rounds import Header, Key, Round


@dataclass(frozen=True, kw_only=True, eq=False)
class Share:
    """A round, placed in its epoch. Units and `bounds` count from the start of the epoch."""

    round: Round
    seating: Seating
    rank: int
    first_unit: int
    first_row: int

    @property
    def header(self) -> Header:
        return self.round.header

    @property
    def end_unit(self) -> int:
        return self.first_unit + self.header.units

    def fetch(self) -> None:
        """The blocks that the rank is likely to need."""
        header, ranks = self.header, self.seating.ranks
        if header.pools is not None:
            first, stop = self.seating.ranks_beside(self.rank)
            self.round.fetch(header.blocks_between(first / ranks, stop / ranks))
        elif not header.in_runs:
            self.round.fetch([self._seat // header.width])

    def rows_before(self, units: Array) -> Array:
        """The round's rows, over all ranks, before each of these units."""
        inside: Array = np.clip(units - self.first_unit, 0, self.header.units)
        return inside if self.header.sizes is None else offsets_of(self.header.sizes)[inside]

    def own(self, bounds: Array, *, in_runs: bool) -> tuple[Rows | None, Array]:
        """The rank's rows in the steps between these units, and how many each step has."""
        inside = np.clip(bounds - self.first_unit, 0, self.header.units)
        if self.header.pools is not None:
            return self._own_of_merged(inside)
        if in_runs:
            places, counts = places_in_runs(bounds, self.rank, Seating(self.seating.ranks, 1))
            is_here = (places >= self.first_unit) & (places < self.end_unit)
            counts = np.diff(offsets_of(is_here)[offsets_of(counts)])
            index = places[is_here] - self.first_unit
            return self.round.take(0, index) if len(index) else None, counts
        before = units_of_rank_before(inside, self._seat, self.seating.ranks)
        rows = (
            self._own_in_turns(int(before[0]), int(before[-1])) if before[-1] > before[0] else None
        )
        if self.header.sizes is not None:
            before = offsets_of(self.header.sizes[self._seat :: self.seating.ranks])[before]
        return rows, np.diff(before)

    def all_rows(self, start: int) -> Rows:
        """Every rank's rows, from row `start` of the round on."""
        header = self.header
        if header.pools is not None or header.blocks == 1:
            return self.round.between(start, header.rows)
        parts, places = [], []
        for block in range(header.blocks):
            rows = header.rows_of_units(self._blocks.units_of_block(header.units, block))
            skipped = int(np.searchsorted(rows, start))
            if skipped < len(rows):
                parts.append(self.round.take(block, slice(skipped, None)))
                places.append(rows[skipped:] - start)
        return permute_rows(parts, Permutation(np.concatenate(places)))

    def _own_in_turns(self, start: int, stop: int) -> Rows:
        """By their numbers among the rank's units of this round."""
        block, seat = divmod(self._seat, self.header.width)
        stride = min(self.header.width, self.seating.ranks - block * self.header.width)
        units = slice(seat + start * stride, seat + (stop - 1) * stride + 1, stride)
        if self.header.sizes is None:
            return self.round.take(block, units)
        offsets = self._offsets_in_block
        if stride == 1:
            return self.round.take(
                block, slice(int(offsets[units.start]), int(offsets[units.stop]))
            )
        return self.round.take(block, ranges(offsets[:-1][units], np.diff(offsets)[units]))

    def _own_of_merged(self, inside: Array) -> tuple[Rows | None, Array]:
        if self.seating.ranks == 1:
            start, stop = int(inside[0]), int(inside[-1])
            rows = merge_rows(*self.round.in_order(start, stop)) if stop > start else None
            return rows, np.diff(inside)
        places, counts = places_in_runs(inside + self.first_unit, self.rank, self.seating)
        if not len(places):
            return None, counts
        blocks, index = rows_by_block(
            self.header.taken(inside), places - self.first_unit - inside[0]
        )
        order = np.argsort(blocks.astype(np.min_scalar_type(self.header.blocks)), kind="stable")
        ends, index = offsets_of(np.bincount(blocks)), index[order]
        self.round.fetch(used := np.flatnonzero(np.diff(ends)).tolist())
        parts = [self.round.take(block, index[ends[block] : ends[block + 1]]) for block in used]
        return merge_rows(parts, MergeOrder(np.diff(ends), lambda: blocks, order)), counts

    @cached_property
    def _offsets_in_block(self) -> Array:
        assert self.header.sizes is not None
        units = self._blocks.units_of_block(self.header.units, self._seat // self.header.width)
        return offsets_of(self.header.sizes[units])

    @property
    def _blocks(self) -> Seating:
        return Seating(self.seating.ranks, self.header.width)

    @property
    def _seat(self) -> int:
        return self.seating.class_of(self.rank, self.first_unit)


def shares(
    next_round: Callable[[Key], Round],
    cursor: Cursor,
    delivery: Delivery,
    layout: Layout,
    rank: int,
    first_unit: int | None = None,
) -> Iterator[Share]:
    """Every round from the cursor's on, through all later epochs, with its blocks fetched.

    With `first_unit`, which is that at the cursor, units count on across the ends of epochs.
    """
    key = Key(cursor.epoch, cursor.window, cursor.start, 0, cursor.slice_rows, cursor.standing)
    unit = row = cursor.row - cursor.used
    if Plan(delivery.recipe, layout, HERE).can_start_anywhere(
        expand_late=delivery.options.expand_late
    ):
        key, unit, row = key._replace(start=cursor.used, slice_rows=0), cursor.row, cursor.row
    unit += 0 if first_unit is None else first_unit - cursor.row
    seating = delivery.seating
    is_first = True
    while True:
        share = Share(
            round=next_round(key), seating=seating, rank=rank, first_unit=unit, first_row=row
        )
        header = share.header
        _check(header, key)
        is_passed = (
            is_first and row + header.rows <= cursor.row and bool(cursor.used or cursor.start)
        )
        if is_passed and header.ends_window:
            raise changed_order_error(f"points at row {cursor.used:,} of a window that has fewer")
        if is_first and not is_passed:
            _check_resumed(share, cursor)
            share = share if header.sizes is None else _rest_of_batches(share, cursor.row - row)
            is_first = False
        if not is_passed:
            share.fetch()
            yield share
        key = header.next_key
        unit = 0 if header.ends_epoch and first_unit is None else share.end_unit
        row = 0 if header.ends_epoch else row + header.rows
        del share


def _check(header: Header, key: Key) -> None:
    if header.error:
        raise copy.copy(header.error) from header.error.__cause__  # or the round would hold itself
    if header.key != key:
        raise DataError(
            f"Window {key.window} was read twice, with different results. A feed's functions must "
            "give the same rows for the same input; for random choices, use random_map."
        )


def _check_resumed(share: Share, cursor: Cursor) -> None:
    if not cursor.row or not share.header.rows:
        return
    found = share.header.cursor(cursor.row - share.first_row, cursor.row)
    if found.start != cursor.start or cursor.check not in (0, found.check):
        raise changed_order_error(
            "was saved when this feed chose or ordered the rows there differently"
        )


def _rest_of_batches(share: Share, used: int) -> Share:
    """Bucketed batches are dealt from the cursor on, which may lie inside one of them."""
    header = share.header
    assert header.sizes is not None
    if not used:
        return replace(share, first_unit=0)
    sizes = np.diff(np.maximum(offsets_of(header.sizes), used))
    at = header.cursor(used, share.first_row + used)
    marks = header.marks
    if marks is not None:
        marks = marks[marks[:, 1] >= at.start] - [used, 0, 0, 0]
        marks[0, 0] = 0
    header = replace(
        header,
        key=header.key._replace(start=at.start, offset=at.used),
        rows=header.rows - used,
        sizes=sizes[sizes > 0],
        marks=marks,
        blocks=1,
        width=share.seating.ranks,
    )
    rest = Round(header, [share.all_rows(used)])
    return replace(share, round=rest, first_unit=0, first_row=share.first_row + used)
