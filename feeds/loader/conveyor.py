"""The background work of a loader: fetch rounds, cut steps, make batches."""

import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from feeds.loader.batches import BatchMaker, Ready
from feeds.loader.cutting import JOIN_S, Cutting, Position
from feeds.loader.prefetch import Prefetch
from feeds.loader.steps import Steps
from feeds.runtime.options import Options


class Conveyor:
    """Runs from a cursor on, across the ends of epochs, until it is stopped."""

    def __init__(self, cutting: Cutting, make: BatchMaker, start: Position) -> None:
        self._cutting, options = cutting, cutting.delivery.options
        self._makers = ThreadPoolExecutor(make.target.threads, "feeds-batches")
        self._handed_out: deque[Ready] = deque()
        started = map(  # noqa: C417  (a generator would keep the last steps, and so their round)
            lambda some: (self._makers.submit(make, some), _share_of_prefetch(options, some)),
            cutting.steps(start),
        )
        self._made = Prefetch(started, lambda pair: pair[1], cutting.stop)
        self._next = Prefetch(self._split(), lambda _: 1, cutting.stop)

    def next(self) -> Ready:
        self._handed_out.append(ready := self._next.take())
        self._next.make_room()
        return ready

    def stop(self) -> None:
        self._cutting.close()
        self._made.close(JOIN_S)
        # The collector runs anywhere, and a thread of ours may hold what a maker waits for.
        may_wait = not threading.current_thread().name.startswith("feeds-")
        self._makers.shutdown(wait=may_wait, cancel_futures=True)
        self._next.close(JOIN_S if may_wait else 0)

    def _split(self) -> Iterator[Ready]:
        """One group ahead: thousands of waiting objects would bring on full garbage collections."""
        while True:
            yield self._made.take()[0].result().split()
            # Freeing a tensor gives up the GIL, so used batches are freed here, not in the trainer.
            while len(self._handed_out) > 1:
                self._handed_out.popleft()
            self._made.make_room()  # only now, so that a used group goes before another is made


def _share_of_prefetch(options: Options, some: Steps) -> float:
    most = 1 if options.prefetch_bytes else 0.5  # by default two batches wait, however large
    return max(
        len(some.sizes) / options.most_batches,
        min(some.rows.expanded_bytes / options.most_bytes, most),
        0.5 * some.ends_epoch,  # or a small feed would be read hundreds of epochs ahead
    )
