"""Random numbers that depend on a seed and a place, and on nothing else."""

from enum import IntEnum

import numpy as np

from feeds.order.arrays import Array


class Purpose(IntEnum):
    """Keeps apart the streams of one seed. Saved states rely on these numbers."""

    POOLS = 0
    ROWS = 1
    USER = 2
    BUCKETS = 3
    SPLIT = 4
    MIX = 5
    RESAMPLE = 10


def bits(seed: int, purpose: Purpose, *place: int) -> np.random.PCG64:
    return np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(int(purpose), *place)))


def permutation(count: int, seed: int, purpose: Purpose, *place: int) -> Array:
    # RandomState, because numpy may change Generator's methods between releases.
    return np.random.RandomState(bits(seed, purpose, *place)).permutation(count)
