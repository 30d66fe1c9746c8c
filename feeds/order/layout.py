"""How large windows, pools and calls are by default."""

import math
from dataclasses import dataclass

from feeds.order.arrays import Array

# Defaults only: a state records what they resolved to, so tuning them breaks no checkpoint.
WINDOW_CHUNKS = 256
MIN_WINDOW_BYTES = 64 << 20
MAX_WINDOW_BYTES = 2 << 30
GROWING_WINDOW_BYTES = 256 << 20  # where a function before the shuffle may make rows larger
CLUSTER_BYTES = 1 << 40  # such data gets twice those, as every rank asks its dealer for each window
MIN_CHUNKS = 4

POOL_BYTES = 64 << 20
POOL_ROWS = 1_000_000  # a task with fewer narrow ones is mostly Ray's overhead
LONE_POOL_ROWS = 500_000  # where a window is one pool
SPLIT_BYTES = 32 << 20
MAX_POOL_BYTES = 512 << 20
FEW_POOLS = 8  # past these, quick pools double in size, as a task costs Ray tens of milliseconds
MAX_POOLS = 32  # in a window, unless they would pass MAX_POOL_BYTES
POOLS_BEFORE_GROWING = 4096  # large data goes to many ranks, whose dealer needs long tasks
ORDERED_BYTES = 32 << 20
PARALLEL_POOLS = 16  # so that a slow function runs in parallel on small data too
MIN_PARALLEL_ROWS = 256
READ_AGAIN_BYTES = 256 << 20

HUGE_CHUNK_BYTES = 256 << 20
SECTION_BYTES = 128 << 20

CALL_BYTES = 4 << 20
MAX_CALL_ROWS = 16_384
SLICES = 256
MIN_SLICE_ROWS, MAX_SLICE_ROWS = 128, 4096
MIXED_SLICE_ROWS = 512  # whatever the size of the data, as a mix's first step waits for one a feed

