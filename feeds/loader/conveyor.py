"""The background work of a loader: fetch slabs, cut steps, make batches."""

import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from feeds.loader.batches import BatchMaker, Ready
from feeds.loader.options import Options
from feeds.loader.prefetch import Prefetch
from feeds.loader.shares import Share, shares
from feeds.loader.steps import Cutting, Steps, steps
from feeds.order.cursor import Cursor
from feeds.order.pools import Layout
from feeds.runtime.orders import Order, Server

PREFETCH_BYTES = 128 << 20
PREFETCH_BATCHES = 1024
GROUPS_AHEAD = 8  # batches are made in groups, this much smaller than a given prefetch
GROUP_BYTES = 30 << 20  # handing one over costs as much as copying 2 MB; glibc unmaps larger ones
JOIN_S = 5.0
MAKER = "feeds-batches"


class Conveyor:
    """Runs from a cursor on, across the ends of epochs, until it is stopped."""

    def __init__(
        self,
        server: Server,
        order: Order,
        options: Options,
        make: BatchMaker,
        rank: int,
        layout: Layout,
        cursor: Cursor,
    ) -> None:
        self._stop = threading.Event()
        own = _own_shares(server, layout, cursor, rank, self._stop)
        self._shares = Prefetch(own, lambda _: 1, self._stop)
        cut = steps(self._shares, cursor, cutting_for(order, options, rank))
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


def cutting_for(order: Order, options: Options, rank: int) -> Cutting:
    assert order.recipe.batching
    batches, _ = _limits(options)
    return Cutting(
        batching=order.recipe.batching,
        rank=rank,
        ranks=order.seating.ranks,
        most_steps=max(batches // GROUPS_AHEAD, 1),
        most_bytes=_group_bytes(options),
        label=order.recipe.source.label,
    )


def prefetched_bytes(options: Options) -> int:
    """Of the batches that wait, and of the group in the making."""
    return (options.prefetch_bytes or PREFETCH_BYTES) + _group_bytes(options)


def _group_bytes(options: Options) -> int:
    cap = options.prefetch_bytes
    return min(cap // GROUPS_AHEAD, GROUP_BYTES) if cap else GROUP_BYTES


def _limits(options: Options) -> tuple[int, int]:
    """The batches that may wait, and their bytes."""
    batches = PREFETCH_BATCHES if options.prefetch is None else max(options.prefetch, 1)
    return batches, options.prefetch_bytes or (2**62 if options.prefetch else PREFETCH_BYTES)


def _share_of_prefetch(options: Options, some: Steps) -> float:
    batches, nbytes = _limits(options)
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
