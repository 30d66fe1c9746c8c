"""The contract of a source."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple, Self

from feeds.columns.arrow import rows_to_arrow
from feeds.columns.rows import Rows
from feeds.core.schema import Schema
from feeds.core.tally import Tally
from feeds.order.arrays import Array


class Chunk(NamedTuple):
    """The least that a source reads alone."""

    key: Any  # what `read` is given; picklable
    rows: int | None  # None if only reading it can tell
    nbytes: int  # about its decoded size


class Source(ABC):
    """Stored rows, as chunks that can each be read alone. It is pickled, and sent to the tasks.

    `schema` is `{name: Field}`. `fingerprint` is text that differs for other data, and is equal for
    a moved copy. Saved states count in chunks, so given data must always be cut in the same way.
    """

    schema: Schema
    fingerprint: str

    @abstractmethod
    def chunks(self) -> Sequence[Chunk]:
        """All chunks, in storage order. It is called once, when the feed is made."""

    @abstractmethod
    def read(self, key: Any, columns: list[str]) -> Any:
        """The chunk's rows as an Arrow table or a dict of arrays, or as an iterator of those."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Manifest:
    """A source's chunks as arrays, fixed when it is opened."""

    rows: Array  # int64 (chunks,)
    nbytes: Array  # int64 (chunks,): about the decoded size
    identity: str  # under 40 characters; equal for a moved copy, different for other data
    summary: str  # under 80 characters, such as "80 files, 8,000,000 rows"; goes into states
    exact: bool = True  # False if reading may yield other counts than `rows`, as under a filter
    dropped: Mapping[str, int] = field(default_factory=dict)  # left out of every epoch, by reason


class Span(NamedTuple):
    """A chunk to read. With a `limit`, the reader may stop once it has yielded that many rows."""

    chunk: int
    limit: int | None = None


# Yields (index into the spans, rows), in order. A span may come in no piece or in many, and a huge
# one must come in many. It counts bytes and dropped rows in the tally, and raises DataError.
Reader = Callable[[Tally], Iterator[tuple[int, Rows]]]


class ListedSource(Source):
    """A source with the two fast paths that the planner uses: a manifest, and reads of many chunks.

    `from_source` gives them to any other source.
    """

    manifest: Manifest
    label: str  # the call that opened it, for `repr`; never holds credentials
    selection: str = ""  # the arguments that choose rows, such as a filter; part of the recipe
    changed_remedy: str = ""  # what to tell a user whose state is from other data
    overlap: int = 0  # rows this many places apart, or fewer, may share stored cells
    apart_by: str | None = None  # rows that differ in this column share no cell
    varies_by_epoch: bool = False  # in what its rows hold; never in how many a chunk has
    is_quick_to_read: bool = False  # a second time, beside putting its rows into fresh memory
    parts: Mapping[str, Any] = MappingProxyType({})  # as in a mix: the recipes that it draws on,
    shares: Sequence[float] = ()  # their shares of the memory,
    by: str | None = None  # and the column whose lengths it goes by

    @abstractmethod
    def reader(self, spans: Sequence[Span], columns: Sequence[str]) -> Reader:
        """A small picklable callable that holds what these spans need, and not the manifest.

        Making it does no I/O. Its rows have exactly `columns`, which may be none, in that order.
        """

    def reader_in(self, epoch: int, spans: Sequence[Span], columns: Sequence[str]) -> Reader:
        """For a source that varies by epoch."""
        return self.reader(spans, columns)

    def split(self, test_size: float, seed: int) -> "tuple[ListedSource, ListedSource] | None":
        """(train, test) that share no cell, from a source whose rows overlap and that can."""
        return None

    @property
    def fingerprint(self) -> str:  # type: ignore[override]
        return self.manifest.identity

    def chunks(self) -> list[Chunk]:
        manifest = self.manifest
        sizes = zip(manifest.rows.tolist(), manifest.nbytes.tolist(), strict=True)
        return [Chunk(key, n if manifest.exact else None, b) for key, (n, b) in enumerate(sizes)]

    def read(self, key: int, columns: list[str]) -> Iterator[Any]:
        return (rows_to_arrow(rows) for _, rows in self.reader([Span(key)], columns)(Tally()))

    @property
    def headline(self) -> str:
        return f"{self.label}  # {self.manifest.summary}"

    def count_hidden_by(self) -> str | None:
        """What keeps the number of its rows from being known without reading them."""
        return None if self.manifest.exact else self.label

    def with_each_part(self, change: Callable[[Any], Any]) -> Self:
        return self

    @property
    def selection_in_version_1(self) -> str:
        """`selection`, as states of version 1 spell it."""
        return self.selection

    @property
    def metadata(self) -> Mapping[str, object]:
        """The key-value pairs stored with the data."""
        return {}

    def checksum(self, chunks: Sequence[int]) -> str:
        """Text that changes if these chunks are written again with other contents or in another
        order, where `identity` might not. It is equal for a moved copy, and reads no rows.
        """
        return ""

    @property
    def revision(self) -> str:
        """Text that changes with any write that `identity` misses. A copy may have another."""
        return self.checksum([])

    def sorted_columns(self) -> list[str]:
        """The columns whose values are known, without reading rows, to go by the chunk."""
        return []

    def order_warning(self) -> str | None:
        """Why the storage order may not be the one that the user meant, with the remedy."""
        return None

    def remarks(self) -> list[str]:
        """What is odd or slow about how the data is stored, each with its remedy."""
        return []

    def null_counts(self) -> Mapping[str, int]:
        """Nulls per column, for the columns where that is known without reading rows."""
        return {}
