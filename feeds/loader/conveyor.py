"""The background work of a loader: fetch slabs, cut steps, make batches."""

import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from feeds.loader.batches import BatchMaker, Ready
from feeds.loader.prefetch import Prefetch
from feeds.loader.shares import Share, shares
from feeds.loader.steps import Steps, steps
from feeds.order.cursor import Cursor
from feeds.order.pools import Layout
from feeds.runtime.options import Options
from feeds.runtime.server import Delivery, Server

JOIN_S = 5.0
MAKER = "feeds-batches"


class Conveyor:
    """Runs from a cursor on, across the ends of epochs, until it is stopped."""

    def __init__(
        self,
        server: Server,
        delivery: Delivery,
        make: BatchMaker,
        rank: int,
        layout: Layout,
        cursor: Cursor,
    ) -> None:
        self._stop = threading.Event()
        own = _own_shares(server, layout, cursor, rank, self._stop)
        self._shares = Prefetch(own, lambda _: 1, self._stop)
        cut = steps(self._shares, cursor, delivery, rank)
        options = delivery.options
        self._makers = ThreadPoolExecutor(make.target.threads, MAKER)
        self._handed_out: deque[Ready] = deque()
        started = (self._start(make, some, _share_of_prefetch(options, some)) for some in cut)
        self._batches = Prefetch(started, lambda pair: pair[1], self._stop)

    def next(self) -> Ready:
        ready = next(self._batches)[0].result()
        self._handed_out.append(ready)
        return ready

    def stop(self) -> None:
        self._stop.set()
        for stage in (self._shares, self._batches):
            stage.close(JOIN_S)
        is_maker = threading.current_thread().name.startswith(MAKER)  # the collector runs anywhere
        self._makers.shutdown(wait=not is_maker, cancel_futures=True)

    def _start(self, make: BatchMaker, some: Steps, share: float) -> tuple[Future[Ready], float]:
        # Freeing a tensor gives up the GIL, so used batches are freed here, not in the trainer.
        while len(self._handed_out) > 1:
            self._handed_out.popleft()
        return self._makers.submit(make, some), share


def _share_of_prefetch(options: Options, some: Steps) -> float:
    batches, nbytes = options.most_batches, options.most_bytes
    most = 1 if options.prefetch_bytes else 0.5  # by default two batches wait, however large
    return max(
        len(some.sizes) / batches,
        min(some.rows.expanded_bytes / nbytes, most),
        0.5 * some.ends_epoch,  # or a small feed would be read hundreds of epochs ahead
    )


def _own_shares(
    server: Server, layout: Layout, cursor: Cursor, rank: int, stop: threading.Event
) -> Iterator[Share]:
    seating = server.seating(stop)
    yield from shares(server.reading(layout, stop), cursor, seating, rank)
