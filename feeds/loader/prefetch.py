"""An iterator that runs ahead on a thread of its own."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from feeds.engine.orders import Stopped

T = TypeVar("T")


class Prefetch(Generic[T]):
    """Makes another item whenever the weights of those that wait add up to less than 1.

    An exception is raised to the consumer where the item would have been.
    """

    def __init__(
        self, items: Iterator[T], weigh: Callable[[T], float], stop: threading.Event
    ) -> None:
        self._items, self._weigh, self._stop = items, weigh, stop
        self._ready: deque[tuple[T, float]] = deque()
        self._error: BaseException | None = None
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._fill, name="feeds-prefetch", daemon=True)
        self._thread.start()

    def __iter__(self) -> "Prefetch[T]":
        return self

    def __next__(self) -> T:
        with self._changed:
            if not self._ready:
                self._changed.wait_for(lambda: self._ready or self._error or self._stop.is_set())
            if not self._ready:
                raise self._error or Stopped
            self._changed.notify_all()
            return self._ready.popleft()[0]

    def wake(self) -> None:
        """Call it after setting `stop`."""
        with self._changed:
            self._error = None  # its traceback leads back here, and holds slabs on the way
            self._ready.clear()
            self._changed.notify_all()

    def join(self, timeout: float) -> None:
        if self._thread is not threading.current_thread():
            self._thread.join(timeout)

    def _fill(self) -> None:
        try:
            while self._has_room():
                self._put(next(self._items))
        except BaseException as error:
            with self._changed:
                self._error = None if self._stop.is_set() else error
                self._changed.notify_all()
        finally:
            self._items = iter(())

    def _put(self, item: T) -> None:
        with self._changed:
            self._ready.append((item, self._weigh(item)))
            self._changed.notify_all()

    def _has_room(self) -> bool:
        with self._changed:
            self._changed.wait_for(
                lambda: self._stop.is_set() or sum(weight for _, weight in self._ready) < 1
            )
            return not self._stop.is_set()
