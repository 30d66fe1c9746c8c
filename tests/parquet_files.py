"""Ways for tests to write Parquet files, and to read them below the loader."""

import pyarrow as pa
import pyarrow.parquet as pq

from feeds.columns.arrow import rows_to_arrow
from feeds.core.tally import Tally
from feeds.formats.source import Span


def parquet_bytes(columns, **options):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink, **options)
    return sink.getvalue().to_pybytes()


def write(path, columns, **options):
    """Writes a table, a dict of columns or plain bytes, making the folders above it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(columns if isinstance(columns, bytes) else parquet_bytes(columns, **options))
    return path


def source_of(feed):
    return feed._recipe.source


def pieces(feed, spans=None, columns=None, tally=None):
    """What the source's reader yields: by default for all chunks and columns."""
    source = source_of(feed)
    spans = spans or [Span(chunk) for chunk in range(len(source.manifest.rows))]
    names = list(source.schema) if columns is None else columns
    return source.reader(spans, names)(tally or Tally())


def stored(feed, columns=None):
    """Every column's values as lists, with integer nulls as None."""
    tables = [rows_to_arrow(rows) for _, rows in pieces(feed, columns=columns)]
    return pa.concat_tables(tables).to_pydict() if tables else {}


def epoch(feed, column="id"):
    """One epoch's values of a column, and the loader's stats."""
    with feed.batch(4096).loader(local=True) as loader:
        values = [value for batch in loader for value in batch[column].tolist()]
        return values, loader.stats()


def ids(feed):
    return stored(feed, ["id"]).get("id", [])
