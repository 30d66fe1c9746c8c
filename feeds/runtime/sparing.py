"""Many reads are one quick pass, which reading the next epoch's window would only slow down."""

import math
import time

WAITS = 3


class Sparing:
    """The start of a read. It lasts some times as long as the wait for the first round."""

    def __init__(self) -> None:
        self._began, self._until = time.monotonic(), math.inf

    def note_round(self) -> float | None:
        """At the first one, the seconds that are left."""
        if self._until < math.inf:
            return None
        left = WAITS * (time.monotonic() - self._began)
        self._until = time.monotonic() + left
        return left

    def lasts(self) -> bool:
        return time.monotonic() < self._until
