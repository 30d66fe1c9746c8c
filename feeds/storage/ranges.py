"""Which byte ranges to ask for."""

from collections.abc import Iterable

from feeds.storage.base import Range


def coalesced(ranges: Iterable[Range], gap: int, most: int = 2**63) -> list[Range]:
    """The ranges in order, joined where at most `gap` bytes lie between, up to a size of `most`."""
    joined: list[Range] = []
    for start, stop in sorted(ranges):
        first, last = joined[-1] if joined else (0, -gap - 1)
        if start < last or (start - last <= gap and stop - first <= most):
            joined[-1] = (first, max(last, stop))
        elif stop > start:
            joined.append((start, stop))
    return joined


def blocks(whole: Range, size: int) -> list[Range]:
    """The range in about equal parts of at most `size`."""
    start, stop = whole
    count = -(-(stop - start) // size)
    cuts = [start + (stop - start) * i // count for i in range(1, count + 1)]
    return list(zip([start, *cuts], cuts, strict=False))
