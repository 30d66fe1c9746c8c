"""Which columns go by the row group, judged from a sample of the footers' statistics."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feeds.formats.parquet.chunk_records import statistics_of
from feeds.formats.parquet.footer import FORMAT_ERRORS, Footer
from feeds.formats.parquet.partitions import Values

SAMPLED_GROUPS, SAMPLED_RECORDS = 128, 4096
FEWEST_GROUPS = 16
FEWEST_ROWS = 4  # the ranges of smaller groups are apart by chance
APART = 0.1  # the share of pairs of groups whose ranges must not meet


class ValueRange(NamedTuple):
    least: Any
    most: Any
    rows: int


class RangeSample:
    """The least and greatest values in row groups spread over the files. Its cost is bounded."""

    def __init__(self, files: int) -> None:
        self._files, self._seen = files, 0
        self._ranges: defaultdict[tuple[str, pa.DataType], list[ValueRange]] = defaultdict(list)

    def add(self, footer: Footer, groups: Sequence[int], names: Sequence[str]) -> None:
        """`check_records` must have passed for these columns, which hold one value a row."""
        wanted = min(max(SAMPLED_RECORDS // max(len(names), 1), FEWEST_GROUPS), SAMPLED_GROUPS)
        # Steps of the golden ratio fall in with no period that the data may have.
        share, place = wanted / self._files, self._seen * 0.6180339887 % 1
        self._seen += 1
        count = min(int(share) + (place < share % 1), len(groups))
        for step in range(count):
            group = footer.metadata.row_group(groups[int((step + place) * len(groups) / count)])
            for name in names if group.num_rows >= FEWEST_ROWS else ():
                leaf = footer.schema.leaves[name]
                try:
                    index = leaf.columns[0]
                    found = statistics_of(footer.metadata, index, group.column(index))
                    if found and found.has_min_max and found.min_raw <= found.max_raw:
                        ends = ValueRange(found.min_raw, found.max_raw, group.num_rows)
                        self._ranges[name, leaf.plain].append(ends)
                except FORMAT_ERRORS:
                    continue

    def sorted_columns(self, partitions: Iterable[Values], keys: Collection[str]) -> list[str]:
        """With the folders' keys that vary. Those most like a label come first."""
        seen: defaultdict[str, set[object]] = defaultdict(set)
        for values in partitions:
            for key, value in values.items():
                seen[key].add(value)
        distinct: dict[str, float] = {
            k: len(v) for k, v in seen.items() if k in keys and len(v) > 1
        }
        for (name, kind), ranges in self._ranges.items():
            is_comparable = len({type(one.least) for one in ranges}) == 1
            if is_comparable and _are_apart(ranges) and not _counts_rows(ranges, kind):
                distinct.setdefault(name, _distinct_values(ranges))
        return sorted(distinct, key=distinct.__getitem__)


def _are_apart(ranges: list[ValueRange]) -> bool:
    ends = sorted({end for one in ranges for end in one[:2]})
    rank: Mapping[Any, int] = {end: place for place, end in enumerate(ends)}
    least, most = np.array([(rank[one.least], rank[one.most]) for one in ranges]).T
    pairs = len(ranges) * (len(ranges) - 1) / 2
    return bool(pairs and (most[:, None] < least).sum() >= APART * pairs)


def _counts_rows(ranges: list[ValueRange], kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) and all(r.most - r.least + 1 == r.rows for r in ranges)


def _distinct_values(ranges: list[ValueRange]) -> float:
    """An estimate; infinite where no value is seen to repeat."""
    if isinstance(ranges[0].least, int) and all(r.most - r.least < r.rows - 1 for r in ranges):
        return int(max(r.most for r in ranges) - min(r.least for r in ranges)) + 1
    ends = len({end for one in ranges for end in one[:2]})
    return ends if ends < 2 * len(ranges) else math.inf
