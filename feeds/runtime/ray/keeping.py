"""What a worker keeps between tasks: spare buffers, and instances of users' classes."""

import threading
from typing import Any

from feeds.columns.memory import SPARE_S, spares
from feeds.stages.calling import Callee, just_unpickled

IDLE_S = 10.0

_kept: dict[str, list[Callee]] = {}  # by dealer
_expiring: dict[object, tuple[object, threading.Timer]] = {}


def keep_spares() -> None:
    """Call it as a task starts. Another is likely to follow."""
    _keep_for(SPARE_S, "spares", spares())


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
        _keep_for(IDLE_S, object(), callees)


def _keep_for(seconds: float, name: object, value: object) -> None:
    if earlier := _expiring.get(name):
        earlier[1].cancel()
    timer = threading.Timer(seconds, _expiring.pop, [name, None])
    _expiring[name], timer.daemon = (value, timer), True
    timer.start()
