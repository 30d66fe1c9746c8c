"""Where a loader stands some steps later, found with as little reading as can be."""

import contextlib
import threading
from dataclasses import replace

import numpy as np

from feeds.loader.cutting import Cutting, Position
from feeds.order.arrays import Array, offsets_of
from feeds.order.cursor import Cursor
from feeds.order.dealing import steps_in_epoch
from feeds.planner.plan import Plan, window_rows_without_pass
from feeds.planner.runner import HERE


def after_steps(cutting: Cutting, start: Position, count: int) -> Cursor:
    recipe = cutting.delivery.recipe
    assert recipe.batching
    if recipe.batching.bucket:  # its steps go by what the functions make
        return _by_cutting(cutting, start, count)
    cutting = replace(cutting, layout=replace(cutting.layout, is_dry=True))
    if recipe.parts or not (place := _by_counts(cutting, start.cursor, count)):
        return _by_cutting(cutting, start, count)
    epoch, row, bounds = place
    if not row:
        return Cursor(epoch)
    window = int(np.searchsorted(bounds, row, "right")) - 1
    first = Cursor(epoch, window, row=int(bounds[window]))
    if Plan(recipe, cutting.layout, HERE).counts_rows_in_windows:
        return first._replace(used=row - first.row, row=row)
    return _in_window(cutting, start.cursor if start.cursor[:2] == first[:2] else first, row)


def _by_counts(cutting: Cutting, cursor: Cursor, count: int) -> tuple[int, int, Array] | None:
    """The epoch, its row, and the rows before each of its windows; None without counts."""
    recipe, ranks = cutting.delivery.recipe, cutting.delivery.seating.ranks
    assert recipe.batching
    step, epoch, row = recipe.batching.units_per_step(ranks), cursor.epoch, cursor.row
    ahead = count * step
    while (rows := window_rows_without_pass(recipe, cutting.layout, epoch)) is not None:
        rest = int(rows.sum()) - row
        if rest > 0 and not recipe.steps:  # as if its last step were full
            rest = step * steps_in_epoch(rest, step, ranks, recipe.batching.tail)
        if rest <= 0:  # reading tells what is wrong
            return None
        if ahead < rest:
            return epoch, row + ahead, offsets_of(rows)
        epoch, row, ahead = epoch + 1, 0, ahead - rest
    return None


def _in_window(cutting: Cutting, start: Cursor, row: int) -> Cursor:
    stop = threading.Event()
    try:
        shares = cutting.shares(Position(start), stop)
        share = next(one for one in shares if row < one.first_row + one.header.rows)
        return share.header.cursor(row - share.first_row, row)
    finally:
        stop.set()


def _by_cutting(cutting: Cutting, start: Position, count: int) -> Cursor:
    with contextlib.closing(cutting):
        for some in cutting.steps(start):
            if count <= len(some.sizes):
                return some.cursor(count - 1)
            count -= len(some.sizes)
    raise AssertionError("steps have no end")
