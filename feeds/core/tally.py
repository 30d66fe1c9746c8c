"""What happened while rows were read."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field


@dataclass
class Tally:
    bytes_read: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    def drop(self, reason: str, rows: int) -> None:
        if rows:
            self.dropped[reason] += int(rows)

    def add(self, other: "Tally") -> None:
        self.bytes_read += other.bytes_read
        if other.dropped:  # `update` is slow even for nothing
            self.dropped.update(other.dropped)
        for step, seconds in other.seconds.items():
            self.seconds[step] += seconds

    def drain(self) -> "Tally":
        """What was counted since the last call."""
        counted = Tally()
        counted.add(self)
        self.bytes_read = 0
        self.dropped.clear()
        self.seconds.clear()
        return counted
