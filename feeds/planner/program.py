"""A recipe, planned: the pools of every epoch."""

from collections import Counter
from collections.abc import Collection, Iterator
from functools import cached_property, lru_cache, partial

import numpy as np

from feeds.core.errors import StateError
from feeds.core.tally import Tally
from feeds.order.arrays import Array
from feeds.order.pools import Layout
from feeds.planner import chunks as chunked
from feeds.planner.mixing import MixedSupply
from feeds.planner.runner import Needs, Runner, with_progress
from feeds.planner.supply import ChunkSupply, PoolSupply
from feeds.planner.survey import survey
from feeds.recipe.recipe import Mix, Recipe
from feeds.stages.placed import Survey
from feeds.tasks.chain import Chain
from feeds.tasks.task import Pipeline, Pool


class Program:
    """Planning may take passes over the data. They run on `run`, when first needed."""

    def __init__(
        self, recipe: Recipe, layout: Layout, run: Runner, wanted: Collection[str] | None = None
    ) -> None:
        self.recipe, self.layout, self._run = recipe, layout, run
        self._first = recipe.placed_stages  # the others run pool by pool
        self._steps = recipe.steps[self._first :]
        self._stages = Chain(recipe.schemas[self._first], self._steps, wanted)
        self.pipeline = Pipeline(self._stages, layout)
        self.pool_rows = lru_cache(64)(self._pool_rows)
        self._quotas = lru_cache(4)(self._plan_quotas)

    @cached_property
    def needs(self) -> Needs:
        return Needs(self.recipe.resources, self._supply.pool_bytes)

    def pool_count(self, epoch: int) -> int:
        quotas, _ = self._quotas(epoch)
        return min([self._supply.count(epoch), *map(len, quotas.values())])

    def pool(self, epoch: int, number: int) -> Pool:
        if number >= (count := self.pool_count(epoch)):
            raise StateError(f"The state points at pool {number}, but the epoch has only {count}.")
        quotas, taken = self._quotas(epoch)
        return Pool(
            epoch=epoch,
            number=number,
            read=self._supply.reader(epoch, number, self._stages.reads),
            ends_epoch=number + 1 == count,
            quota={ordinal: int(rows[number]) for ordinal, rows in quotas.items()},
            dropped=self._supply.dropped + taken if number == 0 else Counter(),
        )

    def pools(self, epoch: int, first: int = 0) -> Iterator[Pool]:
        """The rest of an epoch."""
        yield self.pool(epoch, first)
        yield from (self.pool(epoch, n) for n in range(first + 1, self.pool_count(epoch)))

    def endless_pools(self, epoch: int, first: int) -> Iterator[Pool]:
        while True:
            yield from self.pools(epoch, first)
            epoch, first = epoch + 1, 0

    def known_pool_rows(self, epoch: int) -> Array | None:
        """The rows of each pool, if that takes no pass beyond those that planning needs."""
        rows: Array | None
        if takes := self._takes():
            last, ordinal = takes[-1]
            rows = self._quotas(epoch)[0][ordinal][: self.pool_count(epoch)]
        else:
            last, rows = self._first - 1, self._supply.rows(epoch)
        growth = chunked.rows_per_row(self.recipe.schemas[last + 1], self.recipe.steps[last + 1 :])
        return None if rows is None or growth is None else rows * growth

    def _pool_rows(self, epoch: int) -> Array:
        if (known := self.known_pool_rows(epoch)) is not None:
            return known
        counts = with_progress(self._counted(epoch), self.pool_count(epoch), "counting rows")
        return np.fromiter(counts, np.int64)

    def steady_pool_rows(self, epoch: int) -> Array:
        """Like `pool_rows`, but one pass serves all epochs if the stages treat each row alone."""
        if (known := self.known_pool_rows(epoch)) is not None:
            return known
        stages = [step.stage for step in self._steps]
        last = max((i + 1 for i, s in enumerate(stages) if s.goes_by_values), default=0)
        row_wise = [s for s in stages[:last] if not s.shuffles]
        if (
            not isinstance(self._supply, ChunkSupply)
            or any(s.needs_neighbours or s.varies_by_epoch or s.limits_rows for s in row_wise)
            or any(s.rows_per_row(None) != 1 for s in stages[last:])
        ):
            return self.pool_rows(epoch if any(s.varies_by_epoch for s in stages) else 0)
        found, _ = self._survey(self._first + last, self._chunks, self._first, None, None)
        return self._supply.pools(epoch).sums(np.diff(found.chunk_bounds))

    def _counted(self, epoch: int) -> Iterator[int]:
        counter = Program(self.recipe, self.layout, self._run, wanted=())
        return self._run(partial(_count, counter.pipeline), counter.pools(epoch), self._pass_needs)

    @property
    def _pass_needs(self) -> Needs:
        return Needs(self.recipe.resources)

    def _takes(self) -> list[tuple[int, int]]:
        """The index and the ordinal of each `take` that goes by quota."""
        limits = [i for i, stage in enumerate(self.recipe.stages) if stage.limits_rows]
        return [(index, ordinal) for ordinal, index in enumerate(limits) if index >= self._first]

    def _plan_quotas(self, epoch: int) -> tuple[dict[int, Array], Counter[str]]:
        """For each such take, the rows that each pool may pass; and the rows left out."""
        if not (takes := self._takes()):
            return {}, Counter()
        index, ordinal = takes[-1]
        wanted = self.recipe.stages[index].rows_needed or 0
        before = Program(self.recipe.before(index), self.layout, self._run, wanted=())
        quotas, dropped = before._quotas(epoch)
        if (rows := before.known_pool_rows(epoch)) is not None:
            unread = 0
        else:
            rows = np.fromiter(_until(before._counted(epoch), wanted), np.int64)
            unread = int(
                self._supply.stored_rows(epoch)[len(rows) : before.pool_count(epoch)].sum()
            )
        ends = np.cumsum(rows)
        quota = np.diff(np.minimum(ends[: np.searchsorted(ends, wanted) + 1], wanted), prepend=0)
        left_out = Counter(take=max(int(ends[-1]) - wanted, 0) + unread)
        return quotas | {ordinal: quota}, dropped + left_out

    @cached_property
    def _supply(self) -> PoolSupply:
        if isinstance(mix := self.recipe.source, Mix):
            if len(self.layout.parts) != len(mix.parts):
                raise StateError("The loader's state is damaged: its layout is not that of a mix.")
            layouts = zip(mix.parts.values(), self.layout.parts, strict=True)
            return MixedSupply(mix, self.layout, partial(_programs, list(layouts), self._run))
        return ChunkSupply(self._chunks, self.layout, self.recipe)

    @cached_property
    def _chunks(self) -> chunked.Chunks:
        assert not isinstance(self.recipe.source, Mix)
        chunks: chunked.Chunks = chunked.StoredChunks(self.recipe.source)
        start = 0
        for index, step in enumerate(self.recipe.steps[: self._first]):
            if (stage := step.stage).placed:
                found = self._survey(index, chunks, start, stage.group_column, stage.rows_needed)
                chunks = chunked.PlacedChunks(self._staged(chunks, start, index), step, *found)
                start = index + 1
        return chunks

    def _staged(self, chunks: chunked.Chunks, start: int, stop: int) -> chunked.Chunks:
        steps = [step for step in self.recipe.steps[start:stop] if not step.stage.shuffles]
        return chunked.StagedChunks(chunks, steps, self.layout.call_rows) if steps else chunks

    def _survey(
        self, stop: int, chunks: chunked.Chunks, start: int, by: str | None, enough: int | None
    ) -> tuple[Survey, Counter[str]]:
        """Of the rows after `stop` stages, where `chunks` gives those after `start` stages."""
        known = self.recipe.steps[stop - 1].surveys if stop else self.recipe.source_surveys
        staged = self._staged(chunks, start, stop)
        calls_user = any(stage.function for stage in self.recipe.stages[:stop])
        key = (by, enough, calls_user and self.layout.call_rows)
        if key not in known:
            pool_rows = self.recipe.before(0).default_layout().pool_rows
            known[key] = survey(staged, by, enough, pool_rows, self._run, self._pass_needs)
        found: tuple[Survey, Counter[str]] = known[key]
        return found


def _programs(
    parts: list[tuple[Recipe, Layout]], run: Runner, wanted: Collection[str] | None
) -> list[Program]:
    return [Program(recipe, layout, run, wanted) for recipe, layout in parts]


def _count(pipeline: Pipeline, pool: Pool) -> int:
    return sum(map(len, pipeline(pool, Tally())))


def _until(counts: Iterator[int], enough: int) -> Iterator[int]:
    for count in counts:
        yield count
        if (enough := enough - count) <= 0:
            return
