"""A file object over byte ranges that are fetched before they are read."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import pairwise
from typing import Any

import pyarrow as pa

from feeds.core.errors import DataError
from feeds.storage.base import Opened, Range
from feeds.storage.ranges import blocks, coalesced

REQUEST_BYTES = 8 << 20
MAX_GAP = 1 << 20
WASTE = 8  # the unwanted bytes between two ranges are fetched if they are under 1/8 of the wanted
STREAM_BYTES = 32 << 20  # a block of each range; as much again is on its way
MIN_STREAM_BLOCK = 128 << 10

Fetch = Callable[[list[Range]], Future[list[Any]]]


class RemoteFile(Opened):
    """A part is cut into the same blocks whatever is read with it, so that a cache finds them."""

    closed = False

    def __init__(
        self, size: int, parts: Sequence[Sequence[Range]], fetch: Fetch, *, streamed: bool
    ) -> None:
        self._size, self._fetch, self._position = size, fetch, 0
        self._failure: DataError | None = None
        self._fetches: dict[Range, tuple[Future[list[Any]], int]] = {}
        self._next: dict[Range, Range] = {}
        self._previous: dict[Range, Range] = {}
        if streamed:
            self._blocks = self._start_streams([r for part in parts for r in part])
        else:
            self._blocks = sorted(block for part in parts for block in _blocks_of(part))
            for request in _requests(self._blocks):
                self._request(request)

    def source(self) -> Any:
        return pa.PythonFile(self, "r")

    def check(self, failure: Exception | None = None) -> None:
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self.closed = True
        for future, _ in self._fetches.values():
            future.cancel()
        self._fetches.clear()

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read_buffer(self, size: int) -> Any:
        """pyarrow calls this in place of `read`, and copies nothing."""
        stop, pieces = min(self._position + size, self._size), []
        try:
            while self._position < stop:
                pieces.append(self._piece(self._position, stop))
                self._position += len(pieces[-1])
        except DataError as error:  # pyarrow may pass it on as an error of its own
            self._failure = error
            raise
        return pieces[0] if len(pieces) == 1 else b"".join(pieces)

    def read(self, size: int) -> bytes:
        return bytes(self.read_buffer(size))

    def _start_streams(self, ranges: list[Range]) -> list[Range]:
        size = min(max(STREAM_BYTES // max(len(ranges), 1), MIN_STREAM_BLOCK), REQUEST_BYTES)
        runs = [blocks(whole, size) for whole in ranges]
        for run in filter(None, runs):
            self._next |= pairwise(run)
            self._previous |= pairwise(reversed(run))
            self._request(run[:1])
        return sorted(block for run in runs for block in run)

    def _request(self, ranges: list[Range]) -> None:
        future = self._fetch(ranges)
        self._fetches |= {block: (future, index) for index, block in enumerate(ranges)}

    def _piece(self, start: int, stop: int) -> Any:
        """The bytes from `start`, up to `stop` or to the end of their block."""
        index = bisect_right(self._blocks, (start, 2**63)) - 1
        if (
            index < 0 or self._blocks[index][1] <= start
        ):  # pyarrow reads past some old writers' ends
            return self._fetch([(start, stop)]).result()[0]
        block = self._blocks[index]
        for wanted in (block, self._next.get(block)):
            if wanted and wanted not in self._fetches:
                self._request([wanted])
        if block in self._previous:
            self._fetches.pop(self._previous[block], None)
        future, place = self._fetches[block]
        return future.result()[place][start - block[0] : stop - block[0]]


def _blocks_of(ranges: Sequence[Range]) -> list[Range]:
    gap = min(sum(stop - start for start, stop in ranges) // (WASTE * len(ranges) or 1), MAX_GAP)
    joined = coalesced(ranges, gap, REQUEST_BYTES)
    return [block for whole in joined for block in blocks(whole, REQUEST_BYTES)]


def _requests(ordered: list[Range]) -> list[list[Range]]:
    """The blocks, grouped where they lie close enough to share a request."""
    groups: list[list[Range]] = []
    for start, stop in ordered:
        is_near = groups and (start - groups[-1][-1][1]) * WASTE <= stop - start
        if is_near and stop - groups[-1][0][0] <= REQUEST_BYTES:
            groups[-1].append((start, stop))
        else:
            groups.append([(start, stop)])
    return groups
