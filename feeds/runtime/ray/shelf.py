"""The slabs of one read that the dealer still holds, and how far each rank has come."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from feeds.tasks.slabs import Key

MAX_SLABS_BEHIND = 256
MIN_SLABS_BEHIND = 2


@dataclass(frozen=True)
class Shelved:
    refs: list[Any]
    nbytes: int


class Shelf:
    """Keeps a slab until every expected rank has passed it, or too much has piled up behind."""

    def __init__(self, start: Key) -> None:
        self.lead = start  # the furthest slab that any rank has asked for
        self.places: dict[int, Key] = {}  # the slab that each rank asked for last
        self.slabs: dict[Key, Shelved] = {}  # in order
        self._floor = start  # nothing before it is kept

    def can_serve(self, key: Key, previous: Key | None) -> bool:
        """Whether this read holds `key` or is about to make it. The rank comes from `previous`."""
        follows = previous is not None and previous[:2] == self.lead[:2]
        return key >= self._floor and (key[:2] <= self.lead[:2] or key in self.slabs or follows)

    def ask(self, rank: int, key: Key) -> None:
        self.places[rank] = key
        self.lead = max(self.lead, key)

    def put(self, key: Key, slab: Shelved) -> None:
        if key >= self._floor:
            self.slabs[key] = slab

    def tidy(self, awaited: Collection[int], most_bytes: int) -> None:
        """Drops what nobody needs. `awaited` are the ranks that may still start on this read."""
        if self.places and not awaited:
            self._floor = max(self._floor, min(self.places.values()))
        behind = [key for key in self.slabs if key < self.lead]
        nbytes = sum(self.slabs[key].nbytes for key in behind)
        for index, key in enumerate(behind):
            left = len(behind) - index
            is_excess = left > MAX_SLABS_BEHIND or (nbytes > most_bytes and left > MIN_SLABS_BEHIND)
            if key >= self._floor and not is_excess:
                break
            nbytes -= self.slabs.pop(key).nbytes
            self._floor = max(self._floor, key._replace(slab=key.slab + 1))
