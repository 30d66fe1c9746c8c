"""How the rows of several feeds take turns."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from feeds.order.arrays import Array
from feeds.order.seeds import Purpose, bits


def rows_drawn(rows: Sequence[int], weights: Sequence[float] | None) -> list[int]:
    """The rows that an epoch takes of each feed: in proportion, until each has been through."""
    if weights is None:
        return list(rows)
    shares = [Fraction(str(weight)) for weight in weights]
    duration = max(count / share for count, share in zip(rows, shares, strict=True))
    return [math.floor(duration * share) for share in shares]


def rows_before_pool(drawn: Sequence[int], pool: int, pools: int) -> list[int]:
    return [count * pool // pools for count in drawn]


def turns(counts: Sequence[int], seed: int, epoch: int, pool: int) -> Array:
    """The feed that each row of a pool comes from.

    A feed's j-th row falls at a random moment in its j-th slot. Any stretch thus holds the right
    shares to within two rows, yet no rank keeps getting the same feed.
    """
    random = np.random.RandomState(bits(seed, Purpose.MIX, epoch, pool))
    moments = [(np.arange(count) + random.random_sample(count)) / max(count, 1) for count in counts]
    feeds = np.repeat(np.arange(len(counts)), counts)
    return feeds[np.argsort(np.concatenate(moments), kind="stable")]
