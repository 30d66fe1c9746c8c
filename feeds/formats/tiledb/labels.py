"""A table from another format, held in memory and set beside the rows of TileDB arrays."""

import warnings
from collections.abc import Collection, Sequence

import numpy as np

from feeds.columns.arrow import column_to_arrow
from feeds.columns.base import Dense
from feeds.columns.fields import nulls_of
from feeds.columns.rows import Rows, concat_rows
from feeds.core.errors import DataError, FeedWarning
from feeds.core.schema import Field
from feeds.core.tally import Tally
from feeds.formats.source import ListedSource, Span
from feeds.formats.tiledb.selection import CALL, coordinates, looked_up
from feeds.order.arrays import Array

MAX_BYTES = 4 << 30
SOMA_NAMES = {"soma_dim_0": "soma_joinid"}  # of a matrix's rows, and of their ids in a table


class Labels:
    """They go by the column that is named as the first dimension, or else by position."""

    def __init__(self, source: ListedSource, dimensions: Collection[str]) -> None:
        self._source, self.label = source, source.label
        self._dimension = next(iter(dimensions))
        names = [*dimensions, *(SOMA_NAMES[name] for name in dimensions if name in SOMA_NAMES)]
        self._key = next((name for name in names if name in source.schema), None)
        self.schema = {name: field for name, field in source.schema.items() if name != self._key}
        self.identity = source.manifest.identity
        if (nbytes := int(source.manifest.nbytes.sum())) > MAX_BYTES:
            raise DataError(
                f"{CALL} holds {self.label} in memory, but it takes {nbytes:,} bytes, and the "
                "limit is 4 GiB. Open it with fewer columns=, or copy it with write_tiledb."
            )

    def beside(self, keys: Array, chosen: Array, key: Field, columns: Sequence[str]) -> Rows:
        """A row for each of `keys[chosen]`. `keys` are the coordinates of all the arrays' rows."""
        if self._key is None:
            return self._by_position(keys, columns).take(chosen)
        rows = self._read([self._key, *columns])
        subject = f"column {self._key!r} of {self.label}"
        own = coordinates(column_to_arrow(rows[self._key], "typed"), key, subject)
        known, firsts, copies = np.unique(own, return_index=True, return_counts=True)
        places, has_label = looked_up(keys[chosen], known)
        repeated, unlabelled = known[copies > 1], keys[chosen[~has_label]]
        faults = {
            "has {} more than once. Keep one row for each.": repeated,
            "has {}, which the arrays lack. If a sparse matrix starts or ends with empty rows, "
            "give its shape=.": known[~looked_up(known, keys)[1]],
            "lacks {}. To read only the labelled rows, pass that column as rows=.": unlabelled,
        }
        for fault, values in faults.items():
            if len(values):
                which = f"{len(values):,} coordinate(s), such as {values[:3].tolist()}"
                raise DataError(f"{CALL}: {subject} {fault.format(which)}")
        return rows.only(columns).take(firsts[places])

    def _by_position(self, keys: Array, columns: Sequence[str]) -> Rows:
        whole = [n for n, field in self.schema.items() if "int" in field.dtype and not field.shape]
        rows = self._read([*columns, *whole])
        if len(rows) != len(keys):
            raise DataError(
                f"{CALL}: {self.label} has {len(rows):,} rows, and the arrays have {len(keys):,}. "
                f"Give it a column {self._dimension!r} with each row's coordinate; if a sparse "
                "matrix starts or ends with empty rows, give its shape=."
            )
        for name in whole:
            values = rows[name].array() if isinstance(rows[name], Dense) else keys
            if not np.array_equal(values, keys) and np.array_equal(np.sort(values), keys):
                warnings.warn(
                    f"{CALL}: the rows of {self.label} are set beside the arrays' by position, but "
                    f"its column {name!r} holds their coordinates in another order. To go by that "
                    f"column, name it {self._dimension!r}.",
                    FeedWarning,
                    stacklevel=7,
                )
        return rows.only(columns)

    def _read(self, columns: Sequence[str]) -> Rows:
        source, names, tally = self._source, list(dict.fromkeys(columns)), Tally()
        spans = [Span(chunk) for chunk in range(len(source.manifest.rows))]
        parts = [rows for _, rows in source.reader(spans, names)(tally)]
        for said in tally.warnings.values():
            warnings.warn(said, FeedWarning, stacklevel=7)
        return concat_rows(parts or [Rows({n: nulls_of(source.schema[n], 0) for n in names}, 0)])
