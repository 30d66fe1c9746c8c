"""What fills pools: a source's chunks, or (in `mixing`) several feeds."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator
from functools import lru_cache, partial

from feeds.columns.rows import Rows
from feeds.core.tally import Tally
from feeds.formats.source import Span
from feeds.order.arrays import Array
from feeds.order.pools import Layout, Pools, ordered_pools, spread_pools
from feeds.planner.chunks import ChunkReader, Chunks
from feeds.recipe.recipe import Recipe
from feeds.tasks.task import PoolReader


class PoolSupply(ABC):
    dropped: Counter[str]  # left out of every epoch, and not counted by the readers
    pool_bytes: int  # about what a task holds

    @abstractmethod
    def count(self, epoch: int) -> int:
        """The pools in an epoch; at least one."""

    @abstractmethod
    def rows(self, epoch: int) -> Array | None:
        """The rows that each pool's reader yields, if known."""

    @abstractmethod
    def stored_rows(self, epoch: int) -> Array:
        """The stored rows behind each pool."""

    @abstractmethod
    def reader(self, epoch: int, pool: int, columns: Collection[str] | None) -> PoolReader: ...


class ChunkSupply(PoolSupply):
    def __init__(self, chunks: Chunks, layout: Layout, recipe: Recipe) -> None:
        self._chunks, self._layout, self._shuffle = chunks, layout, recipe.shuffle
        self.pools = lru_cache(4)(self._pools)
        self.dropped = chunks.dropped
        self.pool_bytes = int(self.pools(0).sums(chunks.stored_bytes).mean())
        if layout.section_rows:
            row_bytes = int(chunks.stored_bytes.sum() // max(chunks.stored_rows.sum(), 1))
            self.pool_bytes = min(self.pool_bytes, layout.section_rows * row_bytes)

    def _pools(self, epoch: int) -> Pools:
        rows, size = self._chunks.stored_rows, self._layout.pool_rows
        if self._shuffle:
            return spread_pools(rows, size, self._shuffle.seed, epoch)
        return self.pools(0) if epoch else ordered_pools(rows, size)

    def count(self, epoch: int) -> int:
        return len(self.pools(epoch))

    def rows(self, epoch: int) -> Array | None:
        return None if self._chunks.counts is None else self.pools(epoch).sums(self._chunks.counts)

    def stored_rows(self, epoch: int) -> Array:
        return self.pools(epoch).sums(self._chunks.stored_rows)

    def reader(self, epoch: int, pool: int, columns: Collection[str] | None) -> PoolReader:
        spans = [Span(chunk) for chunk in self.pools(epoch)[pool]]
        return partial(_read_chunks, self._chunks.reader(spans, columns), epoch)


def _read_chunks(read: ChunkReader, epoch: int, tally: Tally) -> Iterator[Rows]:
    return map(lambda piece: piece[1], read(epoch, tally))  # noqa: C417
