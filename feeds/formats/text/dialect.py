"""The contract of a text format."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow as pa

Data = bytes | memoryview  # a chunk is parsed where it was read to, without a copy
Kinds = dict[str, pa.DataType]  # of columns, by name
Header = tuple[str, ...] | None  # a file's column names; None for the block that starts the file


@dataclass(frozen=True, kw_only=True)
class Dialect(ABC):
    """Parses blocks of whole records. For bad text, its methods raise ArrowInvalid."""

    call: str
    endings: tuple[str, ...]  # of its files in a folder; the first that occurs counts
    columns: tuple[str, ...] | None
    types: Mapping[str, pa.DataType]
    encoding: str
    compression: str | None
    records_span_lines: bool = False

    def whole_records(self, block: bytes) -> int:
        """Where the last record ends that has its line end."""
        return block.rfind(b"\n") + 1

    def header(self, first_block: Data) -> Header:
        return ()

    @abstractmethod
    def infer(self, block: Data, header: Header) -> pa.Table:
        """In the types that this block suggests, or that `types` gives."""

    @abstractmethod
    def unite(self, a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
        """The type in which to parse a column that two blocks suggest these types for."""

    @abstractmethod
    def parse(self, block: Data, header: Header, kinds: Kinds, *, are_all: bool) -> pa.Table:
        """These columns, with nulls where they are absent. With `are_all`, others are refused."""

    @abstractmethod
    def remedy(self, failure: str) -> str:
        """What to do about the parser's error."""
