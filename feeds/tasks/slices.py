"""Slices: fixed runs of a window's order, each of which goes through the later stages alone.

A slice's rows depend on nothing but its place, so any task may run any of them.
"""

import contextlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from feeds.columns.rows import RowQueue, Rows, peeked
from feeds.core.errors import FeedError, StateError
from feeds.core.tally import Tally
from feeds.order.layout import Layout
from feeds.stages.base import Calls, Context, Trial
from feeds.stages.functions import FEW_ROWS, TRIED_ROWS
from feeds.stages.measured import MeasuredStage
from feeds.stages.resources import asked_by, in_actors
from feeds.tasks.chain import Chain
from feeds.tasks.pools import Quota, Window
from feeds.tasks.rounds import Key, Probe, Round

# These decide where slices end, which seeds, `pack` and `bucket` follow. Order 2 relies on them.
SLICE_BYTES = 4 << 20
STRETCH_BYTES = 32 << 20  # where a stage needs its neighbours
PROBE_BYTES = 32 << 10  # fewer say too little about rows that vary

ROWS_TO_FIND_TYPES = (128, 1024, 8192)  # while a column has had only nulls and empty lists


@dataclass(frozen=True, kw_only=True)
class Slices:
    """Some consecutive slices of a window, with the rounds that hold their rows."""

    window: Window
    key: Key
    next_key: Key
    start: int
    skip: int  # rows of the first slice that come before `key`
    stop: int
    size: int
    rounds: list[Round]
    probe: Probe | None
    check: int
    tally: Tally = field(default_factory=Tally)
    error: FeedError | None = None  # that reading met after these rows

    def each(self) -> Iterator[tuple[int, Iterator[Rows]]]:
        """Each slice's start, and its rows. Use them up before going on."""
        queue = RowQueue(self._pieces())
        for start in range(self.start, self.stop, self.size):
            parts = queue.parts(min(self.size, self.stop - start))
            yield start, parts
            deque(parts, maxlen=0)
        if self.error:
            raise self.error

    def _pieces(self) -> Iterator[Rows]:
        for one in self.rounds:
            first, rows = one.header.key.offset, one.header.rows
            if (start := max(self.start - first, 0)) < (stop := min(self.stop - first, rows)):
                yield one.between(start, stop).each(lambda column: column.in_turn())


