"""What fills windows: a source's chunks, or (in `mixing`) several feeds."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache, partial

from feeds.core.tally import checksum
from feeds.formats.source import Reader, Span
from feeds.order.arrays import Array
from feeds.order.grouping import Groups, ordered_groups, spread_groups
from feeds.order.layout import Layout
from feeds.planner.placing import Placing
from feeds.stages.shuffle import Shuffle
from feeds.tasks.pools import Pool, Window
from feeds.tasks.rounds import Key


class Supply(ABC):
    dropped: Counter[str]  # left out of every epoch, and not counted by the readers
    window_bytes: int  # about what its tasks hold together
    most_pools = 1
    is_made_in_turn = False  # a window is known only once those before it have been read
    is_read_alike = False  # every epoch is one window, whose pools read the same rows

    @abstractmethod
    def windows(
        self, key: Key, columns: Collection[str] | None, is_wanted: Callable[[Key], bool]
    ) -> Iterator[list[Pool]]:
        """From that one to the end of its epoch. It may leave out those that are not wanted."""

    def count(self, epoch: int) -> int | None:
        """The windows in an epoch, if known; at least one."""
        return None

    def rows(self, epoch: int) -> Array | None:
        """The rows that each window's readers yield, if known."""
        return None

    def total(self, epoch: int) -> int | None:
        """The sum of those, if known."""
        return None if (rows := self.rows(epoch)) is None else int(rows.sum())

    def stored_rows(self, epoch: int) -> Array | None:
        """The stored rows behind each window, if known."""
        return None


class PlannedSupply(Supply):
    """Any of its windows can be had without the others."""

    def windows(
        self, key: Key, columns: Collection[str] | None, is_wanted: Callable[[Key], bool]
    ) -> Iterator[list[Pool]]:
        epoch, count = key.epoch, self.count(key.epoch)
        for number in (n for n in range(key.window, count) if is_wanted(Key(epoch, n))):
            readers = self.readers(epoch, number, columns)
            window = Window(
                epoch=epoch,
                number=number,
                of_epoch=count,
                pools=len(readers),
                stored_rows=self.size(epoch, number),
                dropped=self.dropped if number == 0 else Counter(),
                check=self.check(epoch),
            )
            rows = self.pool_rows(epoch, number, len(readers))
            yield [Pool(window, index, read, rows[index]) for index, read in enumerate(readers)]

    def pool_rows(self, epoch: int, window: int, pools: int) -> list[int]:
        """What each reader yields; 0 where that is not known."""
        return [0] * pools

    @abstractmethod
    def count(self, epoch: int) -> int: ...

    @abstractmethod
    def size(self, epoch: int, window: int) -> int:
        """The stored rows behind a window."""

    @abstractmethod
    def readers(self, epoch: int, window: int, columns: Collection[str] | None) -> list[Reader]:
        """One for each of its pools."""

    @abstractmethod
    def check(self, epoch: int) -> int:
        """A digest of what planning has found out by running users' functions."""


class ChunkSupply(PlannedSupply):
    def __init__(self, placing: Placing, layout: Layout, shuffle: Shuffle | None) -> None:
        self.placing, self._layout, self._shuffle = placing, layout, shuffle
        self._chunks = chunks = placing.chunks
        self.groups = lru_cache(4)(partial(_windows, chunks.stored_rows, layout, shuffle))
        self.dropped = chunks.dropped
        first = max(len(self.groups(0)[0]), 1)
        self.most_pools = first * max(layout.pools // first, 1)
        self.window_bytes = int(self.groups(0).sums(chunks.stored_bytes).mean())
        is_one = len(self.groups(0)) == 1 and not layout.section_rows
        self.is_read_alike = is_one and not placing.varies_by_epoch
        if layout.section_rows:
            row_bytes = int(chunks.stored_bytes.sum() // max(chunks.stored_rows.sum(), 1))
            self.window_bytes = min(self.window_bytes, layout.section_rows * row_bytes)

    def count(self, epoch: int) -> int:
        return len(self._of(epoch))

    def rows(self, epoch: int) -> Array | None:
        return None if self._chunks.counts is None else self._of(epoch).sums(self._chunks.counts)

    def stored_rows(self, epoch: int) -> Array:
        return self._of(epoch).sums(self._chunks.stored_rows)

    def size(self, epoch: int, window: int) -> int:
        return int(self._chunks.stored_rows[self._of(epoch)[window]].sum())

    def readers(self, epoch: int, window: int, columns: Collection[str] | None) -> list[Reader]:
        spans = [Span(chunk) for chunk in self._of(epoch)[window]]
        if spans and (parts := self._layout.pools // len(spans)) > 1:
            return [
                self._chunks.part(span.chunk, n, parts, columns, epoch)
                for n in range(parts)
                for span in spans
            ]
        pools = max(min(self._layout.pools, len(spans)), 1)
        # The chunks stand in the order of their strata, so each pool reaches all over the data.
        return [self._chunks.reader(spans[pool::pools], columns, epoch) for pool in range(pools)]

    def pool_rows(self, epoch: int, window: int, pools: int) -> list[int]:
        chunks, counts = self._of(epoch)[window], self._chunks.counts
        if counts is None or pools > len(chunks):
            return [0] * pools
        return [int(counts[chunks[pool::pools]].sum()) for pool in range(pools)]

    def check(self, epoch: int) -> int:
        return checksum(self.placing.checks)

    def _of(self, epoch: int) -> Groups:
        return self.groups(epoch if self._shuffle else 0)


def _windows(rows: Array, layout: Layout, shuffle: Shuffle | None, epoch: int) -> Groups:
    if shuffle:
        return spread_groups(rows, layout.window_rows, shuffle.seed, epoch)
    return ordered_groups(rows, layout.window_rows)
