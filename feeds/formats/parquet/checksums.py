"""A digest of samples of the files' bytes.

A footer holds sizes and statistics, which often stay the same when rows are written again in
another order. States hold this digest, so what it samples must never change.
"""

import hashlib
from collections.abc import Sequence

import numpy as np

from feeds.formats.parquet.catalog import Catalog
from feeds.formats.parquet.chunk_records import check_records
from feeds.formats.parquet.footer import FORMAT_ERRORS, BadFile, Footer, read_footers
from feeds.storage.ahead import read_ahead
from feeds.storage.base import Range
from feeds.storage.stores import Stores

HEADS, SAMPLES_A_CHUNK, SAMPLE_BYTES = 32, 8, 16 << 10


def checksum(catalog: Catalog, chunks: Sequence[int], stores: Stores) -> str:
    """Of the end of every file, the start of some, and places all over these chunks."""
    used = [catalog.files[number] for number in np.unique(catalog.chunks[:, 0])]
    digest = hashlib.sha256(np.array([entry.tail_checksum for entry in used], "<u4").tobytes())
    count = min(len(used), HEADS)
    heads = (used[step * len(used) // count].file for step in range(count))
    samples = [(file, 0, min(file.size, SAMPLE_BYTES)) for file in heads]
    places = catalog.chunks[list(chunks), :2].tolist()
    files = list(dict.fromkeys(catalog.files[file].file for file, _ in places))
    footers = dict(zip(files, read_footers(files, stores), strict=True))
    for number, group in places:
        if isinstance(footer := footers[catalog.files[number].file], BadFile):
            raise footer
        samples += [(footer.file, *some) for some in _spread(*_extent(footer, group))]
    for _, data in read_ahead(samples, lambda sample: stores[sample[0].path].fetch(*sample)):
        digest.update(data)
    return digest.hexdigest()[:12]


def _extent(footer: Footer, group: int) -> Range:
    """Where all columns of a row group lie, whichever of them the feed reads."""
    columns = list(range(footer.metadata.num_columns))
    try:
        check_records(footer.metadata, footer.file.size, columns)
        starts, stops = zip(*footer.group(group, columns).ranges, strict=True)
    except (BadFile, *FORMAT_ERRORS):  # some columns are encrypted or damaged
        return 0, footer.file.size
    return min(starts), max(stops)


def _spread(start: int, stop: int) -> list[Range]:
    if stop - start <= SAMPLES_A_CHUNK * SAMPLE_BYTES:
        return [(start, stop)]
    step = (stop - start - SAMPLE_BYTES) // (SAMPLES_A_CHUNK - 1)
    return [(start + n * step, start + n * step + SAMPLE_BYTES) for n in range(SAMPLES_A_CHUNK)]
