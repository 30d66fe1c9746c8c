"""What writers and fitters need of a feed: one parallel pass over its rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TypeVar

from feeds.columns.rows import Rows
from feeds.core.schema import Schema
from feeds.order.arrays import Array

T = TypeVar("T")


class Scan(ABC):
    """The first epoch of a feed, pool by pool."""

    @property
    @abstractmethod
    def schema(self) -> Schema: ...

    @abstractmethod
    def pool_rows(self) -> Array:
        """The rows in each pool. It takes a pass where the manifest cannot tell."""

    @abstractmethod
    def map(self, job: Callable[[int, Iterator[Rows]], T], doing: str) -> Iterator[T]:
        """Runs `job(pool, pieces)` for each pool, and yields the results in order.

        The job is pickled, and may run twice. Pieces may hold lazy columns and nulls. `doing`
        labels the progress bar.
        """