ORDER = 2  # the algorithm of new runs


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The resolved defaults that shape the order."""

    window_rows: int  # stored rows in a window, before rounding to chunks
    pools: int = 1  # in a window
    section_rows: int = 0  # a pool with a huge chunk goes through the stages in such parts
    call_rows: int  # the most rows in one call of a user's function
    slice_rows: int  # the most rows in a slice, unless a stage needs its neighbours
    order: int = ORDER  # in order 1 a window is one pool, which goes through all stages at once
    parts: tuple["Layout", ...] = ()  # those of the feeds in a mix
    is_dry: bool = False  # for a read that only finds cursors: the same order, with no columns


@dataclass(frozen=True)
class Sizes:
    """What the defaults go by: a source's chunks, and the widest row that the stages make."""

    rows: Array  # (chunks,)
    nbytes: Array  # (chunks,)
    widest_row: int
    share: float | None = None  # of a mix, and so of the memory for windows

    @property
    def total_rows(self) -> int:
        return max(int(self.rows.sum()), 1)

    @property
    def total_bytes(self) -> int:
        return max(int(self.nbytes.sum()), 1)

    @property
    def row_bytes(self) -> int:
        return max(self.total_bytes // self.total_rows, 1)

    @property
    def chunks(self) -> int:
        return max(len(self.rows), 1)

    @property
    def growth(self) -> int:
        """How many times their least size the pools of this much data are."""
        wanted = self.total_bytes // (POOLS_BEFORE_GROWING * POOL_BYTES)
        return max(min(wanted, MAX_POOL_BYTES // POOL_BYTES), 1)

    def rows_within(self, nbytes: int) -> int:
        """A window that cuts the data into the fewest equal ones of at most this size."""
        return self._rows_of_windows(-(-self.total_bytes // nbytes))

    def default_window(self, *, may_grow: bool) -> int:
        most_bytes = GROWING_WINDOW_BYTES if may_grow else MAX_WINDOW_BYTES
        most_bytes *= 2 if self.total_bytes >= CLUSTER_BYTES else 1
        wanted = max(WINDOW_CHUNKS * self.total_bytes // self.chunks, MIN_WINDOW_BYTES)
        windows = self.total_bytes // self.part_of(wanted)
        return min(self._rows_of_windows(windows), self.rows_within(self.part_of(most_bytes)))

    def part_of(self, amount: int) -> int:
        return math.ceil(amount * (self.share or 1))

    def one_pool(self) -> int:
        return max(min(POOL_BYTES // self.row_bytes, LONE_POOL_ROWS), 1)

    def has_huge_chunk(self) -> bool:
        return int(self.nbytes.max(initial=0)) > HUGE_CHUNK_BYTES

    def _rows_of_windows(self, windows: int) -> int:
        return max(max(self.chunks // max(windows, 1), 1) * self.total_rows // self.chunks, 1)


def ordered_layout(sizes: Sizes, *, is_costly: bool) -> Layout:
    """A task that only reads is over in a moment, so it gets more, to be worth its scheduling."""
    is_quick = not is_costly and sizes.total_bytes > 2 * POOL_BYTES
    most, pools = (POOL_BYTES, 4) if is_quick else (ORDERED_BYTES, PARALLEL_POOLS)
    spread = max(sizes.total_rows // pools, MIN_PARALLEL_ROWS)
    rows = max(min(sizes.part_of(sizes.growth * most) // sizes.row_bytes, spread), 1)
    return _layout(sizes, rows, 1, rows if sizes.has_huge_chunk() else 0)


def shuffled_layout(
    sizes: Sizes, window: int, *, is_given: bool, is_one_pool: bool, is_costly: bool
) -> Layout:
    """For a window of that many rows. `is_costly` says that a function comes before the shuffle."""
    chunk_bytes = -(-sizes.total_rows // sizes.chunks) * sizes.row_bytes
    fewest = min(
        MIN_CHUNKS if is_given else sizes.part_of(MIN_CHUNKS), MAX_POOL_BYTES // chunk_bytes
    )
    least = fewest * sizes.total_rows // sizes.chunks
    rows = max(window, least)
    if sizes.has_huge_chunk() and (is_one_pool or window < 2 * int(sizes.rows.max())):
        return _layout(sizes, rows, 1, window)
    held = min(rows, sizes.total_rows)
    nbytes = held * sizes.row_bytes
    pools = max(-(-nbytes // POOL_BYTES), -(-held // POOL_ROWS))
    pools = min(pools // sizes.growth, pools if is_costly else max(pools // 2, FEW_POOLS))
    if held == sizes.total_rows and nbytes >= SPLIT_BYTES and not sizes.share:
        pools = max(pools, 2)  # no other window of the epoch is there for a second core
    chunks = -(-held * sizes.chunks // sizes.total_rows)
    pools += -pools % (2 if pools > 2 else 1)  # so that no core idles while the last is read
    pools = min(max(min(pools, MAX_POOLS), -(-nbytes // MAX_POOL_BYTES), 1), chunks)
    if is_costly:  # with more pools than chunks, several read the same chunk, for a part each
        affordable = chunks * max(READ_AGAIN_BYTES // max(nbytes, 1), 1)
        pools = max(pools, min(held // MIN_PARALLEL_ROWS, PARALLEL_POOLS, affordable))
    return _layout(sizes, rows, 1 if is_one_pool else pools, 0)


def mixed_layout(parts: tuple[Layout, ...], rows: int, widest_row: int) -> Layout:
    calls = min(_call_rows(widest_row), *(part.call_rows for part in parts))
    return Layout(
        window_rows=sum(part.window_rows for part in parts),
        call_rows=calls,
        slice_rows=min(_slice_rows(rows), calls),
        parts=parts,
    )


def packed_slice_rows(call_rows: int, length: int, row_bytes: int) -> int:
    """Enough stored rows to fill many of that length, as a slice's last is partly padding.

    Unlike the defaults, a state does not record it: order 2 relies on these numbers.
    """
    filling = min(128 * length * 4 // row_bytes, 1 << 16)  # 128 rows, at 4 stored bytes a token
    return max(min(call_rows, 4096), 1 << filling.bit_length() >> 1)


def _layout(sizes: Sizes, rows: int, pools: int, section: int) -> Layout:
    calls = _call_rows(max(sizes.row_bytes, sizes.widest_row))
    return Layout(
        window_rows=rows,
        pools=pools,
        section_rows=section and max(section, SECTION_BYTES // sizes.row_bytes),
        call_rows=calls,
        slice_rows=min(MIXED_SLICE_ROWS if sizes.share else _slice_rows(sizes.total_rows), calls),
    )


def _slice_rows(rows: int) -> int:
    return min(1 << max(rows // SLICES, MIN_SLICE_ROWS).bit_length() - 1, MAX_SLICE_ROWS)


def _call_rows(row_bytes: int) -> int:
    return max(min(CALL_BYTES // max(row_bytes, 1), MAX_CALL_ROWS), 1)
