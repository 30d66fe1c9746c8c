"""Ways for tests to write small inputs and to read a feed to its end."""

import pyarrow as pa
import pyarrow.parquet as pq

from feeds.loader.loader import Loader


def plain(value):
    """Tensors and lists of tensors as nested lists."""
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def batches(loader):
    """One loop over the loader, with every column as nested lists."""
    return [{name: plain(values) for name, values in batch.items()} for batch in loader]


def rows(feed, column, **options):
    """One epoch of a column of a feed that has no `batch` yet, read without Ray."""
    with feed.batch(64).loader(local=True, **options) as loader:
        return [row for batch in loader for row in plain(batch[column])]


def local_ranks(feed, ranks, **options):
    """A loader for each rank, without Ray."""
    return feed.shards(ranks, local=True, **options)


def steps(loaders: list[Loader], column="id"):
    """One loop over all ranks in step: for each step, each rank's values."""
    return [[plain(batch[column]) for batch in step] for step in zip(*loaders, strict=True)]


def write_parts(folder, row_group_size=None, **columns):
    """Writes a file for each entry of the columns: x=[[0, 1], [2]] gives two files."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, parts in enumerate(zip(*columns.values(), strict=True)):
        table = pa.table(dict(zip(columns, parts, strict=True)))
        pq.write_table(table, folder / f"part-{number}.parquet", row_group_size=row_group_size)
    return folder
