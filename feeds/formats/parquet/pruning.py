"""Which folders and row groups cannot hold a row that the filter keeps."""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from itertools import product

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.fs
import pyarrow.parquet as pq

from feeds.formats.parquet.chunk_records import statistics_of
from feeds.formats.parquet.file_schema import StoredLeaf
from feeds.formats.parquet.filters import RowFilter
from feeds.formats.parquet.footer import FORMAT_ERRORS, Footer
from feeds.formats.parquet.partitions import Values, typed

types = pa.types
MAX_CASES = 16

# What is known of a column in some rows: each of them meets one of these conditions.
Cases = list[pc.Expression]


def folder_cases(row_filter: RowFilter, values: Values, keys: Sequence[str]) -> list[Cases]:
    known = []
    for key in (key for key in keys if key in row_filter.paths):
        field, (value,) = pc.field(key), typed([values.get(key)], row_filter.kinds[key])
        known.append([field == value if value.is_valid else field.is_null()])
    return known


def group_cases(row_filter: RowFilter, footer: Footer, number: int) -> list[Cases]:
    group, known = footer.metadata.row_group(number), []
    for name, (path, *_) in row_filter.paths.items():
        leaf = footer.schema.leaves.get(name)
        if leaf and leaf.is_scalar and not types.is_float16(leaf.plain):
            try:
                stored = group.column(leaf.columns[0])
                statistics = statistics_of(footer.metadata, leaf.columns[0], stored)
                if statistics is not None and stored.physical_type != "INT96":
                    field, kind = pc.field(*path), row_filter.kinds[name]
                    known.append(_cases(field, statistics, group.num_rows, leaf, kind))
            except FORMAT_ERRORS:  # the statistics are of no use, but the rows may be fine
                continue
    return [cases for cases in known if cases]


def may_match(row_filter: RowFilter, places: Sequence[list[Cases]]) -> list[bool]:
    """For each place, whether the filter may be true given what is known of its columns.

    Nulls and NaN are cases of their own, because a minimum and a maximum say nothing of them.
    """
    import pyarrow.dataset as ds  # it loads pandas, which only a filter then pays for

    form, disk = ds.ParquetFileFormat(), pyarrow.fs.LocalFileSystem()
    fragments = []  # never opened: Arrow only weighs the filter against what each one guarantees
    for number, known in enumerate(places):
        used = sorted(known, key=len)
        while math.prod(map(len, used)) > MAX_CASES:
            used.pop()
        for case in product(*used):
            guarantee = reduce(operator.and_, case) if case else pc.scalar(True)
            fragments.append(form.make_fragment(str(number), disk, guarantee))
    schema = row_filter.table(row_filter.no_rows(), 0).schema
    dataset = ds.FileSystemDataset(fragments, schema, form, disk)
    try:
        possible = {int(one.path) for one in dataset.get_fragments(row_filter.expression)}
    except pa.ArrowException:
        return [True] * len(places)
    return [number in possible for number in range(len(places))]


def _cases(
    field: pc.Expression, statistics: pq.Statistics, rows: int, leaf: StoredLeaf, kind: pa.DataType
) -> Cases:
    if statistics.has_null_count and statistics.null_count == rows:
        return [field.is_null()]
    if not statistics.has_min_max:
        return []
    least, most = statistics.min, statistics.max
    if not least <= most:  # NaN
        return []
    if types.is_temporal(leaf.plain):
        if not (types.is_date32(leaf.plain) or types.is_timestamp(leaf.plain)):
            return []
        least, most = (
            _instant(raw, statistics, leaf) for raw in (statistics.min_raw, statistics.max_raw)
        )
    else:
        least, most = pa.scalar(least, leaf.plain), pa.scalar(most, leaf.plain)
    cases = [(field >= least.cast(kind)) & (field <= most.cast(kind))]
    if not statistics.has_null_count or statistics.null_count:
        cases.append(field.is_null())
    if types.is_floating(leaf.plain):
        cases.append(field == pa.scalar(math.nan, kind))
    return cases


def _instant(raw: int, statistics: pq.Statistics, leaf: StoredLeaf) -> pa.Scalar:
    if types.is_date32(leaf.plain):
        return pa.scalar(raw, pa.date32())
    stored = statistics.logical_type.to_json()
    unit = "ms" if "milli" in stored else "us" if "micro" in stored else "ns"
    return pa.scalar(raw, pa.timestamp(unit, getattr(leaf.plain, "tz", None)))
