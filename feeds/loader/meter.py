"""A loader's figures: for `stats()`, as Ray metrics, and as a warning when it is too slow."""

import time
import warnings
from typing import Any

from feeds.core.errors import FeedWarning
from feeds.core.tally import Tally

PUBLISH_EVERY_S = 5.0  # it takes a millisecond of the training loop, and Ray exports every 10 s
JUDGE_AFTER_S = 30.0
STARVED_SHARE = 0.2
TRAINING_SHARE = 0.15  # a loop that does less than this besides waiting is only reading


class Meter:
    def __init__(self, tags: dict[str, str] | None) -> None:
        """Without `tags`, nothing goes to Ray."""
        self.rows = self.steps = 0
        self.wait_seconds = 0.0
        self.tally = Tally()
        self._tags = tags
        self._counters: dict[str, Any] = {}
        self._published: dict[tuple[str, str], float] = {}
        self._published_at = 0.0
        self._first_batch: tuple[float, float] | None = None  # the time, and the wait until then
        self._has_warned = False

    def stats(self) -> dict[str, Any]:
        return {
            "rows": self.rows,
            "steps": self.steps,
            "wait_seconds": self.wait_seconds,
            "bytes_read": self.tally.bytes_read,
            "dropped": dict(self.tally.dropped),
        }

    def received(self, tally: Tally, waited: float) -> None:
        for topic in tally.warnings.keys() - self.tally.warnings.keys():
            warnings.warn(tally.warnings[topic], FeedWarning, stacklevel=4)
        self.tally.add(tally)
        self.wait_seconds += waited
        now = time.monotonic()
        self._first_batch = self._first_batch or (now, self.wait_seconds)
        if now - self._published_at > PUBLISH_EVERY_S:
            self._published_at = now
            self.publish()
            self._judge(now - self._first_batch[0], self.wait_seconds - self._first_batch[1])

    def publish(self) -> None:
        if self._tags is None:
            return
        import ray
        from ray.util.metrics import Counter

        if not ray.is_initialized():
            return
        figures = self.stats()
        dropped = {("dropped_rows", why): rows for why, rows in figures.pop("dropped").items()}
        for (name, reason), total in ({(n, ""): v for n, v in figures.items()} | dropped).items():
            if (more := total - self._published.get((name, reason), 0)) > 0:
                tags = self._tags | ({"reason": reason} if reason else {})
                if name not in self._counters:
                    self._counters[name] = Counter(f"feeds_{name}", tag_keys=tuple(tags))
                self._counters[name].inc(more, tags)
                self._published[name, reason] = total

    def _judge(self, elapsed: float, waited: float) -> None:
        if self._has_warned or elapsed < JUDGE_AFTER_S:
            return
        if STARVED_SHARE < waited / elapsed < 1 - TRAINING_SHARE and self.tally.seconds:
            self._has_warned = True
            slowest = max(self.tally.seconds, key=self.tally.seconds.__getitem__)
            share = self.tally.seconds[slowest] / sum(self.tally.seconds.values())
            warnings.warn(
                f"The training loop has waited for data {waited / elapsed:.0%} of the time. The "
                f"feed's tasks spend {share:.0%} of theirs in {slowest}. Give them more CPUs; "
                "`feeds profile` tells how many.",
                FeedWarning,
                stacklevel=4,
            )
