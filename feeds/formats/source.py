"""The contract of a source."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from feeds.columns.rows import Rows
from feeds.core.schema import Schema
from feeds.core.tally import Tally
from feeds.order.arrays import Array


@dataclass(frozen=True, kw_only=True, eq=False)
class Manifest:
    """The ordered chunks of a source, fixed when it is opened.

    Saved states count in chunks, so how given data is cut into chunks must never change.
    """

    rows: Array  # int64 (chunks,)
    nbytes: Array  # int64 (chunks,): about the decoded size
    identity: str  # under 40 characters; equal for a moved copy, different for other data
    summary: str  # under 80 characters, such as "80 files, 8,000,000 rows"; goes into states
    exact: bool = True  # False if reading may yield fewer than `rows`, as under a filter
    dropped: Mapping[str, int] = field(default_factory=dict)  # left out of every epoch, by reason


class Span(NamedTuple):
    """A chunk to read. With a `limit`, the reader may stop once it has yielded that many rows."""

    chunk: int
    limit: int | None = None


# Yields (index into the spans, rows), in order. A span may come in no piece or in many, and a huge
# one must come in many. It counts bytes and dropped rows in the tally, and raises DataError.
Reader = Callable[[Tally], Iterator[tuple[int, Rows]]]


class Source(ABC):
    """A picklable, pinned view of stored rows."""

    schema: Schema
    manifest: Manifest
    label: str  # the call that opened it, for `repr`; never holds credentials

    selection: str = ""  # the arguments that choose rows, such as a filter; part of the recipe
    changed_remedy: str = ""  # what to tell a user whose state is from other data
    overlap: int = 0  # rows this many places apart, or fewer, may share stored cells

    @abstractmethod
    def reader(self, spans: Sequence[Span], columns: Sequence[str]) -> Reader:
        """A small picklable callable that holds what these spans need, and not the manifest.

        Making it does no I/O. Its rows have exactly `columns`, which may be none, in that order.
        """

    @property
    def metadata(self) -> Mapping[str, object]:
        """The key-value pairs stored with the data."""
        return {}

    def remarks(self) -> list[str]:
        """What is odd or slow about how the data is stored, each with its remedy."""
        return []

    def null_counts(self) -> Mapping[str, int]:
        """Nulls per column, for the columns where that is known without reading rows."""
        return {}
