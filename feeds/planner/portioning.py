"""One feed of a mix as portions, in order, from jobs that are started as they come near.

How the work is cut into jobs goes by measured costs, and changes no portion's rows.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

from feeds.core.tally import Tally
from feeds.planner.jobs import Jobs
from feeds.planner.runner import HERE
from feeds.tasks.pools import Pool, Window
from feeds.tasks.portions import (
    NO_HEADER,
    FeedWork,
    Made,
    Portion,
    portions_of_rounds,
    read_again,
    read_stored,
)
from feeds.tasks.rounds import Header, Key, Round
from feeds.tasks.slices import Slicer
from feeds.tasks.work import Work, merged_rounds

TASK_SECONDS = 0.5
TASK_BYTES = 64 << 20
MAX_WINDOWS_IN_JOB = 256


@dataclass(eq=False)
class _Opened:
    """A window whose pools are being read; or some small ones, which one job takes whole."""

    window: Window
    key: Key
    stored: float  # rows behind the portions that have not arrived
    pools: list["Future[Made]"] = field(default_factory=list)
    slicer: Slicer | None = None
    rows: int = 0  # that its pools gave
    due: deque[tuple["Future[Made]", float]] = field(default_factory=deque)  # with stored rows


class Portioner:
    def __init__(
        self,
        work: Work,
        windows: Iterator[list[Pool]],
        key: Key,
        jobs: Jobs,
        *,
        measured: str | None,
        row_bytes: int,
        job_bytes: int,
        keeps: bool,
    ) -> None:
        """With `keeps`, all the windows have the same stored rows, which are read once."""
        self._stages, self._windows, self._key, self._jobs = work.slice_stages, windows, key, jobs
        self._is_costly = any(stage.is_costly for stage in work.pool_stages.chain.stages)
        may_be_large = self._is_costly or work.slice_stages  # as it may hold a tokenizer
        self._work = FeedWork((jobs.run if may_be_large else HERE).shared(work), measured)
        self.stored_row_bytes, self._job_bytes, self._keeps = row_bytes, job_bytes, keeps
        self._next: list[Pool] | None = None
        self._latest: Window | None = None  # that was opened
        self._opened: deque[_Opened] = deque()
        self._reading: Future[Made] | None = None
        self._kept: list[Round] = []
        self._arrived: deque[tuple[Portion, Round]] = deque()
        self._stored = self._seconds = self._nbytes = 0.0  # of all that have arrived
        self.tally = Tally()  # of what is no portion's

    @property
    def row_bytes(self) -> float:
        """What a stored row takes, or is made into."""
        return max(self._nbytes / max(self._stored, 1), self.stored_row_bytes)

    def request(self, rows: float, last_epoch: float, *, is_early: bool) -> None:
        """Starts what gives that many more stored rows. `is_early` says that nobody waits yet."""
        self._collect()
        ahead = sum(portion.stored for portion, _ in self._arrived)
        for opened in self._opened:
            self._slice(opened, rows - ahead, is_early)
            ahead += max(opened.stored, 1)
        if is_early and self._latest and not self._latest.ends_epoch:
            rows = max(rows, self._latest.stored_rows / 4)  # a large window takes a while to read
        while ahead + 0.5 < rows and (new := self._open(rows - ahead, last_epoch)):
            self._opened.append(new)
            self._slice(new, rows - ahead, is_early)
            ahead += max(new.stored, 1)

    def request_following(self, last_epoch: float) -> None:
        """Starts the window after the one that is being read."""
        if len(self._opened) == 1 and (new := self._open(1, last_epoch)):
            self._opened.append(new)

    def next_arrived(self) -> tuple[Portion, Round] | None:
        """With the round that has its rows."""
        self._collect()
        return self._arrived.popleft() if self._arrived else None

    def _collect(self) -> None:
        while self._opened:
            opened = self._opened[0]
            if not self._stages and opened.pools and all(one.done() for one in opened.pools):
                rounds = self._rounds(opened)
                portions = list(portions_of_rounds(opened.window, rounds))
                self._note(portions, [_without_needless_header(one) for one in rounds])
            while opened.due and opened.due[0][0].done():
                future, stored = opened.due.popleft()
                portions, blocks = future.result()
                opened.stored -= stored
                rounds = [self._round(NO_HEADER, [block]) for block in blocks]
                self._note(portions, [rounds[one.block] for one in portions])
            if opened.pools or opened.due or (opened.slicer and not opened.slicer.is_done):
                return
            self._opened.popleft()

    def _note(self, portions: list[Portion], rounds: list[Round]) -> None:
        self._arrived += zip(portions, rounds, strict=True)
        self._stored += sum(portion.stored for portion in portions)
        self._seconds += sum(portion.seconds for portion in portions)
        self._nbytes += sum(portion.nbytes for portion in portions)

    @property
    def _job_rows(self) -> float:
        """The stored rows that are worth a job; none until a slice has shown its cost."""
        if (self._stages or self._is_costly) and not self._seconds:
            return 0
        by_time = TASK_SECONDS * self._stored / self._seconds if self._seconds else math.inf
        return min(self._job_bytes / self.row_bytes, by_time)

    def _size(self, rows: float) -> float:
        """As a share of a task."""
        seconds = rows * self._seconds / max(self._stored, 1)
        return max(rows * self.row_bytes / TASK_BYTES, seconds / TASK_SECONDS, 0.01)

    def _open(self, wanted: float, last_epoch: float) -> _Opened | None:
        if not (pools := self._peek(last_epoch)) or not self._has_stored(pools):
            return None
        window, key = pools[0].window, self._key_of(pools)
        opened = _Opened(window, key, 0)
        small: list[tuple[Key, list[Pool]]] = []
        while (
            (pools := self._peek(last_epoch))
            and opened.stored < wanted
            and opened.stored + pools[0].window.stored_rows < self._job_rows
            and len(small) < MAX_WINDOWS_IN_JOB
        ):
            small.append((self._key_of(pools), self._pop()))
            opened.stored += max(pools[0].window.stored_rows, 1)
        if small:
            job = self._jobs.add(partial(self._work.windows, small), self._size(opened.stored))
            opened.due.append((job, opened.stored))
            return opened
        opened.stored = window.stored_rows - min(key.start, window.stored_rows)
        size = 1 if self._is_costly else window.stored_rows * self.stored_row_bytes / TASK_BYTES
        size = max(size / window.pools, 0.01)
        opened.pools = [self._jobs.add(partial(self._work.pool, one), size) for one in self._pop()]
        return opened

    def _slice(self, opened: _Opened, wanted: float, is_early: bool) -> None:
        if self._stages and opened.pools and all(one.done() for one in opened.pools):
            opened.slicer = Slicer(self._stages, opened.window, opened.key)
            for one in self._rounds(opened):
                opened.slicer.add(one)
                opened.rows += one.header.rows
        stored_a_row = max(opened.window.stored_rows, 1) / max(opened.rows, 1)
        wanted -= sum(stored for _, stored in opened.due)
        while opened.slicer and not opened.slicer.is_done and wanted > 0:
            # Ahead of need, jobs grow to their full size.
            rows = min(self._job_rows, max(wanted, self._stored * is_early))
            slices = opened.slicer.cut(int(rows / stored_a_row))
            assert slices
            stored = (slices.stop - slices.start) * stored_a_row
            job = partial(self._work.slices, slices, opened.rows)
            opened.due.append((self._jobs.add(job, self._size(stored)), stored))
            wanted -= max(stored, 1)

    def _rounds(self, opened: _Opened) -> list[Round]:
        made, opened.pools = [future.result() for future in opened.pools], []
        return list(merged_rounds([self._rounds_of_pool(*one) for one in made]))

    def _rounds_of_pool(self, headers: list[Header], blocks: Sequence[object]) -> Iterator[Round]:
        rest = iter(blocks)
        return (self._round(header, list(islice(rest, header.blocks))) for header in headers)

    def _round(self, header: Header, blocks: list[object]) -> Round:
        return Round(header, blocks, self._jobs.run.load)

    def _key_of(self, pools: list[Pool]) -> Key:
        key = pools[0].window.key
        return self._key if self._key[:2] == key[:2] else key

    def _peek(self, last_epoch: float) -> list[Pool] | None:
        self._next = self._next or next(self._windows, None)
        return self._next if self._next and self._next[0].window.epoch <= last_epoch else None

    def _pop(self) -> list[Pool]:
        pools, self._next = self._next or [], None
        self._latest = pools[0].window
        if not self._kept:
            return pools
        kept = zip(pools, self._kept, strict=True)
        return [replace(pool, read=partial(read_again, stored)) for pool, stored in kept]

    def _has_stored(self, pools: list[Pool]) -> bool:
        """Whether the rows to keep, if any, have been read."""
        if not self._keeps or self._kept:
            return True
        size = max(pools[0].window.stored_rows * self.stored_row_bytes / TASK_BYTES, 0.01)
        job = partial(read_stored, [pool.read for pool in pools])
        self._reading = self._reading or self._jobs.add(job, size)
        if self._reading.done():
            self._kept = list(self._rounds_of_pool(*self._reading.result()))
            for header in (one.header for one in self._kept):
                self.tally.add(replace(header.tally, dropped=Tally().dropped))
        return bool(self._kept)


def _without_needless_header(one: Round) -> Round:
    """It would travel with each window of the mix. Only a merge needs one."""
    return replace(one, header=NO_HEADER) if one.header.pools is None else one