@dataclass(frozen=True, kw_only=True)
class SliceStages:
    choosing: Chain  # up to the last stage that chooses or orders rows
    making: Chain  # the rest, which give a row for each row
    layout: Layout
    feed: tuple[int, ...] = ()  # as in a Context
    is_bucketed: bool = False
    only_chooses: bool = False  # a probe still tries all the stages, so slices keep their size
    rows: int  # in a slice, at most
    multiple: int = 1  # of which a slice's rows are: a batch size that a stage was given
    most_bytes: int | None = None  # None where slices must be the same for any functions

    @property
    def is_plain(self) -> bool:
        """Whether each row gives one row in its place. A cursor then shows nothing of slices."""
        return not self.choosing.stages and not self.is_bucketed

    @property
    def resources(self) -> dict[str, float]:
        return asked_by(self.choosing.stages + ([] if self.only_chooses else self.making.stages))

    @property
    def in_actors(self) -> bool:
        return in_actors(self.resources)

    def run(self, pieces: Iterator[Rows], context: Context) -> Iterator[Rows]:
        chosen = self.choosing.run(pieces, context)
        return chosen if self.only_chooses else self.making.run(chosen, context)

    def context(self, slices: Slices, start: int, tally: Tally) -> Context:
        quotas, tried = slices.window.quotas, slices.probe.trials if slices.probe else {}
        return Context(
            epoch=slices.window.epoch,
            place=(slices.window.number, start, 0, 0),  # longer than any pool's
            feed=self.feed,
            calls=replace(Calls.of(self.layout), tried=tried),
            tally=tally,
            quota={n: _left(quota, start, slices.size) for n, quota in quotas.items()},
        )

    def size(self, probe: Probe | None) -> int:
        rows = self.rows
        if probe and self.most_bytes:
            fitting = max(self.most_bytes // max(probe.row_bytes, 1), 1)
            rows = min(rows, 1 << fitting.bit_length() - 1)
        return max(rows // self.multiple, 1) * self.multiple

    def probe(self, window: Window, pieces: Iterator[Rows]) -> tuple[Probe | None, Iterator[Rows]]:
        """Tries functions and decoders on a few rows. An error is left for its own slice."""
        functions = self.choosing.functions + self.making.functions
        is_given = all(stage.batch_rows for stage in functions) and self.most_bytes == SLICE_BYTES
        stages = self.choosing.stages + self.making.stages
        measured = {str(stage) for stage in stages if isinstance(stage, MeasuredStage)}
        if in_actors(asked_by(stages)) or (is_given if functions else not measured):
            return None, pieces
        first, pieces = peeked(pieces, FEW_ROWS)
        found = None
        for count in (TRIED_ROWS, FEW_ROWS) if sum(map(len, first)) >= FEW_ROWS else ():
            if trials := self._trials(window, first, count):
                nbytes = max(trial.nbytes for trial in trials.values())
                found = Probe(nbytes // count, trials)
                if len(trials.keys() - measured) == len(functions) and nbytes > PROBE_BYTES:
                    break
        for count in ROWS_TO_FIND_TYPES:
            if not found or all(trial.is_sure for trial in found.trials.values()):
                break
            first, pieces = peeked(pieces, count)
            for token, more in self._trials(window, first, count).items():
                found.trials.get(token, more).settle(more.known, is_sure=more.is_sure)
        return found, pieces

    def _trials(self, window: Window, first: list[Rows], count: int) -> dict[str, Trial]:
        calls = Calls(most_rows=self.layout.call_rows, first_rows=min(count, FEW_ROWS))
        context = Context(
            epoch=window.epoch,
            place=(window.number,),
            calls=calls,
            tally=Tally(),
            quota=dict.fromkeys(window.quotas, count),
        )
        with contextlib.suppress(FeedError):
            deque(
                self.making.run(self.choosing.run(RowQueue(first).parts(count), context), context),
                maxlen=0,
            )
        return {token: trial for token, trial in calls.found.items() if trial.nbytes}


class Slicer:
    """Takes a window's rounds in order, and hands out its slices from `key` on."""

    def __init__(self, stages: SliceStages, window: Window, key: Key) -> None:
        self._stages, self._window, self._key = stages, window, key
        self._position = key.start
        self._rounds: list[Round] = []
        self._rows = 0  # that have been added
        self._is_whole = False
        self._tally = Tally()
        self._error: FeedError | None = None
        self._probe: Probe | None = None
        self._size = self._check = 0
        self.is_done = False

    def add(self, one: Round) -> None:
        header = one.header
        if not self._size:
            self._probe, self._check = header.probe, header.check
            self._size = self._key.slice_rows or self._stages.size(header.probe)
            self._position -= self._position % self._size
        self._tally.add(header.tally)
        self._error = header.error
        self._is_whole = header.ends_window or bool(header.error)
        self._rows += header.rows
        if header.rows and self._rows > self._position:
            self._rounds.append(one)

    @property
    def position(self) -> int:
        return self._position

    @property
    def row_bytes(self) -> int:
        """As far as the probe tells."""
        return self._probe.row_bytes if self._probe else 0

    def cut(self, rows: int) -> Slices | None:
        """About that many rows, and a slice at least. None if it needs another round first."""
        if not (size := self._size):
            return None
        start, begin = self._position, max(self._position, self._key.start)
        limit = min((_end(quota, size) for quota in self._window.quotas.values()), default=2**62)
        stop = min(start + max(rows // size, 1) * size, limit)
        if stop >= self._rows and not self._is_whole:
            return None
        error = self._error if stop >= self._rows else None
        if error:  # a slice that the error has cut short is not run
            stop = max(self._rows // size * size, start)
        elif begin and begin >= min(self._rows, limit):
            error = StateError(
                f"The state points at row {begin:,} of a window that has {self._rows:,}. If a "
                "function's code has changed, call reset() to start the epoch again."
            )
        self.is_done = bool(error) or stop >= min(self._rows, limit)
        self._position = stop = min(stop, self._rows)
        rounds = [one for one in self._rounds if one.header.key.offset < stop]
        self._rounds = [
            one for one in self._rounds if one.header.key.offset + one.header.rows > stop
        ]
        return Slices(
            window=self._window,
            key=self._key._replace(start=begin),
            next_key=self._window.next_key if self.is_done else self._key._replace(start=stop),
            start=start,
            skip=begin - start,
            stop=stop,
            size=size,
            rounds=rounds,
            probe=self._probe,
            check=self._check,
            tally=self._tally.drain(),
            error=error,
        )

    def cut_all(self, rounds: Iterator[Round], rows: int) -> Iterator[Slices]:
        while not self.is_done:
            if slices := self.cut(rows):
                yield slices
            else:
                self.add(next(rounds))


def _left(quota: Quota, start: int, size: int) -> int:
    reached = start * quota.growth if quota.reached is None else int(quota.reached[start // size])
    return max(quota.rows - reached, 0)


def _end(quota: Quota, size: int) -> int:
    """Where in the window the slices end that have any row to pass."""
    if quota.reached is not None:
        return int(np.searchsorted(quota.reached, quota.rows)) * size
    return -(-quota.rows // max(quota.growth * size, 1)) * size
