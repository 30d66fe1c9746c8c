"""Which chunks share a window."""

from dataclasses import dataclass

import numpy as np

from feeds.order.arrays import Array, offsets_of
from feeds.order.seeds import Purpose, permutation


@dataclass(frozen=True, eq=False)
class Groups:
    """Group g is `chunks[bounds[g]:bounds[g + 1]]`. There is always one, if only an empty one."""

    chunks: Array
    bounds: Array

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, group: int) -> list[int]:
        chunks: list[int] = self.chunks[self.bounds[group] : self.bounds[group + 1]].tolist()
        return chunks

    def sums(self, per_chunk: Array) -> Array:
        """A figure for each chunk, added up by group."""
        return np.diff(offsets_of(per_chunk[self.chunks])[self.bounds])


def ordered_groups(rows: Array, group_rows: int) -> Groups:
    """Runs of consecutive chunks, cut at the first border past each multiple of `group_rows`."""
    firsts = np.flatnonzero(np.diff((np.cumsum(rows) - rows) // group_rows)) + 1
    return Groups(np.arange(len(rows)), np.concatenate([[0], firsts, [len(rows)]]))


def spread_groups(rows: Array, group_rows: int, seed: int, epoch: int) -> Groups:
    """Groups that each hold one random chunk from every stratum of consecutive chunks."""
    chunks = len(rows)
    per_group = max(-(-group_rows * chunks // max(int(rows.sum()), 1)), 1)
    groups = max(chunks // per_group, 1)
    strata = -(-chunks // groups)
    ranks = permutation(strata * groups, seed, Purpose.POOLS, epoch).reshape(strata, groups)
    grid = (np.argsort(ranks, axis=1) + np.arange(strata)[:, None] * groups).T  # (groups, strata)
    exists = grid < chunks  # the last stratum may be short
    return Groups(grid[exists], offsets_of(exists.sum(axis=1)))
