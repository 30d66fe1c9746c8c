"""The contract of what fills pools: a source's chunks, or a mix of feeds."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection

from feeds.columns.base import Array
from feeds.engine.task import PoolReader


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
