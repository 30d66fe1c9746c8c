"""What one task does: read a pool, and take it through the stages."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, count

from feeds.columns.memory import keep_freed_memory
from feeds.columns.rows import RowQueue, Rows
from feeds.core.tally import Tally
from feeds.order.pools import Layout
from feeds.stages.base import Calls, Context
from feeds.tasks.chain import Chain

PoolReader = Callable[[Tally], Iterator[Rows]]


@dataclass(frozen=True, kw_only=True)
class Pool:
    """All that a task needs to know of its pool."""

    epoch: int
    number: int
    read: PoolReader
    ends_epoch: bool
    quota: dict[int, int] = field(default_factory=dict)
    dropped: Counter[str] = field(default_factory=Counter)  # known from the plan


@dataclass(frozen=True)
class Pipeline:
    """What all the tasks of a feed share."""

    stages: Chain
    layout: Layout

    def __call__(self, pool: Pool, tally: Tally) -> Iterator[Rows]:
        keep_freed_memory()
        tally.dropped.update(pool.dropped)
        quota = dict(pool.quota)
        for section, pieces in enumerate(self._sections(pool.read(tally))):
            context = Context(
                epoch=pool.epoch,
                place=(pool.number, section),
                calls=Calls(most_rows=self.layout.call_rows, first_rows=128),
                tally=tally,
                quota=quota,
            )
            yield from self.stages.run(pieces, context)
            if quota and not all(quota.values()):
                return

    def _sections(self, pieces: Iterator[Rows]) -> Iterator[Iterator[Rows]]:
        if not self.layout.section_rows:
            yield pieces
            return
        queue = RowQueue(pieces)
        for _ in count():
            parts = queue.parts(self.layout.section_rows)
            if (first := next(parts, None)) is None:
                return
            yield chain([first], parts)
