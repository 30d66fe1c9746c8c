"""A recipe, planned: the windows of every epoch, and what their tasks do."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from feeds.core.errors import StateError
from feeds.core.schema import fixed_bytes
from feeds.order import buckets
from feeds.order.arrays import Array
from feeds.order.dealing import Seating
from feeds.order.layout import Layout, packed_slice_rows
from feeds.order.merging import MIN_TICKS
from feeds.order.mixing import feed_number
from feeds.planner.chunks import rows_per_row
from feeds.planner.mixing import StreamSupply
from feeds.planner.mixing_in_order_1 import CountedMix
from feeds.planner.passes import counts_by_slice
from feeds.planner.placing import Placing
from feeds.planner.runner import Needs, Runner, with_progress
from feeds.planner.supply import ChunkSupply, Supply
from feeds.planner.takes import Takes, places_of
from feeds.recipe.mixing import with_early_shuffle
from feeds.recipe.recipe import Mix, Recipe
from feeds.stages.measured import MeasuredStage
from feeds.tasks import slices
from feeds.tasks.blocks import BLOCK_BYTES
from feeds.tasks.chain import Chain
from feeds.tasks.pools import Pool, PoolStages
from feeds.tasks.rounds import Key
from feeds.tasks.slices import SliceStages
from feeds.tasks.work import ALONE, Work

# The order is the same for any number of rounds.
ROUND_BYTES = 320 << 20  # for each node; a rank holds two or three rounds
MAX_ROUND_BYTES = 1 << 30  # where the object store has room
SLICED_ROUND_BYTES = 128 << 20
SHARED_ROUND_BYTES = 4 << 30  # where rows share cells, each round would carry nearly all of them


class Plan:
    """Planning may take passes over the data. They run on `run`, when first needed.

    `feed` is the recipe's place in a mix, for seeds. With `slice_rows`, there are slices of that
    size, whatever the stages. With `is_whole`, a window goes through all the stages at once.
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
        is_whole: bool = False,
    ) -> None:
        recipe = recipe.in_order(layout.order)
        self.recipe, self.layout, self.run, self._feed = recipe, layout, run, feed
        self._slice_rows, self._is_whole = slice_rows, is_whole
        self._first = recipe.chunk_stages  # those before it run chunk by chunk
        may_slice = layout.order > 1 and not is_whole
        self.border = recipe.pool_stages if may_slice else len(recipe.links)
        bucket = recipe.batching and recipe.batching.bucket
        self._slice_stages = None
        if may_slice and (self.border < len(recipe.links) or bucket or slice_rows):
            self._slice_stages = self._sliced(wanted)
            wanted = self._slice_stages.choosing.reads
        links = recipe.links[self._first : self.border]
        chain = Chain(recipe.schemas[self._first], links, wanted)
        self.pool_stages = PoolStages(chain, layout, feed)
        self._counts: dict[int, Array] = {}
        self.takes = Takes(self, self._slice_stages.rows if self._slice_stages else None)

    @cached_property
    def needs(self) -> Needs:
        """Of a pool's task."""
        is_apart = self._slice_stages and self._slice_stages.in_actors
        recipe = self.recipe.before(self.border) if is_apart else self.recipe
        return Needs(recipe.resources, self.supply.window_bytes // self.pools)

    @property
    def pools(self) -> int:
        return min(self.layout.pools, self.supply.most_pools)

    @property
    def window_bytes(self) -> int:
        return self.supply.window_bytes

    @property
    def is_made_in_turn(self) -> bool:
        return self.supply.is_made_in_turn

    @property
    def is_read_alike(self) -> bool:
        return self.supply.is_read_alike

    def work(
        self,
        seating: Seating | None = None,
        *,
        expand_late: bool = True,
        round_bytes: int = 0,
        block_bytes: int = 0,
    ) -> Work:
        """For ranks that are seated so, or else for a pass."""
        recipe, stages = self.recipe, self._slice_stages
        if self._only_expands(expand_late):  # a task must not hold a whole pool expanded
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
        seed = recipe.shuffle.seed if recipe.shuffle else 0
        return Work(
            pool_stages=self.pool_stages,
            slice_stages=stages,
            rounds=min(max(round(self.window_bytes / most + 0.3), 1), MIN_TICKS),
            block_bytes=block_bytes,
            batching=recipe.batching if seating else None,
            seating=seating or ALONE,
            expand_late=expand_late,
            bucket_seed=seed if recipe.shuffle or recipe.is_shuffled else None,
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

    def window_count(self, epoch: int) -> int | None:
        """None where only reading them all can tell."""
        counts = [self.supply.count(epoch), *self.takes.window_counts(epoch)]
        return min((count for count in counts if count is not None), default=None)

    def window(self, epoch: int, number: int) -> list[Pool]:
        return next(self.rest_of_epoch(Key(epoch, number)))

    def windows(self, epoch: int) -> Iterator[list[Pool]]:
        return self.rest_of_epoch(Key(epoch, 0))

    def windows_from(
        self, key: Key, is_wanted: Callable[[Key], bool] = lambda _: True
    ) -> Iterator[list[Pool]]:
        """Through all later epochs."""
        while True:
            yield from self.rest_of_epoch(key, is_wanted)
            key = Key(key.epoch + 1, 0)

    def rest_of_epoch(
        self, key: Key, is_wanted: Callable[[Key], bool] = lambda _: True
    ) -> Iterator[list[Pool]]:
        if (count := self.window_count(key.epoch)) is not None and key.window >= count:
            raise StateError(
                f"The state points at window {key.window}, but the epoch has only {count}."
            )
        windows = self.supply.windows(key, self.pool_stages.chain.reads, is_wanted)
        if not self.takes.places:
            yield from windows
            return
        for pools in windows:
            if count is not None and pools[0].window.number >= count:
                return
            window = self.takes.with_quotas(pools[0].window, count)
            yield [replace(pool, window=window) for pool in pools]
            if window.ends_epoch:
                return

    def stored_rows(self, epoch: int) -> Array | None:
        """Those behind each window, if the epoch goes through them all."""
        return None if self.takes.places else self.supply.stored_rows(epoch)

    def known_total(self, epoch: int) -> int | None:
        """The rows of an epoch, if that takes no pass beyond those that planning needs."""
        if not self.is_made_in_turn or self.takes.are_planned:
            return None if (rows := self.known_rows(epoch)) is None else int(rows.sum())
        total = self.supply.total(epoch)
        for stage, schema in zip(self.recipe.stages, self.recipe.schemas, strict=False):
            growth = 1 if stage.limits_rows else stage.rows_per_row(schema)
            if total is None or growth is None:
                return None
            total = min(total * growth, stage.rows_needed or 2**62)
        return total

    def total_rows(self, epoch: int) -> int:
        return int(self.rows(epoch).sum()) if (rows := self.known_total(epoch)) is None else rows

    def known_rows(self, epoch: int) -> Array | None:
        """The rows of each window, if that takes no pass beyond those that planning needs."""
        rows: Array | None
        if self.takes.are_planned:
            last, rows = self.takes.places[-1][0], self.takes.rows(epoch)
        else:
            last, rows = self._first - 1, self.supply.rows(epoch)
        growth = self.growth(last + 1, len(self.recipe.links))
        return None if rows is None or growth is None else rows * growth

    def rows(self, epoch: int) -> Array:
        """The rows of each window."""
        if (known := self.known_rows(epoch)) is not None:
            return known
        if epoch not in self._counts:
            found = with_progress(self.counted(epoch), self.window_count(epoch), "counting rows")
            self._counts[epoch] = np.array([counts.sum() for counts in found], np.int64)
        return self._counts[epoch]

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
            width = max(stage.joined_length for stage in stages)
            rows = packed_slice_rows(layout.call_rows, width, recipe.row_bytes)
            rows = max(rows, buckets.stretch_rows(layout.call_rows, None) if shuffles else 1)
            most_bytes = slices.STRETCH_BYTES
        multiple = math.lcm(*multiples) if math.lcm(*multiples) <= rows else max(multiples)
        # Where a pass counts the rows that reach a take, it must cut the same slices.
        is_counted = any(self.growth(self.border, index) is None for index, _ in places_of(recipe))
        return SliceStages(
            choosing=choosing,
            making=making,
            is_bucketed=bool(batching and batching.bucket),
            feed=self._feed,
            layout=layout,
            rows=self._slice_rows or max(rows // multiple, 1) * multiple,
            multiple=1 if self._slice_rows else multiple,
            most_bytes=None if is_counted or self._slice_rows else most_bytes,
        )

    def growth(self, start: int, stop: int) -> int | None:
        return rows_per_row(self.recipe.schemas[start], self.recipe.links[start:stop])

    def counter(self, recipe: Recipe, slice_rows: int | None) -> "Plan":
        """The plan that only counts that recipe's rows."""
        same: dict[str, Any] = {"feed": self._feed, "is_whole": self._is_whole}
        return Plan(recipe, self.layout, self.run, (), slice_rows=slice_rows, **same)

    def counted(self, epoch: int) -> Iterator[Array]:
        counter = self.counter(self.recipe, self._slice_rows)
        return counts_by_slice(counter.work(), counter.windows(epoch), self.run, counter.needs)

    @cached_property
    def supply(self) -> Supply:
        if not isinstance(mix := self.recipe.source, Mix):
            placing = Placing(self.recipe, self.layout, self.run, self._feed)
            return ChunkSupply(placing, self.layout, self.recipe.shuffle)
        if len(self.layout.parts) != len(mix.parts):
            raise StateError("The loader's state is damaged: its layout is not that of a mix.")
        if self.layout.order == 1:
            return CountedMix(
                mix, self.layout, partial(_plans_in_order_1, mix, self.layout, self.run)
            )
        plans = partial(_plans, mix, self.layout, self.run, self._feed)
        return StreamSupply(self.recipe, mix, plans, self.run)


def rows_without_pass(recipe: Recipe, layout: Layout, epoch: int) -> int | None:
    """The rows in an epoch, if the manifest and earlier passes tell."""
    try:
        return Plan(recipe, layout, _NoPasses()).total_rows(epoch)
    except _PassNeeded:
        return None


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

    def slots(self, needs: Needs) -> int:
        raise _PassNeeded


def _plans(
    mix: Mix,
    layout: Layout,
    run: Runner,
    feed: tuple[int, ...],
    wanted: Collection[str],
    has_slices: bool,
) -> list[Plan]:
    plans = []
    for (name, part), own in zip(mix.parts.items(), layout.parts, strict=True):
        recipe = with_early_shuffle(part)
        rows = own.call_rows if has_slices and recipe.pool_stages == len(recipe.links) else None
        place = (*feed, feed_number(name))
        plans.append(Plan(recipe, own, run, _probed(recipe, wanted), feed=place, slice_rows=rows))
    return plans


def _probed(recipe: Recipe, wanted: Collection[str]) -> Collection[str] | None:
    """With what the stages make, if a probe weighs that: a mix's windows go by its result."""
    if not any(stage.function or isinstance(stage, MeasuredStage) for stage in recipe.stages):
        return wanted
    made = set(wanted)
    for stage, schema in zip(recipe.stages, recipe.schemas, strict=False):
        if schema is None or (writes := stage.spec(schema).writes) is None:
            return None
        made |= writes.keys()
    return made & (recipe.schema or {}).keys()


def _plans_in_order_1(
    mix: Mix, layout: Layout, run: Runner, wanted: Collection[str] | None
) -> list[Plan]:
    parts = zip(mix.parts.values(), layout.parts, strict=True)
    return [Plan(part, own, run, wanted) for part, own in parts]
