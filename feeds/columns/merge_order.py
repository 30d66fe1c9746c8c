"""The order of a merge, kept as the part that gives each row."""

from collections.abc import Callable
from typing import Any

import numpy as np

from feeds.columns.base import Permutation
from feeds.columns.compiled import kernels_for_batches
from feeds.core.once import once
from feeds.order.arrays import Array, offsets_of


class MergeOrder(Permutation):
    """Parts take turns, and each one's rows keep their order.

    It is worked out by the thread that first needs it.
    """

    sizes: Array  # of the parts, some of which may be empty

    def __init__(
        self, sizes: Array, find_turns: Callable[[], Array], destinations: Array | None = None
    ) -> None:
        vars(self).update(sizes=sizes, _find_turns=find_turns)
        if destinations is not None:
            vars(self)["destinations"] = destinations

    @once
    def turns(self) -> Array:
        found: Array = vars(self)["_find_turns"]()
        return found.astype(np.min_scalar_type(len(self.sizes)), copy=False)

    @once
    def destinations(self) -> Array:
        return np.argsort(self.turns, kind="stable")

    @once
    def sources(self) -> Array:
        if kernels := kernels_for_batches():
            found: Array | None = kernels.follow(self.turns, offsets_of(self.sizes), 1)
            if found is not None:
                return found
        return Permutation(self.destinations).sources

    def addresses(self, parts: list[Array], kernels: Any) -> Array | None:
        """Where each row lies, given the contiguous array of each part that has rows."""
        found: Array | None = kernels.follow(self.turns, self._firsts(parts), parts[0][:1].nbytes)
        return found

    def merge_into(self, out: Array, parts: list[Array], kernels: Any) -> bool:
        """For such arrays of single numbers. False where numpy should do it."""
        return bool(kernels.merge_cells(out, self.turns, self._firsts(parts)))

    def _firsts(self, parts: list[Array]) -> Array:
        has_rows = self.sizes > 0
        if list(map(len, parts)) != self.sizes[has_rows].tolist():
            raise IndexError("The parts are not those that take turns.")
        firsts = np.zeros(len(self.sizes), np.int64)
        firsts[has_rows] = [part.ctypes.data for part in parts]
        return firsts
