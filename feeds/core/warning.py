"""Warnings from code that has no tally at hand, such as a column."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from feeds.core.errors import FeedWarning
from feeds.core.tally import Tally

_tally: ContextVar[Tally | None] = ContextVar("tally", default=None)


def warn(message: str, topic: str = "") -> None:
    """Through the running task's tally, or else in this process. The topic is the message."""
    if (tally := _tally.get()) is None:
        warnings.warn(message, FeedWarning, stacklevel=2)
    else:
        tally.warn(topic or message, message)


def running_tally() -> Tally | None:
    return _tally.get()


@contextmanager
def warning_into(tally: Tally) -> Iterator[None]:
    """Wraps a task's work. It must not span a `yield`."""
    token = _tally.set(tally)
    try:
        yield
    finally:
        _tally.reset(token)
