"""How an array's rows are cut into chunks.

Saved states count in chunks, so for given data these functions must never give another answer.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from feeds.formats.tiledb.coverage import Run
from feeds.order.arrays import Array

CHUNK_BYTES = 16 << 20
MAX_CHUNK_BYTES = 128 << 20  # tiles that hold more are read in parts, each decoding them again
MAX_CHUNK_ROWS = 1 << 19
MIN_CHUNKS = 16  # so that small arrays are shuffled and read in parallel too


class KeyRange(NamedTuple):
    """A chunk's rows."""

    first: Any  # coordinate of the first dimension
    last: Any
    rows: int

    def __repr__(self) -> str:
        """Identities are digests of this text, so it must never change."""
        return f"Chunk(first={self.first!r}, last={self.last!r}, rows={self.rows!r})"


class Tiling(NamedTuple):
    """Where an array's tiles begin on the first dimension."""

    origin: int
    tile: int


def chunk_rows(rows: int, row_bytes: int, tile: int) -> int:
    """The rows in a chunk: whole tiles, unless one is too large."""
    wanted = max(min(CHUNK_BYTES // row_bytes, MAX_CHUNK_ROWS, -(-rows // MIN_CHUNKS)), 1)
    if tile <= wanted:
        return min(-(-wanted // tile), max(CHUNK_BYTES * 9 // 8 // (tile * row_bytes), 1)) * tile
    if min(tile, rows) * row_bytes <= MAX_CHUNK_BYTES:
        return tile
    return -(-tile // -(-tile * row_bytes // MAX_CHUNK_BYTES))


def cut_runs(runs: Sequence[Run], tiling: Tiling, step: int) -> list[KeyRange]:
    """Chunks of `step` rows that end where tiles do, and never span a gap between runs."""
    band = max(step, tiling.tile)
    chunks = []
    for first, last in runs:
        while first <= last:
            inside = (first - tiling.origin) % band
            stop = min(first + step - inside % step, first + band - inside, last + 1)
            chunks.append(KeyRange(first, stop - 1, stop - first))
            first = stop
    return chunks


def split_heavy(chunks: list[KeyRange], load: "Load", row_bytes: int) -> list[KeyRange]:
    """The chunks, with those halved that hold far more than their share of a sparse array."""
    limit = max(4 * CHUNK_BYTES, 2 * row_bytes * max((c.rows for c in chunks), default=0))
    while True:
        heavy = load.of(chunks) > limit
        cut = [part for c, h in zip(chunks, heavy, strict=True) for part in _halves(c, bool(h))]
        if len(cut) == len(chunks):
            return chunks
        chunks = cut


class Load:
    """About how many bytes lie in a range of rows, if each tile's lie evenly over its rows."""

    def __init__(self, tiles: Sequence[tuple[Run, float]]) -> None:
        self._origin = min((first for (first, _), _ in tiles), default=0)
        starts, stops = self._offsets([run for run, _ in tiles])
        density = np.array([nbytes for _, nbytes in tiles], np.float64) / (stops - starts)
        self._borders, where = np.unique(np.concatenate([starts, stops, [0]]), return_inverse=True)
        slopes = np.cumsum(np.bincount(where, np.concatenate([density, -density, [0]])))
        self._before = np.concatenate([[0], np.cumsum(slopes[:-1] * np.diff(self._borders))])

    def of(self, chunks: Sequence[KeyRange]) -> Array:
        ends = self._offsets([(chunk.first, chunk.last) for chunk in chunks])
        starts, stops = np.interp(ends, self._borders, self._before)
        nbytes: Array = np.maximum(np.rint(stops - starts), 0).astype(np.int64)
        return nbytes

    def _offsets(self, runs: Sequence[Run]) -> Array:
        pairs = [(first - self._origin, last + 1 - self._origin) for first, last in runs]
        return np.array(pairs, np.float64).reshape(-1, 2).T


def rounded(nbytes: float) -> int:
    """The nearest power of two, so that an estimate from a sample rarely moves a border."""
    return 1 << round(math.log2(max(nbytes, 1)))


def _halves(chunk: KeyRange, wanted: bool) -> list[KeyRange]:
    if not wanted or chunk.rows < 2:
        return [chunk]
    borders = (chunk.first, chunk.first + chunk.rows // 2, chunk.last + 1)
    return [KeyRange(start, stop - 1, stop - start) for start, stop in pairwise(borders)]
