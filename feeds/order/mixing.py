"""How the rows of several feeds take turns. Saved states rely on all of this.

A feed's rows lie end to end on a line, each as long as it counts: 1, or its items. The mix goes
along all the lines at once, at speeds in proportion to the weights, and takes each row at a random
moment of its passing. Any stretch thus holds the right shares to within two rows of each feed, yet
no rank keeps getting the same feed. No moment depends on a later row, so nothing is counted first.
"""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

import numpy as np

from feeds.order.arrays import Array
from feeds.order.cursor import Cursor, Standing
from feeds.order.seeds import Purpose, bits
from feeds.order.split import mixed

EVEN_EPOCH = 1 << 50  # the moment at which an epoch without weights ends

# Windows grow, so that the first step waits for few rows.
FIRST_WINDOW_BYTES = 1 << 20
COSTLY_WINDOW_BYTES = 32 << 20  # a resume runs the feeds' functions on its window again
WINDOW_BYTES = 128 << 20
MIN_ROW_BYTES = 256


def window_bytes(number: int, *, is_costly: bool, is_shuffled: bool) -> int:
    """`is_costly` is said of the feeds, and `is_shuffled` of what follows the mix."""
    if is_shuffled:
        return WINDOW_BYTES
    if is_costly:
        return min(FIRST_WINDOW_BYTES << min(number, 16), COSTLY_WINDOW_BYTES)
    return min(FIRST_WINDOW_BYTES << 3 * min(number, 16), WINDOW_BYTES)


@lru_cache(8, typed=True)
def shares_of(*weights: float) -> tuple[Fraction, ...]:
    exact = [Fraction(str(weight)) for weight in weights]
    total = sum(exact)
    return tuple(weight / total for weight in exact)


def rows_drawn(rows: Sequence[int], weights: Sequence[float] | None) -> list[int]:
    """The rows that an epoch takes of each feed: in proportion, until each has been through."""
    if weights is None:
        return list(rows)
    shares = shares_of(*weights)
    duration = max(count / share for count, share in zip(rows, shares, strict=True) if share)
    return [math.floor(duration * share) for share in shares]


def first_epoch(epoch: int, *, goes_round: bool) -> int:
    """Where feeds of unknown size start in an epoch of the mix: far from any earlier start."""
    return (epoch << 16) % (2**31 - 1) if goes_round else epoch


def feed_number(name: str) -> int:
    """For seeds, which must stay as they are when other feeds come and go."""
    return zlib.crc32(name.encode("utf-8", "backslashreplace"))


def feed_salt(seed: int, epoch: int, name: str) -> int:
    return int(bits(seed, Purpose.MIX, epoch, feed_number(name)).random_raw())


def moments(edges: Array, speed: float, salt: int) -> Array:
    """When the rows between these places on a feed's line are taken. `edges` is (rows + 1,)."""
    draws = mixed(edges[:-1].astype(np.uint64) + np.uint64(salt)) >> np.uint64(44)
    when: Array = (edges[:-1] + (draws + 0.5) / 2**20 * np.diff(edges)) / speed
    return when


@dataclass(frozen=True, kw_only=True, eq=False)
class Turns:
    """A window of a mix, as far as a cursor within it needs to know."""

    standing: Standing
    feeds: Array | None = None  # (rows,): each one's feed; None if later stages hide what was used
    lengths: Array | None = None  # (rows,), where `pack` cuts them
    width: int = 0  # into rows of this many items

    def added_to(self, cursor: Cursor) -> Cursor:
        if self.feeds is None:
            return cursor._replace(standing=self.standing)
        rows, items = cursor.used, 0
        if self.lengths is not None:
            ends = np.cumsum(self.lengths[cursor.start : cursor.start + cursor.slice_rows])
            whole = int(np.searchsorted(ends, cursor.used * self.width, "right"))
            items = cursor.used * self.width - (int(ends[whole - 1]) if whole else 0)
            rows = cursor.start + whole
        counts = np.bincount(self.feeds[:rows], minlength=len(self.standing.places)).tolist()
        begun = int(self.feeds[rows]) if items else None
        passed = tuple((count, items * (feed == begun)) for feed, count in enumerate(counts))
        return cursor._replace(standing=self.standing, passed=passed)
