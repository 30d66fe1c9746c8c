"""The background work of a loader: fetch rounds, cut steps, make batches."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from feeds.core.errors import FeedError
from feeds.loader.batches import BatchMaker, Ready
from feeds.loader.prefetch import Prefetch
from feeds.loader.shares import Share, shares
from feeds.loader.steps import Steps, steps
from feeds.order.cursor import Cursor
from feeds.order.layout import Layout
from feeds.runtime.options import Options
from feeds.runtime.server import Delivery, Server, Stopped
from feeds.tasks.rounds import Lost

JOIN_S = 5.0
MAKER = "feeds-batches"
MAX_LOSSES = 8  # in a row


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
        self._fetching: Prefetch[Share] | None = None
        self._makers = ThreadPoolExecutor(make.target.threads, MAKER)
        self._handed_out: deque[Ready] = deque()
        cut = self._steps(server, delivery, rank, layout, cursor)
        started = (self._start(make, s, _share_of_prefetch(delivery.options, s)) for s in cut)
        self._batches = Prefetch(started, lambda pair: pair[1], self._stop)

    def next(self) -> Ready:
        ready = next(self._batches)[0].result()
        self._handed_out.append(ready)
        return ready

    def stop(self) -> None:
        self._stop.set()
        for stage in (self._fetching, self._batches):
            if stage:
                stage.close(JOIN_S)
        is_maker = threading.current_thread().name.startswith(MAKER)  # the collector runs anywhere
        self._makers.shutdown(wait=not is_maker, cancel_futures=True)

    def _steps(
        self, server: Server, delivery: Delivery, rank: int, layout: Layout, cursor: Cursor
    ) -> Iterator[Steps]:
        """Where rows are lost on the way, it reads again from the last step that was cut."""
        delivery = replace(delivery, seating=server.seating(self._stop))
        losses = 0
        while True:
            stop = threading.Event()
            own = shares(server.reading(layout, stop), cursor, delivery, layout, rank)
            self._fetching = fetching = Prefetch(self._sparingly(own, stop), lambda _: 1, stop)
            try:
                if self._stop.is_set():  # too early for `stop` to have seen this one
                    raise Stopped
                for some in steps(fetching, cursor, delivery, rank):
                    cursor, losses = some.cursor(-1), 0
                    yield some
            except Lost as loss:
                if (losses := losses + 1) >= MAX_LOSSES:
                    raise FeedError(f"Ray lost the same rows {losses} times: {loss}") from None
            finally:
                fetching.close(JOIN_S)

    def _sparingly(self, own: Iterator[Share], stop: threading.Event) -> Iterator[Share]:
        """Many reads are one quick pass, which a second epoch's window would only slow down.

        So that is not asked for until it is needed, or the first has lasted twice its wait.
        """
        began, until = time.monotonic(), 0.0
        made = 0
        for share in own:
            made += 1
            until, header = until or 2 * time.monotonic() - began, share.header
            yield share
            del share
            if header.ends_epoch:
                break
        while header.pools is not None and time.monotonic() < until and not stop.wait(0.005):
            if self._fetching and self._fetching.asked > made:
                break
        yield from own

    def _start(self, make: BatchMaker, some: Steps, share: float) -> tuple[Future[Ready], float]:
        # Freeing a tensor gives up the GIL, so used batches are freed here, not in the trainer.
        while len(self._handed_out) > 1:
            self._handed_out.popleft()
        return self._makers.submit(make, some), share


def _share_of_prefetch(options: Options, some: Steps) -> float:
    most = 1 if options.prefetch_bytes else 0.5  # by default two batches wait, however large
    return max(
        len(some.sizes) / options.most_batches,
        min(some.rows.expanded_bytes / options.most_bytes, most),
        0.5 * some.ends_epoch,  # or a small feed would be read hundreds of epochs ahead
    )
