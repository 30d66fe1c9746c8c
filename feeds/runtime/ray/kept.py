"""The rounds of one read that a dealer still holds, and how far each loader has come."""

import pickle
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

from feeds.core.tally import Tally
from feeds.order.dealing import Seating
from feeds.runtime.ray.ray_data import address_of
from feeds.runtime.ray.requests import Dealt
from feeds.tasks.rounds import Key, Round

MAX_ROUNDS_BEHIND = 256
MIN_ROUNDS_BEHIND = 2


@dataclass(eq=False)
class Kept:
    round: Round
    _dealt: dict[int, Dealt] = field(default_factory=dict)  # by node

    def dealt_to(self, rank: int, seating: Seating) -> Dealt:
        """Each reference costs the dealer time, so a node gets those of its run and the next."""
        header, blocks = self.round.header, self.round.blocks
        first, stop = seating.ranks_beside(rank)
        if first not in self._dealt:
            numbers = range(header.blocks)
            if header.pools is not None and not header.ends_epoch:
                own = header.blocks_between(first / seating.ranks, stop / seating.ranks)
                numbers = numbers[max(own.start - 1, 0) : own.stop + 1]
            # On several nodes, the dealer keeps merged rounds until the ranks are well past them.
            is_kept = header.pools is not None and seating.nodes > 1
            dealt = {n: address_of(blocks[n]) if is_kept else blocks[n] for n in numbers}
            self._dealt[first] = (self._header, dealt)
        return self._dealt[first]

    @cached_property
    def _header(self) -> bytes:
        return pickle.dumps(self.round.header)


class KeptRounds:
    """Keeps a round until every expected loader has passed it, or too much has piled up behind."""

    def __init__(self, origin: Key) -> None:
        self.lead = origin  # the furthest round that any loader has asked for
        self.places: dict[int, tuple[Key, Key]] = {}  # each loader's origin, and its last request
        self.rounds: dict[Key, Kept] = {}  # in order
        self._asked: Counter[Key] = Counter()  # the places, counted
        self._last: Key | None = None  # that was made,
        self._next = origin  # and the one that follows it
        self._carried = Tally()

    @property
    def is_behind(self) -> bool:
        return self.is_to_come(self.lead)

    def is_to_come(self, key: Key) -> bool:
        return self._last is None or key > self._last

    def ask(self, member: int, origin: Key, key: Key) -> None:
        self.forget(member)
        self.places[member] = (origin, key)
        self._asked[key] += 1
        self.lead = max(self.lead, key)

    def move_on(self, member: int, origin: Key, key: Key) -> None:
        """For late news of a request, which says nothing if the loader has asked again since."""
        place = self.places.get(member)
        if place and place[0] == origin and place[1] < key <= self.lead:
            self.ask(member, origin, key)

    def forget(self, member: int) -> None:
        if place := self.places.pop(member, None):
            self._asked[key := place[1]] -= 1
            if not self._asked[key]:
                del self._asked[key]

    def put(self, one: Round) -> None:
        """An empty round inside a window has the key of the next, which takes its tally."""
        header = one.header
        self._carried.add(header.tally.drain())
        if header.error or header.next_key != header.key:
            header.tally.add(self._carried.drain())
            # A pool that fails cannot tell how many of the window's rows came before.
            is_late = header.error and header.key[:2] == self._next[:2]
            self._last, self._next = self._next if is_late else header.key, header.next_key
            self.rounds[self._last] = Kept(one)

    def tidy(self, awaited: Collection[int], most_bytes: int, spare: int) -> None:
        """Drops what nobody needs, but for `spare` rounds. `awaited` may yet start on this read."""
        behind = [key for key in self.rounds if key < self.lead]
        if len(behind) <= spare:
            return
        slowest = min(self._asked)
        passed = 0 if awaited else sum(key < slowest for key in behind) - spare
        nbytes = sum(self.rounds[key].round.header.nbytes for key in behind)
        for index, key in enumerate(behind):
            left = len(behind) - index
            is_excess = left > MAX_ROUNDS_BEHIND or (
                nbytes > most_bytes and left > MIN_ROUNDS_BEHIND
            )
            if index >= passed and not is_excess:
                break
            nbytes -= self.rounds.pop(key).round.header.nbytes
