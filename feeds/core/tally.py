"""What happened while rows were read."""

import zlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any


def checksum(numbers: list[int]) -> int:
    """Never 0, which stands for none."""
    return zlib.crc32(repr(numbers).encode()) or 1


@dataclass
class Tally:
    bytes_read: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    warnings: dict[str, str] = field(default_factory=dict)  # by topic
    trail: dict[str, int] = field(default_factory=dict)  # by stage; stays in the task

    def note(self, stage: str, decisions: Any) -> None:
        """Adds an array to the checksum of what decided the order, however the rows were cut."""
        self.trail[stage] = zlib.crc32(decisions.tobytes(), self.trail.get(stage, 0))

    def warn(self, topic: str, message: str) -> None:
        """The message reaches the user as a FeedWarning, once for each topic, from a task too."""
        self.warnings.setdefault(topic, message)

    def drop(self, reason: str, rows: int) -> None:
        if rows:
            self.dropped[reason] += int(rows)

    def add(self, other: "Tally") -> None:
        self.bytes_read += other.bytes_read
        if other.dropped:  # `update` is slow even for nothing
            self.dropped.update(other.dropped)
        if other.warnings:
            self.warnings = other.warnings | self.warnings
        for step, seconds in other.seconds.items():
            self.seconds[step] += seconds

    def drain(self) -> "Tally":
        """What was counted since the last call."""
        counted = Tally()
        counted.add(self)
        self.bytes_read = 0
        self.dropped.clear()
        self.seconds.clear()
        self.warnings.clear()
        return counted
