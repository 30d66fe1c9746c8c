"""INT96 times, which are read in microseconds so that the years 1 to 9999 fit."""

from collections.abc import Sequence

import pyarrow as pa

from feeds.core.tally import Tally
from feeds.formats.parquet.footer import Footer, open_reader
from feeds.order.arrays import Array
from feeds.storage.base import Opened

SAMPLED_ROWS = 256


def warn_of_nanoseconds(
    footer: Footer, opened: Opened, group: int, columns: Sequence[int], tally: Tally
) -> None:
    """Reads the row group's first times in both units, and warns if they differ."""
    for column in (column for column in footer.fine_times if column in columns):
        coarse, fine = (_first_times(footer, opened, group, column, unit) for unit in ("us", "ns"))
        if (coarse * 1000 != fine).any():  # both sides wrap around alike
            name = footer.schema.times[column]
            tally.warn(
                f"nanoseconds in {name}",
                f"Column {name!r} in {footer.file.path} holds INT96 times with nanoseconds, which "
                "are cut to microseconds. To keep them, rewrite the file with pyarrow: "
                "pq.write_table(pq.read_table(old), new).",
            )


def _first_times(footer: Footer, opened: Opened, group: int, column: int, unit: str) -> Array:
    reader = open_reader(opened.source(), unit, metadata=footer.metadata)
    values = next(reader.iter_batches(SAMPLED_ROWS, [group], [column], use_threads=False))[0]
    while values.type.num_fields:
        values = values.field(0) if pa.types.is_struct(values.type) else values.flatten()
    times: Array = values.drop_null().view(pa.int64()).to_numpy()
    return times
