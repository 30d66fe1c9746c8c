"""A window's order: its shuffled pools, merged in proportion to their rows.

Row p of a pool of n rows stands at (p + 1/2) / n. That is cut down to a whole tick, of which there
are so many that a pool has at most one row in each. Within a tick the pools take turns from a
random one on, so that the turns keep time with no batch size. Saved states rely on all of this.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from feeds.order.arrays import Array
from feeds.order.split import mixed

MIN_TICKS = 4096  # rounds end at multiples of 1/4096, and so between ticks


def round_bounds(rows: int, rounds: int) -> Array:
    """Where a pool is cut so that each round is a run of the window's order, (rounds + 1,)."""
    return _rows_before_tick(rows, np.arange(rounds + 1) * MIN_TICKS // rounds, MIN_TICKS)


@dataclass(frozen=True, eq=False)
class Merge:
    sizes: Array  # (pools,): the rows that each pool gave

    @cached_property
    def ticks(self) -> int:
        return max(1 << (int(self.sizes.max()) - 1).bit_length(), MIN_TICKS)

    def taken(self, positions: Array) -> Array:
        """The rows of each pool that come before each position, (positions, pools)."""
        pools, ticks, total = len(self.sizes), self.ticks, max(int(self.sizes.sum()), 1)
        guess = (positions * (ticks / total)).astype(np.int64)
        doubt = pools * ticks // total + 2
        low, high = np.maximum(guess - doubt, 0), np.minimum(guess + doubt, ticks)
        while (low < high).any():  # for the last tick that starts at the position, or before it
            middle = (low + high + 1) // 2
            is_early = self._before(middle).sum(axis=1) <= positions
            low, high = np.where(is_early, middle, low), np.where(is_early, high, middle - 1)
        before = self._before(low)
        lines = np.arange(len(positions))[:, None]
        turns = (np.arange(pools) - self._rotations(low)[:, None]) % pools  # the pool at each turn
        has_row = (self._before(np.minimum(low + 1, ticks)) - before)[lines, turns]
        rest = positions - before.sum(axis=1)
        before[lines, turns] += has_row * (has_row.cumsum(axis=1) <= rest[:, None])
        return before

    def turns(self, firsts: Array, stops: Array) -> Array:
        """The pool of each row in a run of the order, whose ends are as `taken` gives them."""
        pools, runs = len(self.sizes), []
        for pool in np.flatnonzero(stops > firsts).tolist():
            halves = np.arange(2 * firsts[pool] + 1, 2 * stops[pool], 2) * (self.ticks // 2)
            runs.append((pool, halves // int(self.sizes[pool])))
        low, rotations = self.rotations_between(firsts, stops)
        seats = np.arange(2 * pools) % pools
        table = np.full(len(rotations) * pools, pools, np.min_scalar_type(pools))
        for pool, ticks in runs:
            ticks -= low
            table[ticks * pools + seats[pool:].take(rotations.take(ticks))] = pool
        turns: Array = table[table < pools]
        return turns

    def rotations_between(self, firsts: Array, stops: Array) -> tuple[int, Array]:
        """The first tick of those rows, and how far the turns are rotated in each from there on."""
        has_rows = stops > firsts
        halves = np.stack([2 * firsts + 1, 2 * stops - 1])[:, has_rows] * (self.ticks // 2)
        ticks = halves // self.sizes[has_rows]
        return int(ticks.min()), self._rotations(np.arange(ticks.min(), ticks.max() + 1))

    def _before(self, ticks: Array) -> Array:
        return _rows_before_tick(self.sizes, ticks[:, None], self.ticks)

    def _rotations(self, ticks: Array) -> Array:
        spread = mixed(ticks.astype(np.uint64)) >> np.uint64(32)
        return (spread * np.uint64(len(self.sizes)) >> np.uint64(32)).astype(np.int64)


def _rows_before_tick(rows: Array | int, tick: Array, ticks: int) -> Array:
    before: Array = (2 * rows * tick + ticks - 1) // (2 * ticks)
    return before
