"""The mix of runs that began with a version 1 state. Nothing else needs this module.

It counts every feed's pools first. A task then reads about one pool of each feed, and interleaves.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Protocol

import numpy as np
import pyarrow as pa

from feeds.columns.base import Permutation
from feeds.columns.conforming import conform
from feeds.columns.rows import RowQueue, Rows, permute_rows
from feeds.columns.text import Text
from feeds.core.errors import DataError
from feeds.core.schema import Schema
from feeds.core.tally import Tally, checksum
from feeds.formats.source import Reader
from feeds.order import mixing
from feeds.order.arrays import Array
from feeds.order.layout import Layout
from feeds.order.seeds import Purpose, bits
from feeds.planner.chunks import changed_count_error
from feeds.planner.supply import ChunkSupply, PlannedSupply, Supply
from feeds.recipe.recipe import Mix, Recipe
from feeds.tasks.pools import Pool, PoolStages

CALLS_PER_PIECE = 4


class Part(Protocol):
    """The plan of a feed in the mix. Each of its windows is one pool."""

    recipe: Recipe
    pool_stages: PoolStages

    @property
    def supply(self) -> Supply: ...
    def window(self, epoch: int, number: int) -> list[Pool]: ...
    def known_rows(self, epoch: int) -> Array | None: ...
    def rows(self, epoch: int) -> Array: ...


@dataclass(frozen=True)
class _Stretch:
    """Some consecutive rows of one of a feed's pools."""

    pool: Pool
    skip: int
    rows: int
    ends_pool: bool


@dataclass(frozen=True)
class _Track:
    """A feed's pools as one epoch of the mix goes through them."""

    epochs: Array  # (pools,)
    numbers: Array  # (pools,)
    bounds: Array  # (pools + 1,), in rows
    drawn: int


