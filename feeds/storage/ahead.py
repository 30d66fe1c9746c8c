"""Starting reads before their results are needed."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

READS_AHEAD = 48


def made_ahead(items: Iterable[T]) -> Iterator[T]:
    """The same items, each taken from `items` a while before it is yielded."""
    rest = iter(items)
    made = deque(islice(rest, READS_AHEAD))
    while made:
        yield made.popleft()
        made.extend(islice(rest, 1))


def read_ahead(
    items: Iterable[T], start: Callable[[T], Future[R]]
) -> Generator[tuple[T, R], None, None]:
    """Each item with its result, in order, while the next few are under way."""
    waiting = ((item, start(item)) for item in items)
    started: deque[tuple[T, Future[R]]] = deque()
    try:
        started.extend(islice(waiting, READS_AHEAD))
        while started:
            result = started[0][1].result()
            yield started.popleft()[0], result
            started.extend(islice(waiting, 1))
    finally:
        for _, future in started:
            future.cancel()
