"""Safe ways into a footer's records of column chunks.

pyarrow aborts the process when Python asks it for a record that is damaged or encrypted. Its reader
raises an error for the same record, so the reader is made to look at them first.
"""

import mmap
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq


def check_records(metadata: pq.FileMetaData, size: int, columns: list[int]) -> None:
    """Raises pyarrow's error if these columns' records are unsafe in a row group that has rows."""
    groups = [n for n in range(metadata.num_row_groups) if metadata.row_group(n).num_rows]
    if not groups or not columns:
        return
    # It plans every read, and then fails at the first: the source has the size, but is closed.
    hollow = pa.BufferReader(mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ))
    reader = pq.ParquetReader()
    reader.open(hollow, metadata=metadata, pre_buffer=True)
    hollow.close()
    try:
        reader.read_row_groups(groups, columns, use_threads=False)
    except (pa.ArrowException, OSError) as error:
        if "closed BufferReader" not in str(error):
            raise


def statistics_of(metadata: pq.FileMetaData, index: int, record: pq.ColumnChunkMetaData) -> Any:
    """The statistics in a checked record of column `index`, or None."""
    is_sound = record.physical_type == metadata.schema.column(index).physical_type
    return record.statistics if is_sound else None


def null_count(metadata: pq.FileMetaData, index: int, *, all_or_none: bool = False) -> int | None:
    """The nulls in a checked column, if its statistics tell. `all_or_none` stops at a value."""
    total = 0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        if group.num_rows:
            statistics = statistics_of(metadata, index, group.column(index))
            if statistics is None or not statistics.has_null_count:
                return None
            if all_or_none and statistics.null_count < group.num_rows:
                return None
            total += statistics.null_count
    return total
