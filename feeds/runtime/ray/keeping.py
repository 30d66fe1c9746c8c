"""What a worker keeps between tasks: spare buffers, and instances of users' classes."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from feeds.columns.memory import SPARE_S, Spares, spares
from feeds.stages.calling import Callee, just_unpickled

IDLE_S = 10.0

_kept: dict[object, list[Callee]] = {}
_idle: list[tuple[Spares, threading.Timer]] = []


@contextlib.contextmanager
def keeping_spares() -> Iterator[None]:
    """During a task, and for as long afterwards as another is likely to follow."""
    held = spares()
    try:
        yield
    finally:
        for _, earlier in _idle[:]:
            earlier.cancel()
        _idle[:] = [(held, timer := threading.Timer(SPARE_S, _idle.clear))]
        timer.daemon = True
        timer.start()


def keep_while_alive(dealer: Any) -> None:
    """Call it within a task, for the classes of that task."""
    if not (callees := just_unpickled()):
        return
    is_new = (name := repr(dealer)) not in _kept
    _kept[name] = list({*_kept.get(name, ()), *callees})
    if is_new:
        dealer.never.remote().future().add_done_callback(lambda _: _kept.pop(name, None))


def keep_a_while() -> None:
    """For the tasks of a pass, which follow each other closely and have no dealer."""
    if callees := just_unpickled():
        _kept[name := object()] = callees
        timer = threading.Timer(IDLE_S, _kept.pop, [name])
        timer.daemon = True
        timer.start()
