"""The background work of a loader: fetch rounds, cut steps, make batches."""

import threading
from concurrent.futures import ThreadPoolExecutor

from feeds.loader.batches import BatchMaker, Ready
from feeds.loader.cutting import JOIN_S, Cutting, Position
from feeds.loader.prefetch import Prefetch
from feeds.loader.steps import Steps
from feeds.runtime.options import Options

MAKER = "feeds-batches"


class Conveyor:
    """Runs from a cursor on, across the ends of epochs, until it is stopped."""

    def __init__(self, cutting: Cutting, make: BatchMaker, start: Position) -> None:
        self._cutting, options = cutting, cutting.delivery.options
        self._makers = ThreadPoolExecutor(make.target.threads, MAKER)
        cut = cutting.steps(start)
        started = ((self._makers.submit(make, s), _share_of_prefetch(options, s)) for s in cut)
        self._batches = Prefetch(started, lambda pair: pair[1], cutting.stop)

    def next(self) -> Ready:
        ready = self._batches.take()[0].result()
        self._batches.make_room()  # only now, so that a used group goes before another is made
        return ready

    def stop(self) -> None:
        self._cutting.close()
        self._batches.close(JOIN_S)
        is_maker = threading.current_thread().name.startswith(MAKER)  # the collector runs anywhere
        self._makers.shutdown(wait=not is_maker, cancel_futures=True)


def _share_of_prefetch(options: Options, some: Steps) -> float:
    most = 1 if options.prefetch_bytes else 0.5  # by default two batches wait, however large
    return max(
        len(some.sizes) / options.most_batches,
        min(some.rows.expanded_bytes / options.most_bytes, most),
        0.5 * some.ends_epoch,  # or a small feed would be read hundreds of epochs ahead
    )
