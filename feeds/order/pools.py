"""Which chunks are read together."""

from dataclasses import dataclass

import numpy as np

from feeds.order.arrays import Array, offsets_of
from feeds.order.seeds import Purpose, permutation

# Defaults only: a state records what they resolved to, so tuning them breaks no checkpoint.
SHUFFLE_BYTES = 64 << 20
ORDERED_BYTES = 32 << 20
MAX_POOL_BYTES = 512 << 20
HUGE_CHUNK_BYTES = 256 << 20
SECTION_BYTES = 128 << 20
CALL_BYTES = 4 << 20
MAX_WINDOW_ROWS = 500_000
MAX_CALL_ROWS = 16_384
MIN_CHUNKS = 4
MIN_ORDERED_POOLS = 16  # so that a slow function runs in parallel on small data too
MIN_ORDERED_ROWS = 256


@dataclass(frozen=True)
class Layout:
    """The resolved defaults that shape the order."""

    pool_rows: int  # stored rows in a pool, before rounding to chunks
    section_rows: int  # a pool with a huge chunk goes through the stages in such parts; 0 for never
    call_rows: int  # the most rows in one call of a user's function
    parts: tuple["Layout", ...] = ()  # those of the feeds in a mix


def default_layout(
    rows: Array, nbytes: Array, *, shuffled: bool, window: int | None, widest_row: int
) -> Layout:
    """The layout for chunks of these sizes. `widest_row` is the bytes that stages make of a row."""
    total = max(int(rows.sum()), 1)
    row_bytes = max(int(nbytes.sum()) // total, 1)
    chunk_rows = -(-total // max(len(rows), 1))
    if shuffled:
        window = window or max(min(SHUFFLE_BYTES // row_bytes, MAX_WINDOW_ROWS), 1)
        fitting = MAX_POOL_BYTES // (chunk_rows * row_bytes)
        pool_rows = max(window, min(MIN_CHUNKS, fitting) * total // max(len(rows), 1))
    else:
        spread = max(total // MIN_ORDERED_POOLS, MIN_ORDERED_ROWS)
        window = pool_rows = max(min(ORDERED_BYTES // row_bytes, spread), 1)
    is_huge = bool(len(nbytes)) and int(nbytes.max()) > HUGE_CHUNK_BYTES
    section_rows = max(window, SECTION_BYTES // row_bytes, 1) if is_huge else 0
    return Layout(pool_rows, section_rows, call_rows(max(row_bytes, widest_row)))


def call_rows(row_bytes: int) -> int:
    return max(min(CALL_BYTES // max(row_bytes, 1), MAX_CALL_ROWS), 1)


@dataclass(frozen=True, eq=False)
class Pools:
    """Pool p is `chunks[bounds[p]:bounds[p + 1]]`. There is always one, if only an empty one."""

    chunks: Array
    bounds: Array

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, pool: int) -> list[int]:
        chunks: list[int] = self.chunks[self.bounds[pool] : self.bounds[pool + 1]].tolist()
        return chunks

    def sums(self, per_chunk: Array) -> Array:
        """A figure for each chunk, added up by pool."""
        return np.diff(offsets_of(per_chunk[self.chunks])[self.bounds])


def ordered_pools(rows: Array, pool_rows: int) -> Pools:
    """Runs of consecutive chunks, cut at the first border past each multiple of `pool_rows`."""
    firsts = np.flatnonzero(np.diff((np.cumsum(rows) - rows) // pool_rows)) + 1
    return Pools(np.arange(len(rows)), np.concatenate([[0], firsts, [len(rows)]]))


def spread_pools(rows: Array, pool_rows: int, seed: int, epoch: int) -> Pools:
    """Pools that each hold one random chunk from every stratum of consecutive chunks."""
    chunks = len(rows)
    per_pool = max(-(-pool_rows * chunks // max(int(rows.sum()), 1)), 1)
    pools = max(chunks // per_pool, 1)
    strata = -(-chunks // pools)
    ranks = permutation(strata * pools, seed, Purpose.POOLS, epoch).reshape(strata, pools)
    grid = (np.argsort(ranks, axis=1) + np.arange(strata)[:, None] * pools).T  # (pools, strata)
    exists = grid < chunks  # the last stratum may be short
    return Pools(grid[exists], offsets_of(exists.sum(axis=1)))
