"""An iterator that runs ahead on a thread of its own."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

from feeds.runtime.server import Stopped

T = TypeVar("T")


class Prefetch(Generic[T]):
    """Makes another item whenever the weights of those that wait add up to less than 1.

    An exception is raised to the consumer where the item would have been. The consumer may be a
    training loop, so its side takes no lock that is written in Python.
    """

    def __init__(
        self, items: Iterator[T], weigh: Callable[[T], float], stop: threading.Event
    ) -> None:
        self._items, self._weigh, self._stop = items, weigh, stop
        self._ready: SimpleQueue[T | None] = SimpleQueue()  # None is the end
        self._taken: SimpleQueue[None] = SimpleQueue()
        self.asked = 0  # for so many items
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._fill, name="feeds-prefetch", daemon=True)
        self._thread.start()

    def __iter__(self) -> "Prefetch[T]":
        return self

    def __next__(self) -> T:
        item = self.take()
        self.make_room()
        return item

    def take(self) -> T:
        """The next item, which counts as waiting until `make_room`."""
        self.asked += 1
        if (item := self._ready.get()) is None:
            self._ready.put(None)
            raise self._error or Stopped
        return item

    def make_room(self) -> None:
        self._taken.put(None)

    def close(self, timeout: float) -> None:
        self._stop.set()
        self._taken.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join(timeout)
        self._error = None  # its traceback leads back here, and holds blocks on the way
        with contextlib.suppress(Empty):
            while True:
                self._ready.get_nowait()
        self._ready.put(None)

    def _fill(self) -> None:
        weights: deque[float] = deque()
        try:
            while not self._stop.is_set():
                if sum(weights) < 1:
                    weights.append(self._put(next(self._items)))
                else:
                    self._taken.get()
                    weights.popleft()
        except BaseException as error:
            self._error = None if self._stop.is_set() else error
        finally:
            self._items = iter(())
            self._ready.put(None)

    def _put(self, item: T) -> float:
        weight = self._weigh(item)
        self._ready.put(item)
        return weight
