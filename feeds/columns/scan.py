"""What writers and fitters need of a feed: one parallel pass over its rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from feeds.columns.rows import Rows
from feeds.core.schema import Schema
from feeds.order.arrays import Array


@dataclass(frozen=True)
class Scan:
    """The first epoch of a feed, a part at a time.

    `pool_rows()` gives the rows in each part, by a pass where the manifest cannot tell.
    `map(job, doing)` runs `job(part, pieces)` for each, and yields the results in order. The job is
    pickled, and may run twice. Pieces may hold lazy columns and nulls. `doing` labels the progress.
    """

    schema: Schema
    pool_rows: Callable[[], Array]
    map: Callable[[Callable[[int, Iterator[Rows]], Any], str], Iterator[Any]]
