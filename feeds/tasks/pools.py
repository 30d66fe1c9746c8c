"""Reading a pool, and taking it through the stages that come before any slice."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

from feeds.columns.memory import keep_freed_memory
from feeds.columns.rows import RowQueue, Rows
from feeds.core.tally import Tally
from feeds.formats.source import Reader
from feeds.order.arrays import Array
from feeds.order.cursor import Standing
from feeds.order.layout import Layout
from feeds.order.merging import round_bounds
from feeds.order.mixing import Turns
from feeds.stages.base import Calls, Context
from feeds.stages.take import Take
from feeds.tasks.chain import Chain
from feeds.tasks.rounds import Key


class Quota(NamedTuple):
    """The rows of a window that may pass a `take`."""

    rows: int
    growth: int = 1  # the rows that reach it for each row of the window,
    reached: Array | None = None  # or, where that varies, those that do before each slice


@dataclass(frozen=True, kw_only=True)
class Window:
    """What the tasks of a window know of it."""

    epoch: int
    number: int
    of_epoch: int  # the windows in its epoch; of a mix, 2**62 until the last
    pools: int
    stored_rows: int
    quotas: dict[int, Quota] = field(default_factory=dict)  # by the ordinal of a take
    dropped: Counter[str] = field(default_factory=Counter)  # known from the plan
    check: int = 0  # of what planning found out

    # Only in a mix, whose reader holds references to blocks of its feeds.
    turns: Turns | None = None
    standing: Standing = field(default_factory=Standing)
    next_standing: Standing = field(default_factory=Standing)

    @property
    def ends_epoch(self) -> bool:
        return self.number + 1 == self.of_epoch

    @property
    def key(self) -> Key:
        return Key(self.epoch, self.number, standing=self.standing)

    @property
    def next_key(self) -> Key:
        if self.ends_epoch:
            return Key(self.epoch + 1, 0)
        return Key(self.epoch, self.number + 1, standing=self.next_standing)


@dataclass(frozen=True)
class Pool:
    window: Window
    number: int
    read: Reader
    rows: int = 0  # that it yields, if known
    opening: int = 0  # if not 0, such a part of its shuffled rows comes first, from another task
    is_opening: bool = False  # whether this is that task

    @property
    def opening_rows(self) -> int:
        return int(round_bounds(self.rows, self.opening)[1]) if self.opening else 0


@dataclass(frozen=True)
class PoolStages:
    chain: Chain
    layout: Layout
    feed: tuple[int, ...] = ()  # as in a Context

    def __call__(self, pool: Pool, tally: Tally) -> Iterator[Rows]:
        return chain.from_iterable(self.sections(pool, tally))

    def sections(self, pool: Pool, tally: Tally) -> Iterator[Iterator[Rows]]:
        keep_freed_memory()
        window = pool.window
        if pool.number == 0:
            tally.dropped.update(window.dropped)
        takes = [stage.ordinal for stage in self.chain.stages if isinstance(stage, Take)]
        quota = {ordinal: window.quotas[ordinal].rows for ordinal in takes}
        own = (pool.number,) if window.pools > 1 else ()
        for section, pieces in enumerate(self._cut(map(itemgetter(1), pool.read(tally)))):
            context = Context(
                epoch=window.epoch,
                place=(window.number, section, *own),
                feed=self.feed,
                calls=Calls.of(self.layout),
                tally=tally,
                quota=quota,
                rows=pool.rows if self.shuffles_what_is_read else 0,
                first_rows=pool.opening_rows if pool.is_opening else None,
            )
            yield self.chain.run(pieces, context)
            if quota and not all(quota.values()):
                return

    @property
    def shuffles_what_is_read(self) -> bool:
        changes = [stage.rows for stage in self.chain.stages if stage.rows != "same"]
        is_first = changes[:1] == ["shuffled"] and changes.count("shuffled") == 1
        return is_first and not self.layout.section_rows

    def _cut(self, pieces: Iterator[Rows]) -> Iterator[Iterator[Rows]]:
        if not self.layout.section_rows:
            yield pieces
            return
        queue = RowQueue(pieces)
        while True:
            parts = queue.parts(self.layout.section_rows)
            if (first := next(parts, None)) is None:
                return
            yield chain([first], parts)
