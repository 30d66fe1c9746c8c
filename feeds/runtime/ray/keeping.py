"""What a worker keeps between tasks: spare buffers, and instances of users' classes."""

import threading
from functools import cache
from typing import Any

from feeds.columns.memory import spares
from feeds.stages.calling import Callee, just_unpickled

IDLE_S = 10.0

_kept: dict[object, list[Callee]] = {}
keep_spares = cache(spares)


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
