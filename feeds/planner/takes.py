"""How many rows each window may pass through a `take` that cannot go chunk by chunk."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import numpy as np

from feeds.order.arrays import Array, offsets_of
from feeds.recipe.recipe import Recipe
from feeds.tasks.pools import Quota, Window

if TYPE_CHECKING:
    from feeds.planner.plan import Plan


def places_of(recipe: Recipe) -> list[tuple[int, int]]:
    """The index and the ordinal of each such `take`."""
    limits, first = [i for i, s in enumerate(recipe.stages) if s.limits_rows], recipe.chunk_stages
    return [(index, ordinal) for ordinal, index in enumerate(limits) if index >= first]


class Takes:
    def __init__(self, plan: "Plan", slice_rows: int | None) -> None:
        """`slice_rows` is None where the plan has no slices."""
        self._plan, self._slice_rows = plan, slice_rows
        self.places = places_of(plan.recipe)
        self._quotas = lru_cache(4)(self._plan_quotas)

    @cached_property
    def are_planned(self) -> bool:
        """Otherwise there are none, or the rows before a mix's window tell what is left for one."""
        if len(self.places) != 1:
            return bool(self.places)
        return not (self._plan.is_made_in_turn and self._plan.growth(0, self.places[0][0]))

    def window_counts(self, epoch: int) -> list[int]:
        """For each planned take, the windows that it needs."""
        return list(map(len, self._quotas(epoch)[0].values())) if self.are_planned else []

    def rows(self, epoch: int) -> Array:
        """Of each window, after the last planned take."""
        quotas = self._quotas(epoch)[0][self.places[-1][1]][: self._plan.window_count(epoch)]
        return np.array([quota.rows for quota in quotas], np.int64)

    def with_quotas(self, window: Window, count: int | None) -> Window:
        """`count` is that of the epoch's windows."""
        if count is not None:
            quotas, left_out = self._quotas(window.epoch)
            return replace(
                window,
                of_epoch=count,
                quotas={ordinal: own[window.number] for ordinal, own in quotas.items()},
                dropped=window.dropped + left_out if window.number == 0 else window.dropped,
            )
        plan, ((index, ordinal),) = self._plan, self.places
        growth, wanted = plan.growth(0, index) or 1, plan.recipe.stages[index].rows_needed or 0
        before, rows = window.standing.rows, window.stored_rows
        passing = min(wanted - before * growth, rows * growth)
        window = replace(
            window, quotas={ordinal: Quota(passing, self._growth_in_slices(index) or 1)}
        )
        if (before + rows) * growth < wanted:
            return window
        known = plan.supply.total(window.epoch) or before + rows
        dropped = Counter(take=known * growth - wanted)
        return replace(window, of_epoch=window.number + 1, dropped=+dropped)

    def _growth_in_slices(self, index: int) -> int | None:
        return self._plan.growth(self._plan.border, index) if self._slice_rows else 1

    def _plan_quotas(self, epoch: int) -> tuple[dict[int, list[Quota]], Counter[str]]:
        """For each take, the rows that each window may pass; and the rows left out."""
        if not self.places:
            return {}, Counter()
        plan, (index, ordinal) = self._plan, self.places[-1]
        wanted, growth = plan.recipe.stages[index].rows_needed or 0, self._growth_in_slices(index)
        by_slice = self._slice_rows if growth is None else None
        before = plan.counter(plan.recipe.before(index), by_slice)
        before.takes.are_planned = bool(before.takes.places)  # this one needs all their quotas
        quotas, dropped = before.takes._quotas(epoch)
        counts: list[Array] = []
        if by_slice or (rows := before.known_rows(epoch)) is None:
            counts = list(_until(before.counted(epoch), wanted))
            rows = np.array([of_slices.sum() for of_slices in counts], np.int64)
        stored = plan.supply.stored_rows(epoch)
        unread = 0 if stored is None else stored[len(rows) : before.window_count(epoch)].sum()
        ends = np.cumsum(rows)
        passing = np.diff(np.minimum(ends[: np.searchsorted(ends, wanted) + 1], wanted), prepend=0)
        own = [
            Quota(count, growth or 0, offsets_of(counts[window]) if by_slice else None)
            for window, count in enumerate(passing.tolist())
        ]
        left_out = Counter(take=max(int(ends[-1]) - wanted, 0) + int(unread))
        return quotas | {ordinal: own}, dropped + left_out


def _until(counts: Iterator[Array], enough: int) -> Iterator[Array]:
    for of_slices in counts:
        yield of_slices
        if (enough := enough - int(of_slices.sum())) <= 0:
            return
