"""What is worked out once for all files with one schema and the same folder keys."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow.compute as pc

from feeds.core.errors import FeedError
from feeds.formats.parquet import pruning
from feeds.formats.parquet.chunk_records import null_count
from feeds.formats.parquet.columns import FileExample, is_chosen, unite
from feeds.formats.parquet.filters import bind, filtered_columns
from feeds.formats.parquet.footer import Footer
from feeds.formats.parquet.partitions import Partitions, Values
from feeds.order.arrays import Array


class FileFamily:
    def __init__(
        self,
        footer: Footer,
        partitions: Partitions,
        chosen: Sequence[str] | None,
        expression: pc.Expression | None,
    ) -> None:
        schema, path = footer.schema, footer.file.path
        self._keys = [key for key in partitions.types if key not in schema.leaves]
        self._filter = None
        if expression is not None:
            columns = unite([FileExample(schema, partitions.types, path)])
            with suppress(FeedError):  # it may name a column that only other files have
                self._filter = bind(expression, columns, partitions.other_type)
        filtered = [] if expression is None else list(filtered_columns(expression))
        read = {
            name: leaf
            for name, leaf in schema.leaves.items()
            if leaf.plain is not None
            and (is_chosen(name, leaf.path, chosen) or is_chosen(name, leaf.path, filtered))
        }
        self.read_columns = sorted({index for leaf in read.values() for index in leaf.columns})
        self.fetched_columns = schema.columns_for(read)
        self.scalars = [n for n, leaf in read.items() if leaf.is_scalar]
        keys = {key: partitions.types[key] for key in partitions.values[path]}
        self.example = FileExample(schema, keys, path, False, frozenset(self.scalars))

    def add(self, footer: Footer) -> None:
        """Notes where the file has values. `check_records` must have passed."""
        example, leaves = self.example, footer.schema.leaves
        if (rows := footer.metadata.num_rows) and (example.all_null or not example.has_rows):
            all_null = (
                name
                for name in example.all_null
                if null_count(footer.metadata, leaves[name].columns[0], all_or_none=True) == rows
            )
            path = example.path if example.has_rows else footer.file.path
            self.example = example._replace(path=path, has_rows=True, all_null=frozenset(all_null))

    def may_match(self, footer: Footer, partition: Values, groups: list[int]) -> Array:
        if self._filter is None:
            return np.ones(len(groups), bool)
        known = pruning.folder_cases(self._filter, partition, self._keys)
        places = [known + pruning.group_cases(self._filter, footer, n) for n in groups]
        return np.array(pruning.may_match(self._filter, places), bool)
