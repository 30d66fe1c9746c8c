"""How often each value occurs, added up over pieces and then over pools."""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

MIN_MERGED_ROWS = 1 << 18


class Counts:
    """Its memory follows the number of distinct values. Nulls are not counted."""

    def __init__(self) -> None:
        self._tables: list[pa.Table] = []
        self._merged_rows = self._new_rows = 0

    def count(self, values: pa.Array) -> None:
        found = pc.value_counts(values.drop_null())
        self._extend([pa.table({"value": found.field(0), "count": found.field(1)})])

    def add(self, other: "Counts") -> None:
        self._extend(other._tables)

    def merge(self) -> None:
        if len(self._tables) > 1:
            groups = pa.concat_tables(self._tables).group_by("value", use_threads=False)
            summed = groups.aggregate([("count", "sum")]).select(["value", "count_sum"])
            self._tables = [summed.rename_columns(["value", "count"])]
        self._merged_rows, self._new_rows = sum(map(len, self._tables)), 0

    def commonest(self, min_count: int, most: int | None) -> list[object]:
        """Most frequent first, and then by value, so that the order of the rows does not matter."""
        self.merge()
        if not self._tables:
            return []
        frequent = self._tables[0].filter(pc.field("count") >= min_count)
        ranked = frequent.sort_by([("count", "descending"), ("value", "ascending")])
        values: list[object] = ranked["value"].slice(0, most).to_pylist()
        return values

    def _extend(self, tables: Iterable[pa.Table]) -> None:
        for table in tables:
            self._tables.append(table)
            self._new_rows += len(table)
        if self._new_rows > max(self._merged_rows, MIN_MERGED_ROWS):
            self.merge()
