"""Opening: the columns and the rows of text files, from all of their text or from a sample."""

import os
import zlib
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feeds.core.errors import DataError
from feeds.core.warning import warn
from feeds.formats.parquet.columns import type_name
from feeds.formats.text.blocks import Blocks, TextChunk
from feeds.formats.text.dialect import Dialect, Kinds
from feeds.order.arrays import Array

# States count in chunks of estimated rows, so these must never change.
WHOLE_BYTES = 256 << 20  # up to this, all the text is parsed
SAMPLED_CHUNKS = 32
PACKING = 4  # a guess at how much longer text is than its compressed file
MAX_THREADS = 8


@dataclass
class _Seen:
    kinds: list[tuple[str, pa.DataType]] = field(default_factory=list)
    rounded: set[str] = field(default_factory=set)
    values: Counter[str] = field(default_factory=Counter)  # that are not null, by column
    rows: int = 0
    text_bytes: int = 0
    nbytes: int = 0  # as Arrow holds the chosen columns
    checksum: int = 0


@dataclass(frozen=True)
class TextFindings:
    kinds: Kinds
    is_whole: bool
    rows: Array  # (chunks,); estimates unless `is_whole`
    nbytes: Array  # (chunks,)
    checksums: list[int]  # of the text that was seen
    nulls: dict[str, int]  # in the text that was seen


def survey(blocks: Blocks, chunks: Sequence[TextChunk]) -> TextFindings:
    sizes = np.array(
        [(c.stop - c.start) * (PACKING if blocks.codec(c.file) else 1) for c in chunks]
    )
    is_whole = bool(sizes.sum() <= WHOLE_BYTES)
    count = len(chunks) if is_whole else min(len(chunks), SAMPLED_CHUNKS)
    sample = [chunks[step * (len(chunks) - 1) // max(count - 1, 1)] for step in range(count)]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS)) as threads:
        seen = list(threads.map(partial(_look, blocks, None if is_whole else 1), sample))
    rows, nbytes = np.array([(one.rows, one.nbytes) for one in seen], np.int64).T
    if not is_whole:
        scale = sizes / max(sum(one.text_bytes for one in seen), 1)
        rows, nbytes = (np.ceil(scale * max(n.sum(), 1)).astype(np.int64) for n in (rows, nbytes))
    kinds = _united(blocks.dialect, sample, seen)
    for name in sorted(set().union(*(one.rounded for one in seen))):
        if pa.types.is_floating(kinds[name]):
            warn(
                f"Column {name!r} is read as float64, which may round its whole numbers of 16 "
                'digits or more. Choose its type with types=, such as "uint64" or "string".'
            )
    total = sum(one.rows for one in seen)
    nulls = {name: total - sum(one.values[name] for one in seen) for name in kinds}
    return TextFindings(kinds, is_whole, rows, nbytes, [one.checksum for one in seen], nulls)


def _look(blocks: Blocks, most: int | None, chunk: TextChunk) -> _Seen:
    seen, dialect = _Seen(), blocks.dialect
    for block in islice(blocks.start(chunk), most):
        table = blocks.parsed(block, dialect.infer)
        seen.rows, seen.text_bytes = seen.rows + len(table), seen.text_bytes + len(block.data)
        seen.checksum = zlib.crc32(block.data, seen.checksum)
        for name, values in zip(table.column_names, table.columns, strict=True):
            seen.kinds.append((name, values.type))
            seen.values[name] += len(values) - values.null_count
            if _is_chosen(name, dialect):
                seen.nbytes += values.nbytes
                if name not in dialect.types and _may_round(values):
                    seen.rounded.add(name)
    return seen


def _is_chosen(name: str, dialect: Dialect) -> bool:
    chosen = dialect.columns
    return chosen is None or any(f"{one}.".startswith(f"{name}.") for one in chosen)


def _may_round(values: pa.ChunkedArray) -> bool:
    if values.type not in (pa.float64(), pa.int64()):
        return False
    return any(2**53 <= abs(end or 0) < 1e40 for end in pc.min_max(values).as_py().values())


def _united(dialect: Dialect, chunks: Sequence[TextChunk], seen: Sequence[_Seen]) -> Kinds:
    kinds: Kinds = {}
    for chunk, one in zip(chunks, seen, strict=True):
        for name, kind in dict.fromkeys(one.kinds):
            common = dialect.types.get(name, dialect.unite(kinds.get(name, kind), kind))
            if common is not None:
                kinds[name] = common
            elif _is_chosen(name, dialect):
                raise DataError(
                    f"column {name!r} is {type_name(kind)} in {chunk.file.path}, and "
                    f"{type_name(kinds[name])} in the text before. Mend that, or leave it out "
                    "with columns=."
                )
    return kinds
