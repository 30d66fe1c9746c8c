"""Who gets which rows, and where steps end.

A unit is a row, or a whole batch under `bucket`. In turns, unit i of an epoch goes to rank i mod
`ranks`. In runs, each rank gets as many units of a step as in turns, but ones that lie together.
"""

import heapq
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from feeds.order.arrays import Array, offsets_of

Tail = Literal["keep", "drop", "pad"]

BLOCKS_PER_NODE = 4
FEW_BLOCKS = 32  # more than these cost the dealer too much


@dataclass(frozen=True)
class Batching:
    size: int | None = None
    global_size: int | None = None
    max_tokens: int | None = None
    bucket: str | tuple[str, ...] | None = None  # a tuple only of several
    tail: Tail = "keep"

    @property
    def bucket_columns(self) -> tuple[str, ...]:
        return (self.bucket,) if isinstance(self.bucket, str) else self.bucket or ()

    def units_per_step(self, ranks: int) -> int:
        return ranks if self.bucket else self.global_size or (self.size or 1) * ranks

    def __str__(self) -> str:
        given = {name: value for name, value in vars(self).items() if value not in (None, "keep")}
        return f"batch({', '.join(f'{name}={value!r}' for name, value in given.items())})"


@dataclass(frozen=True)
class Seating:
    """The ranks, of which each `width` neighbours are on one node.

    In turns, a round's unit j is in class j mod `ranks`, and each `width` classes share a block. A
    task can thus cut its rows into blocks without knowing how many units came before them.
    """

    ranks: int
    width: int
    calls_alone: bool = False  # whether a rank without Ray may call `map` on its own rows only

    @property
    def nodes(self) -> int:
        return -(-self.ranks // self.width)

    def ranks_beside(self, rank: int) -> tuple[int, int]:
        """The first rank of its node, and the first of the next."""
        first = rank - rank % self.width
        return first, min(first + self.width, self.ranks)

    def class_of(self, rank: int, units_before: int) -> int:
        return (rank - units_before) % self.ranks

    def units_of_block(self, units: int, block: int) -> Array:
        return np.flatnonzero(np.arange(units) % self.ranks // self.width == block)

    def stripes(self, pools: int) -> int:
        """Into how many blocks each pool of a merged round is cut, so that a node has a few."""
        blocks = max(self.nodes, min(BLOCKS_PER_NODE * self.nodes, FEW_BLOCKS))
        return 1 if self.nodes == 1 else -(-blocks // pools)


def places_in_runs(bounds: Array, rank: int, seating: Seating) -> tuple[Array, Array]:
    """The rank's units between consecutive `bounds`, and how many it has between each two.

    Each node gets one run of them, in which its ranks take turns.
    """
    ranks, (first, stop) = seating.ranks, seating.ranks_beside(rank)

    def of_ranks_below(limit: int) -> Array:
        below: Array = bounds // ranks * limit + np.minimum(bounds % ranks, limit)
        return below

    earlier = of_ranks_below(first)
    own, on_node = units_of_rank_before(bounds, rank, ranks), of_ranks_below(stop) - earlier
    counts = np.diff(own)
    run_starts = bounds[:-1] + np.diff(earlier)
    turns = np.arange(own[0], own[-1]) * (stop - first) + rank - first
    return turns + np.repeat(run_starts - on_node[:-1], counts), counts


def rows_by_block(taken: Array, places: Array) -> tuple[Array, Array]:
    """The block of each place, and its row there, when each step's rows are sorted by block.

    `taken` (steps + 1, blocks) has each block's rows before each step. Places count from its first.
    """
    starts = offsets_of(np.diff(taken, axis=0).ravel())
    runs = np.repeat(np.arange(len(starts) - 1), np.diff(np.searchsorted(places, starts)))
    return runs % taken.shape[1], places + (taken[:-1].ravel() - starts[:-1])[runs]


def units_of_rank_before(position: Any, rank: int, ranks: int) -> Any:
    return (position - rank + ranks - 1) // ranks


def units_held_back(step: int, ranks: int, tail: Tail) -> int:
    """The units that must follow a step before it is known not to be the epoch's last."""
    return {"keep": ranks, "drop": step, "pad": 1}[tail]


def steps_in_epoch(rows: int, step: int, ranks: int, tail: Tail) -> int:
    full, rest = divmod(rows, step)
    return full + (rest >= units_held_back(step, ranks, tail))


def split_batches(sizes: list[int], count: int) -> list[int]:
    """Cuts batches until there are `count`, as evenly as can be and in the same order."""
    pieces = [1] * len(sizes)
    largest = [(-float(size), index) for index, size in enumerate(sizes) if size > 1]
    heapq.heapify(largest)
    for _ in range(count - len(sizes)):
        _, index = heapq.heappop(largest)
        pieces[index] += 1
        if pieces[index] < sizes[index]:
            heapq.heappush(largest, (-sizes[index] / pieces[index], index))
    return [(size + k) // n for size, n in zip(sizes, pieces, strict=True) for k in range(n)]


def last_bucket_steps(
    before: list[int], rest: list[int], ranks: int, *, may_grow: bool
) -> list[list[int]] | None:
    """The batch sizes of an epoch's last steps, so that every rank has a batch in each.

    `before` is the last full step, if there is one, and `rest` has fewer batches than ranks. Rows
    keep their order, so resuming between these steps cuts the rest in the same way.
    """
    missing = ranks - sum(rest)
    if missing <= 0:
        return [*([before] if before else []), split_batches(rest, ranks)]
    if sum(before) - missing >= ranks:
        ends = np.minimum(np.cumsum([0, *before]), sum(before) - missing)
        return [split_batches([n for n in np.diff(ends).tolist() if n], ranks), [1] * ranks]
    if before and may_grow:
        return [split_batches([sum(before) + sum(rest)], ranks)]
    return None