class CountedMix(PlannedSupply):
    def __init__(
        self,
        mix: Mix,
        layout: Layout,
        plans: Callable[[Collection[str] | None], Sequence[Part]],
    ) -> None:
        self._mix, self._layout, self._plans = mix, layout, cache(plans)
        self._counters = self._plans(())
        self._tracks = lru_cache(4)(self._plan)
        self.dropped = Counter()
        self.window_bytes = sum(plan.supply.window_bytes for plan in self._counters)

    def count(self, epoch: int) -> int:
        return max(sum(track.drawn for track in self._tracks(epoch)) // self._pool_rows, 1)

    def rows(self, epoch: int) -> Array:
        pools = self.count(epoch)
        before = [sum(self._before(epoch, pool)) for pool in range(pools + 1)]
        return np.diff(before)

    def stored_rows(self, epoch: int) -> Array:
        return self.rows(epoch)

    def size(self, epoch: int, window: int) -> int:
        return sum(self._before(epoch, window + 1)) - sum(self._before(epoch, window))

    def check(self, epoch: int) -> int:
        found = [zlib.crc32(track.bounds.tobytes()) for track in self._tracks(epoch)]
        return checksum([*found, *(plan.window(0, 0)[0].window.check for plan in self._counters)])

    def readers(self, epoch: int, pool: int, columns: Collection[str] | None) -> list[Reader]:
        names = [name for name in self._mix.schema if columns is None or name in columns]
        plans = self._plans(tuple(name for name in names if name != "source"))
        starts, stops = self._before(epoch, pool), self._before(epoch, pool + 1)
        parts = [
            (plan.pool_stages, list(_stretches(plan, track, start, stop)))
            for plan, track, start, stop in zip(
                plans, self._tracks(epoch), starts, stops, strict=True
            )
        ]
        turns = partial(_turns, np.subtract(stops, starts).tolist(), self._mix.seed, epoch, pool)
        piece_rows = CALLS_PER_PIECE * self._layout.call_rows
        schema = {name: self._mix.schema[name] for name in names}
        return [partial(_read_mixed, parts, list(self._mix.parts), schema, turns, piece_rows)]

    @property
    def _pool_rows(self) -> int:
        """As many rows as one pool of each feed yields, so that few rows are read twice."""
        return sum(max(int(np.diff(track.bounds).mean()), 1) for track in self._tracks(0))

    def _before(self, epoch: int, pool: int) -> list[int]:
        drawn = [track.drawn for track in self._tracks(epoch)]
        pools = self.count(epoch)
        return [count * pool // pools for count in drawn]

    def _plan(self, epoch: int) -> list[_Track]:
        # A feed that goes round k times in the mix's first epoch starts the next at its epoch k.
        sizes = [self._size(index, 0) for index in range(len(self._counters))]
        drawn = mixing.rows_drawn(sizes, self._mix.weights)
        firsts = [epoch * -(-rows // max(size, 1)) for rows, size in zip(drawn, sizes, strict=True)]
        sizes = [self._size(index, first) for index, first in enumerate(firsts)]
        drawn = mixing.rows_drawn(sizes, self._mix.weights)
        return [_track(*one) for one in zip(self._counters, firsts, drawn, strict=True)]

    def _size(self, index: int, epoch: int) -> int:
        rows = int(_steady_rows(self._counters[index], epoch).sum())
        if not rows and self._mix.weights:
            name = list(self._mix.parts)[index]
            raise DataError(f"mix: feed {name!r} has no rows, so it cannot be given a weight.")
        return rows


def _turns(counts: Sequence[int], seed: int, epoch: int, pool: int) -> Array:
    """The feed that each row of a pool comes from: a feed's j-th falls in its j-th slot."""
    random = np.random.RandomState(bits(seed, Purpose.MIX, epoch, pool))
    moments = [(np.arange(count) + random.random_sample(count)) / max(count, 1) for count in counts]
    feeds = np.repeat(np.arange(len(counts)), counts)
    return feeds[np.argsort(np.concatenate(moments), kind="stable")]


def _steady_rows(plan: Part, epoch: int) -> Array:
    """The rows of each pool. One pass serves all epochs if the stages treat each row alone."""
    if (known := plan.known_rows(epoch)) is not None:
        return known
    recipe, supply = plan.recipe, plan.supply
    stages = recipe.stages[recipe.chunk_stages :]
    last = max((i + 1 for i, s in enumerate(stages) if s.goes_by_values), default=0)
    row_wise = [s for s in stages[:last] if not s.shuffles]
    varies = any(source.varies_by_epoch for source, _ in recipe.sources())
    if (
        varies
        or not isinstance(supply, ChunkSupply)
        or any(s.needs_neighbours or s.varies_by_epoch or s.limits_rows for s in row_wise)
        or any(s.rows_per_row(None) != 1 for s in stages[last:])
    ):
        return plan.rows(epoch if varies or any(s.varies_by_epoch for s in stages) else 0)
    return supply.groups(epoch).sums(supply.placing.counts(recipe.chunk_stages + last))


def _track(plan: Part, first: int, drawn: int) -> _Track:
    rows = [_steady_rows(plan, first)]
    total = int(rows[0].sum())
    while total < drawn:
        rows.append(_steady_rows(plan, first + len(rows)))
        total += max(int(rows[-1].sum()), 1)
    return _Track(
        epochs=np.repeat(np.arange(len(rows)) + first, [len(pools) for pools in rows]),
        numbers=np.concatenate([np.arange(len(pools)) for pools in rows]),
        bounds=np.cumsum(np.concatenate([[0], *rows])),
        drawn=drawn,
    )


def _stretches(plan: Part, track: _Track, start: int, stop: int) -> Iterator[_Stretch]:
    if start == stop:
        return
    # Pools without rows go with the rows before them, so that what they dropped is counted.
    first = int(np.searchsorted(track.bounds, start, "right")) - 1 if start else 0
    for index in range(first, len(track.numbers)):
        low, high = track.bounds[index : index + 2].tolist()
        if low > stop or low == stop < high:
            return
        (pool,) = plan.window(int(track.epochs[index]), int(track.numbers[index]))
        yield _Stretch(pool, max(start - low, 0), min(high, stop) - max(low, start), high <= stop)


def _feed_rows(stages: PoolStages, stretches: list[_Stretch], tally: Tally) -> Iterator[Rows]:
    for stretch in stretches:
        own = Tally(seconds=tally.seconds, warnings=tally.warnings)
        queue = RowQueue(stages(stretch.pool, own))
        found = sum(map(len, queue.parts(stretch.skip)))
        for rows in queue.parts(stretch.rows):
            found += len(rows)
            tally.bytes_read, own.bytes_read = tally.bytes_read + own.bytes_read, 0
            yield rows
        if found < stretch.skip + stretch.rows or (stretch.ends_pool and queue.pop(1)):
            raise changed_count_error()
        tally.bytes_read += own.bytes_read
        if stretch.ends_pool:  # several tasks may read a pool; its drops count once
            tally.dropped.update(own.dropped)


def _read_mixed(
    parts: list[tuple[PoolStages, list[_Stretch]]],
    labels: list[str],
    schema: Schema,
    turns: Callable[[], Array],
    piece_rows: int,
    tally: Tally,
) -> Iterator[tuple[int, Rows]]:
    queues = [RowQueue(_feed_rows(stages, stretches, tally)) for stages, stretches in parts]
    order = turns()
    for start in range(0, len(order), piece_rows):
        feeds = order[start : start + piece_rows]
        counts = np.bincount(feeds, minlength=len(parts)).tolist()
        pieces = [
            conform(rows.only(schema), schema)
            for queue, count in zip(queues, counts, strict=True)
            for rows in queue.parts(count)
        ]
        mixed = permute_rows(pieces, Permutation(np.argsort(feeds, kind="stable")))
        source = Text(pa.array(labels, pa.large_string()).take(feeds))
        yield 0, mixed.with_columns({n: source if n == "source" else mixed[n] for n in schema})
    for queue in queues:
        queue.pop(1)  # lets each feed finish its last pool
