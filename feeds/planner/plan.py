"""A recipe, planned: the windows of every epoch, and what their tasks do."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from feeds.core.errors import StateError
from feeds.core.schema import fixed_bytes
from feeds.order import buckets
from feeds.order.arrays import Array, offsets_of
from feeds.order.dealing import Seating
from feeds.order.layout import Layout
from feeds.order.merging import MIN_TICKS
from feeds.planner.chunks import rows_per_row
from feeds.planner.mixing import MixedSupply
from feeds.planner.passes import counts_by_slice
from feeds.planner.placing import Placing
from feeds.planner.runner import Needs, Runner, with_progress
from feeds.planner.supply import ChunkSupply, Supply
from feeds.recipe.recipe import Mix, Recipe
from feeds.tasks import slices
from feeds.tasks.blocks import BLOCK_BYTES
from feeds.tasks.chain import Chain
from feeds.tasks.pools import Pool, PoolStages, Quota, Window
from feeds.tasks.slices import SliceStages
from feeds.tasks.work import Work

# The order is the same for any number of rounds.
ROUND_BYTES = 320 << 20  # for each node; a rank holds two or three rounds
MAX_ROUND_BYTES = 1 << 30  # where the object store has room
SLICED_ROUND_BYTES = 128 << 20
SHARED_ROUND_BYTES = 4 << 30  # where rows share cells, each round would carry nearly all of them


class Plan:
    """Planning may take passes over the data. They run on `run`, when first needed.

    `feed` is the recipe's place in a mix, where a window goes through all the stages at once. With
    `slice_rows`, there are slices of that size, whatever the stages.
    """

    def __init__(
        self,
        recipe: Recipe,
        layout: Layout,
        run: Runner,
        wanted: Collection[str] | None = None,
        *,
        feed: tuple[int, ...] = (),
        slice_rows: int | None = None,
    ) -> None:
        recipe = recipe.in_order(layout.order)
        self.recipe, self.layout, self.run, self._feed = recipe, layout, run, feed
        self._slice_rows = slice_rows
        self._first = recipe.chunk_stages  # those before it run chunk by chunk
        may_slice = layout.order > 1 and not feed
        self.border = recipe.pool_stages if may_slice else len(recipe.links)
        bucket = recipe.batching and recipe.batching.bucket
        self._slice_stages = None
        if may_slice and (self.border < len(recipe.links) or bucket or slice_rows):
            self._slice_stages = self._sliced(wanted)
            wanted = self._slice_stages.choosing.reads
        links = recipe.links[self._first : self.border]
        self._seeds = feed if layout.order > 1 else ()
        chain = Chain(recipe.schemas[self._first], links, wanted)
        self.pool_stages = PoolStages(chain, layout, self._seeds)
        self._counts: dict[int, Array] = {}
        self._quotas = lru_cache(4)(self._plan_quotas)

    @cached_property
    def needs(self) -> Needs:
        """Of a pool's task."""
        is_apart = self._slice_stages and self._slice_stages.in_actors
        recipe = self.recipe.before(self.border) if is_apart else self.recipe
        return Needs(recipe.resources, self._supply.window_bytes // self.pools)

    @property
    def pools(self) -> int:
        return min(self.layout.pools, self._supply.most_pools)

    @property
    def window_bytes(self) -> int:
        return self._supply.window_bytes

    def check(self, epoch: int) -> int:
        return self._supply.check(epoch)

    def work(
        self, seating: Seating | None = None, *, expand_late: bool = True, round_bytes: int = 0
    ) -> Work:
        """For ranks that are seated so, or else for a pass."""
        recipe, stages = self.recipe, self._slice_stages
        if self._only_expands(
            expand_late
        ):  # a task that holds a whole pool must not hold it expanded
            row_bytes = sum(map(fixed_bytes, (recipe.schema or {}).values()))
            rows = min(BLOCK_BYTES // max(row_bytes, 1) + 1, self.layout.call_rows)
            nothing = Chain(None, (), None)
            stages = SliceStages(choosing=nothing, making=nothing, layout=self.layout, rows=rows)
        if stages and self.layout.is_dry:
            stages = replace(stages, only_chooses=True)
        most = (
            max(ROUND_BYTES * seating.nodes, min(round_bytes, MAX_ROUND_BYTES))
            if seating and not stages
            else SLICED_ROUND_BYTES
        )
        if recipe.before(self.border).shares_cells:
            most = max(most, SHARED_ROUND_BYTES)
        work = Work(
            pool_stages=self.pool_stages,
            slice_stages=stages,
            rounds=min(max(round(self.window_bytes / most + 0.3), 1), MIN_TICKS),
        )
        return replace(
            work,
            batching=recipe.batching if seating else None,
            seating=seating or work.seating,
            expand_late=expand_late,
            bucket_seed=recipe.shuffle.seed
            if recipe.shuffle
            else 0
            if recipe.is_shuffled
            else None,
        )

    def can_start_anywhere(self, *, expand_late: bool) -> bool:
        """Whether a read can start at any row of a window, and not only at a slice's first."""
        return (
            self._slice_stages.is_plain if self._slice_stages else self._only_expands(expand_late)
        )

    @property
    def counts_rows_in_windows(self) -> bool:
        """Whether a cursor shows nothing of slices."""
        return not self._slice_stages or self._slice_stages.is_plain

    def _only_expands(self, expand_late: bool) -> bool:
        return not expand_late and not self._slice_stages and self.layout.pools > 1

    def window_count(self, epoch: int) -> int:
        quotas, _ = self._quotas(epoch)
        return min([self._supply.count(epoch), *map(len, quotas.values())])

    def window(self, epoch: int, number: int) -> list[Pool]:
        if number >= (count := self.window_count(epoch)):
            raise StateError(
                f"The state points at window {number}, but the epoch has only {count}."
            )
        quotas, taken = self._quotas(epoch)
        readers = self._supply.readers(epoch, number, self.pool_stages.chain.reads)
        window = Window(
            epoch=epoch,
            number=number,
            of_epoch=count,
            pools=len(readers),
            stored_rows=self._supply.size(epoch, number),
            quotas={ordinal: of_windows[number] for ordinal, of_windows in quotas.items()},
            dropped=self._supply.dropped + taken if number == 0 else Counter(),
            check=self._supply.check(epoch),
        )
        return [Pool(window, index, read) for index, read in enumerate(readers)]

    def windows(self, epoch: int) -> Iterator[list[Pool]]:
        return (self.window(epoch, number) for number in range(self.window_count(epoch)))

    def known_rows(self, epoch: int) -> Array | None:
        """The rows of each window, if that takes no pass beyond those that planning needs."""
        rows: Array | None
        if takes := self._takes():
            last, ordinal = takes[-1]
            quotas = self._quotas(epoch)[0][ordinal][: self.window_count(epoch)]
            rows = np.array([quota.rows for quota in quotas], np.int64)
        else:
            last, rows = self._first - 1, self._supply.rows(epoch)
        growth = self._growth(last + 1, len(self.recipe.links))
        return None if rows is None or growth is None else rows * growth

    def rows(self, epoch: int) -> Array:
        """The rows of each window."""
        if (known := self.known_rows(epoch)) is not None:
            return known
        if epoch not in self._counts:
            found = with_progress(self._counted(epoch), self.window_count(epoch), "counting rows")
            self._counts[epoch] = np.array([counts.sum() for counts in found], np.int64)
        return self._counts[epoch]

    def steady_rows(self, epoch: int) -> Array:
        """Like `rows`, but one pass serves all epochs if the stages treat each row alone."""
        if (known := self.known_rows(epoch)) is not None:
            return known
        stages = self.recipe.stages[self._first :]
        last = max((i + 1 for i, s in enumerate(stages) if s.goes_by_values), default=0)
        row_wise = [s for s in stages[:last] if not s.shuffles]
        varies = any(source.varies_by_epoch for source, _ in self.recipe.sources())
        if (
            varies
            or not isinstance(self._supply, ChunkSupply)
            or any(s.needs_neighbours or s.varies_by_epoch or s.limits_rows for s in row_wise)
            or any(s.rows_per_row(None) != 1 for s in stages[last:])
        ):
            return self.rows(epoch if varies or any(s.varies_by_epoch for s in stages) else 0)
        return self._supply.windows(epoch).sums(self._supply.placing.counts(self._first + last))

    def _sliced(self, wanted: Collection[str] | None) -> SliceStages:
        recipe, layout, batching = self.recipe, self.layout, self.recipe.batching
        stages = recipe.stages[self.border :]
        chosen = self.border + max(
            (i + 1 for i, s in enumerate(stages) if s.orders_rows), default=0
        )
        making = Chain(recipe.schemas[chosen], recipe.links[chosen:], wanted)
        choosing = Chain(
            recipe.schemas[self.border], recipe.links[self.border : chosen], making.reads
        )
        rows, most_bytes = layout.slice_rows, slices.SLICE_BYTES
        multiples = [stage.batch_rows for stage in stages if stage.batch_rows]
        if batching and batching.bucket:
            rows, most_bytes = (
                buckets.stretch_rows(layout.call_rows, batching.size),
                slices.STRETCH_BYTES,
            )
            multiples.append(batching.size or 1)
        elif any(stage.needs_neighbours for stage in stages):
            shuffles = any(stage.shuffles for stage in stages)
            rows = buckets.stretch_rows(layout.call_rows, None) if shuffles else layout.call_rows
            most_bytes = slices.STRETCH_BYTES
        multiple = math.lcm(*multiples) if math.lcm(*multiples) <= rows else max(multiples)
        # Where a pass counts the rows that reach a take, it must cut the same slices.
        is_counted = any(self._growth(self.border, index) is None for index, _ in self._takes())
        return SliceStages(
            choosing=choosing,
            making=making,
            is_bucketed=bool(batching and batching.bucket),
            layout=layout,
            rows=self._slice_rows or max(rows // multiple, 1) * multiple,
            multiple=1 if self._slice_rows else multiple,
            most_bytes=None if is_counted or self._slice_rows else most_bytes,
        )

    def _growth(self, start: int, stop: int) -> int | None:
        return rows_per_row(self.recipe.schemas[start], self.recipe.links[start:stop])

    def _before(self, stop: int, slice_rows: int | None) -> "Plan":
        """The plan that only counts the rows after `stop` stages."""
        recipe = self.recipe.before(stop)
        return Plan(recipe, self.layout, self.run, (), feed=self._feed, slice_rows=slice_rows)

    def _counted(self, epoch: int) -> Iterator[Array]:
        counter = Plan(
            self.recipe, self.layout, self.run, (), feed=self._feed, slice_rows=self._slice_rows
        )
        return counts_by_slice(counter.work(), counter.windows(epoch), self.run, counter.needs)

    def _takes(self) -> list[tuple[int, int]]:
        """The index and the ordinal of each `take` that goes by quota."""
        limits = [i for i, stage in enumerate(self.recipe.stages) if stage.limits_rows]
        return [(index, ordinal) for ordinal, index in enumerate(limits) if index >= self._first]

    def _plan_quotas(self, epoch: int) -> tuple[dict[int, list[Quota]], Counter[str]]:
        """For each such take, the rows that each window may pass; and the rows left out."""
        if not (takes := self._takes()):
            return {}, Counter()
        index, ordinal = takes[-1]
        wanted = self.recipe.stages[index].rows_needed or 0
        growth = self._growth(self.border, index) if self._slice_stages else 1
        by_slice = self._slice_stages.rows if self._slice_stages and growth is None else None
        before = self._before(index, by_slice)
        quotas, dropped = before._quotas(epoch)
        counts: list[Array] = []
        if by_slice or (rows := before.known_rows(epoch)) is None:
            counts = list(_until(before._counted(epoch), wanted))
            rows = np.array([of_slices.sum() for of_slices in counts], np.int64)
        unread = self._supply.stored_rows(epoch)[len(rows) : before.window_count(epoch)].sum()
        ends = np.cumsum(rows)
        passing = np.diff(np.minimum(ends[: np.searchsorted(ends, wanted) + 1], wanted), prepend=0)
        own = [
            Quota(count, growth or 0, offsets_of(counts[window]) if by_slice else None)
            for window, count in enumerate(passing.tolist())
        ]
        left_out = Counter(take=max(int(ends[-1]) - wanted, 0) + int(unread))
        return quotas | {ordinal: own}, dropped + left_out

    @cached_property
    def _supply(self) -> Supply:
        if not isinstance(mix := self.recipe.source, Mix):
            placing = Placing(self.recipe, self.layout, self.run, self._seeds)
            return ChunkSupply(placing, self.layout, self.recipe.shuffle)
        if len(self.layout.parts) != len(mix.parts):
            raise StateError("The loader's state is damaged: its layout is not that of a mix.")
        return MixedSupply(
            mix, self.layout, partial(_plans, mix, self.layout, self.run, self._feed)
        )


def rows_without_pass(recipe: Recipe, layout: Layout, epoch: int) -> int | None:
    """The rows in an epoch, if the manifest and earlier passes tell."""
    rows = window_rows_without_pass(recipe, layout, epoch)
    return None if rows is None else int(rows.sum())


def window_rows_without_pass(recipe: Recipe, layout: Layout, epoch: int) -> Array | None:
    try:
        return Plan(recipe, layout, _NoPasses()).rows(epoch)
    except _PassNeeded:
        return None


class _PassNeeded(Exception):
    pass


class _NoPasses(Runner):
    def __call__(self, *arguments: object) -> Iterator[Any]:
        raise _PassNeeded

    def rounds(self, *arguments: object) -> Iterator[Any]:
        raise _PassNeeded


def _plans(
    mix: Mix, layout: Layout, run: Runner, feed: tuple[int, ...], wanted: Collection[str] | None
) -> list[Plan]:
    parts = enumerate(zip(mix.parts.values(), layout.parts, strict=True))
    return [Plan(part, own, run, wanted, feed=(*feed, n)) for n, (part, own) in parts]


def _until(counts: Iterator[Array], enough: int) -> Iterator[Array]:
    for of_slices in counts:
        yield of_slices
        if (enough := enough - int(of_slices.sum())) <= 0:
            return
