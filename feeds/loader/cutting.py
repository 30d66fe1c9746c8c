"""A rank's steps from some place on, out of rounds that a thread fetches ahead."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from feeds.core.errors import FeedError
from feeds.loader.prefetch import Prefetch
from feeds.loader.shares import Share, shares
from feeds.loader.steps import Steps, first_unit, steps
from feeds.order.cursor import Cursor
from feeds.order.layout import Layout
from feeds.runtime.server import Delivery, Server, Stopped
from feeds.runtime.sparing import Sparing
from feeds.tasks.rounds import Lost

JOIN_S = 5.0
MAX_LOSSES = 8  # in a row


class Position(NamedTuple):
    cursor: Cursor = Cursor()
    steps: int = 0  # before it; only `repeat(steps=)` counts them


@dataclass(eq=False)
class Cutting:
    server: Server
    delivery: Delivery
    rank: int
    layout: Layout

    def __post_init__(self) -> None:
        self.stop = threading.Event()
        self._fetching: Prefetch[Share] | None = None

    def shares(self, start: Position, stop: threading.Event) -> Iterator[Share]:
        delivery = replace(self.delivery, seating=self.server.seating(self.stop))
        reading, unit = self.server.reading(self.layout, stop), first_unit(delivery, start.steps)
        return shares(reading, start.cursor, delivery, self.layout, self.rank, unit)

    def steps(self, start: Position) -> Iterator[Steps]:
        """Where rows are lost on the way, it reads again from the last step that was cut."""
        losses = 0
        while True:
            stop = threading.Event()
            own = self._sparingly(self.shares(start, stop), stop)
            self._fetching = fetching = Prefetch(own, lambda _: 1, stop)
            try:
                if self.stop.is_set():  # too early for `close` to have seen this one
                    raise Stopped
                for some in steps(fetching, start.cursor, self.delivery, self.rank, start.steps):
                    start, losses = Position(some.cursor(-1), start.steps + len(some.sizes)), 0
                    yield some
                    del some  # it holds its round, while the next window may be far off
            except Lost as loss:
                if (losses := losses + 1) >= MAX_LOSSES:
                    raise FeedError(f"Ray lost the same rows {losses} times: {loss}") from None
            finally:
                fetching.close(JOIN_S)

    def close(self) -> None:
        self.stop.set()
        if self._fetching:
            self._fetching.close(JOIN_S)

    def _sparingly(self, own: Iterator[Share], stop: threading.Event) -> Iterator[Share]:
        """While the sparing lasts, a second epoch's window is not asked for until it is needed."""
        sparing, made = Sparing(), 0
        for share in own:
            made += 1
            sparing.note_round()
            ends_epoch = share.header.ends_epoch
            yield share
            del share
            if ends_epoch:
                break
        while sparing.lasts() and not stop.wait(0.005):
            if self._fetching and self._fetching.asked > made:
                break
        yield from own
