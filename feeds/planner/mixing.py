"""The windows of a mix, each cut from its feeds' streams where the one before it ended."""

import contextlib
import math
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache, partial
from typing import NamedTuple, Protocol

import numpy as np

from feeds.core.errors import FeedError
from feeds.core.tally import Tally, checksum
from feeds.order import mixing
from feeds.order.arrays import Array, offsets_of
from feeds.order.cursor import Place, Standing
from feeds.order.mixing import Turns
from feeds.planner.jobs import Jobs
from feeds.planner.portioning import TASK_BYTES, Portioner
from feeds.planner.runner import Needs, Runner
from feeds.planner.streams import Drawn, Line, Stream
from feeds.planner.supply import Supply
from feeds.recipe.mixing import Trace, reweighted, trace_of
from feeds.recipe.recipe import Mix, Recipe
from feeds.tasks.pools import Pool, Window
from feeds.tasks.portions import Interleaver
from feeds.tasks.rounds import Key
from feeds.tasks.work import Work

MIN_JOB_BYTES = 1 << 20
MIN_WINDOWS_AHEAD = 2
SLOTS_A_WINDOW = 4  # that each window ahead keeps busy


class FeedPlan(Protocol):
    """The plan of a feed in the mix."""

    recipe: Recipe

    @property
    def is_read_alike(self) -> bool: ...
    def work(self) -> Work: ...
    def windows_from(self, key: Key) -> Iterator[list[Pool]]: ...
    def rest_of_epoch(self, key: Key) -> Iterator[list[Pool]]: ...
    def known_total(self, epoch: int) -> int | None: ...
    def total_rows(self, epoch: int) -> int: ...
    def stored_rows(self, epoch: int) -> Array | None: ...


# Gets the columns to make, and whether the feeds must have slices.
FeedPlans = Callable[[tuple[str, ...], bool], Sequence[FeedPlan]]


class StreamSupply(Supply):
    is_made_in_turn = True

    def __init__(self, recipe: Recipe, mix: Mix, plans: FeedPlans, run: Runner) -> None:
        self._recipe, self._mix, self._plans, self._run = recipe, mix, cache(plans), run
        self.dropped = Counter()
        is_costly = any(s.is_costly for _, own in recipe.sources() for s in own.stages)
        self._bytes_of = partial(
            mixing.window_bytes, is_costly=is_costly, is_shuffled=recipe.shuffle is not None
        )
        self.window_bytes = self._bytes_of(2**10)
        self._following: Key | None = None  # the epoch that was cut last

    def total(self, epoch: int) -> int | None:
        rows = self._rows(self._start(epoch))
        return None if rows is None else sum(mixing.rows_drawn(rows, self._mix.weights))

    def windows(
        self, key: Key, columns: Collection[str] | None, is_wanted: Callable[[Key], bool]
    ) -> Iterator[list[Pool]]:
        mix, trace = self._mix, trace_of(self._recipe, self._mix)
        schema = {n: field for n, field in mix.schema.items() if columns is None or n in columns}
        measured = mix.by or (trace.columns[0] if trace and trace.columns else None)
        made = tuple(n for n in mix.schema if n != "source" and (n in schema or n == measured))
        plans = self._plans(made, measured is not None)
        nothing = Interleaver(
            runs=[],
            begun=[],
            packed=trace.columns if trace else (),
            feeds=np.zeros(0, np.min_scalar_type(len(plans))),
            names=list(mix.parts),
            schema=schema,
            tally=Tally(),
        )
        key = Key(key.epoch, key.window, standing=key.standing)
        is_early, self._following = key == self._following, None
        needs = Needs(self._recipe.before(0).resources, TASK_BYTES)
        with contextlib.closing(Jobs(self._run, needs)) as jobs:
            start = partial(_Mixer, mix, plans, jobs, measured, self._bytes_of, is_early=is_early)
            mixer = None
            while True:
                try:
                    mixer = mixer or start(
                        key, key.standing if key.standing.places else self._start(key.epoch)
                    )
                    pool = _pool(key, mixer.cut(key.window), nothing, trace)
                except FeedError as error:  # it travels with the rows, and so is met at one step
                    window = _window(key, 0, is_last=True)
                    pool = Pool(window, 0, replace(nothing, error=error.with_traceback(None)))
                if pool.window.ends_epoch:
                    break
                standing = pool.window.next_standing
                if (standing.weights, standing.goes_round) != (mix.draws, bool(mix.weights)):
                    window = replace(pool.window, next_standing=reweighted(standing, mix))
                    pool, mixer = replace(pool, window=window), None
                key = pool.window.next_key
                yield [pool]
                del pool
                if mixer:
                    mixer.request_ahead(key.window)
        del mixer
        self._following = pool.window.next_key
        yield [pool]

    def _start(self, epoch: int) -> Standing:
        """With known counts, a feed goes on with the first of its epochs that it has not begun."""
        standing = self._mix.start(epoch)
        if not epoch or not self._mix.weights or not (rows := self._rows(self._mix.start(0))):
            return standing
        drawn = zip(mixing.rows_drawn(rows, self._mix.weights), rows, strict=True)
        places = tuple(Place(epoch * -(-count // max(size, 1))) for count, size in drawn)
        return standing._replace(places=places)

    def _rows(self, start: Standing) -> list[int] | None:
        """Of each feed's first lap, if they are known, and are what the weights count."""
        if self._mix.by:
            return None
        rows = []
        for plan, place, weight in zip(self._plans((), False), *start[:2], strict=True):
            count = plan.known_total(place.epoch) if weight else 0
            if count is None or (weight and start.goes_round and not count):
                return None  # reading tells what is wrong with an empty one
            rows.append(count)
        return rows


class _MixedWindow(NamedTuple):
    standing: Standing
    drawn: list[Drawn]  # of each feed
    tally: Tally
    next_standing: Standing | None  # None at the end of the epoch


class _Mixer:
    """The streams of a mix from one window on, for as long as its weights stay."""

    def __init__(
        self,
        mix: Mix,
        plans: Sequence[FeedPlan],
        jobs: Jobs,
        measured: str | None,
        bytes_of: Callable[[int], int],
        key: Key,
        standing: Standing,
        *,
        is_early: bool,
    ) -> None:
        """`is_early` says that no first step waits for it."""
        self._mix, self._jobs, self._measured, self._bytes_of = mix, jobs, measured, bytes_of
        self._epoch, self._standing = key.epoch, standing
        shares = mixing.shares_of(*standing.weights)
        feeds = enumerate(zip(plans, standing.places, standing.weights, strict=True))
        lines = {
            feed: self._line(plan, place)
            for feed, (plan, place, weight) in feeds
            if weight and (standing.goes_round or not place.lap)
        }
        # Where it is known from the start when the epoch ends, it has just the rows due by then.
        self._is_cut = standing.goes_round and all(line.rows is not None for line in lines.values())
        sizes = [lines[feed].rows or 0 if feed in lines else 0 for feed in range(len(plans))]
        drawn = mixing.rows_drawn(sizes, standing.weights) if self._is_cut else None
        self._streams = {
            feed: self._stream(feed, plans[feed], line, not drawn or drawn[feed] > sizes[feed])
            for feed, line in lines.items()
        }
        if is_early and jobs.slots:  # or the cores would idle between the first two windows
            for stream in self._streams.values():
                stream.request(0, self._most_bytes, in_lap=True)
            for stream in self._streams.values():
                stream.request_following()
        self._wait(Stream.has_head, 0, in_lap=True)
        for feed, stream in self._streams.items():
            stream.set_speed(shares[feed] if standing.goes_round else None)
        self._standing = self._standing_at(
            standing.clock, standing.until, key.window, standing.rows
        )

    def cut(self, number: int) -> _MixedWindow:
        standing, streams = self._standing, self._streams
        until: float = standing.until
        self._wait(partial(Stream.tells_of_end, moment=until), until, in_lap=True)
        end = self._end()
        if is_last := end is not None and end <= until:
            assert end is not None
            until = float(end)
            self._wait(partial(Stream.has_all, end=end, is_cut=self._is_cut), until)
        else:
            self._wait(partial(Stream.has_past, moment=until), until)
        drawn, tally = [Drawn() for _ in standing.places], Tally()
        for feed, stream in streams.items():
            drawn[feed] = stream.draw(until, end if self._is_cut else None, is_last=is_last)
            tally.add(stream.tally.drain())
        if not is_last:
            rows = standing.rows + sum(len(part) for own in drawn for part in own.moments)
            self._standing = self._standing_at(standing.until, 0, number + 1, rows)
        return _MixedWindow(standing, drawn, tally, None if is_last else self._standing)

    def request_ahead(self, number: int) -> None:
        """Of window `number`, which is the next. The first step does not wait for this."""
        if not self._jobs.slots:
            return
        standing, end = self._standing, self._end()
        moment = standing.until + min(number - 1, self._ahead) * (standing.until - standing.clock)
        for stream in self._streams.values():
            stream.request(float(min(moment, end or moment)), self._most_bytes, is_early=True)
        self._jobs.start()

    @property
    def _ahead(self) -> int:
        return max(self._jobs.slots // SLOTS_A_WINDOW, MIN_WINDOWS_AHEAD)

    @property
    def _most_bytes(self) -> int:
        """That a feed has under way, however few rows its filters keep."""
        return (self._ahead + 1) * self._bytes_of(2**10)

    def _end(self) -> Fraction | None:
        """The moment at which every feed has been through once, if that is known."""
        ends = [stream.first_lap_end for stream in self._streams.values()]
        known = [end for end in ends if end is not None]
        return max(known, default=Fraction()) if len(known) == len(ends) else None

    def _wait(
        self, is_ready: Callable[[Stream], bool], moment: float, *, in_lap: bool = False
    ) -> None:
        waiting = list(self._streams.values())
        while waiting := [stream for stream in waiting if not is_ready(stream)]:
            for stream in waiting:
                stream.request(moment, self._most_bytes, in_lap=in_lap)
            self._jobs.wait()

    def _standing_at(self, clock: int, until: int, number: int, rows: int) -> Standing:
        places = list(self._standing.places)
        for feed, stream in self._streams.items():
            places[feed] = stream.place
        if not until:
            nbytes = self._bytes_of(number)
            rate = math.fsum(stream.bytes_a_moment for stream in self._streams.values())
            until = clock + max(int(min(nbytes / max(rate, 1e-18), mixing.EVEN_EPOCH)), 1)
        return self._standing._replace(places=tuple(places), clock=clock, until=until, rows=rows)

    def _line(self, plan: FeedPlan, place: Place) -> Line:
        if self._standing.goes_round and self._mix.by:
            return Line(by_items=True, stored=None, rows=None)
        rows, stored = plan.known_total(place.epoch), None
        if rows is None and not self._standing.goes_round:
            stored = plan.stored_rows(place.epoch)
            rows = plan.total_rows(place.epoch) if stored is None else None
        return Line(
            by_items=False, stored=None if stored is None else offsets_of(stored), rows=rows
        )

    def _stream(self, feed: int, plan: FeedPlan, line: Line, may_repeat: bool) -> Stream:
        mix, standing = self._mix, self._standing
        name, place = list(mix.parts)[feed], standing.places[feed]
        key = Key(place.epoch, place.window, place.start, 0, place.slice_rows, place.inner)
        portioner = Portioner(
            plan.work(),
            plan.windows_from(key) if standing.goes_round else plan.rest_of_epoch(key),
            key,
            self._jobs,
            measured=self._measured,
            row_bytes=plan.recipe.row_bytes,
            job_bytes=max(int(TASK_BYTES * min(mix.shares[feed], 0.5)), MIN_JOB_BYTES),
            keeps=standing.goes_round and may_repeat and plan.is_read_alike,
        )
        salt = mixing.feed_salt(mix.seed, self._epoch, name)
        return Stream(name, portioner, place, line, salt, goes_round=standing.goes_round)


def _window(key: Key, rows: int, *, is_last: bool) -> Window:
    return Window(
        epoch=key.epoch,
        number=key.window,
        of_epoch=key.window + 1 if is_last else 2**62,
        pools=1,
        stored_rows=rows,
        turns=Turns(standing=key.standing),
        standing=key.standing,
    )


def _pool(key: Key, cut: _MixedWindow, nothing: Interleaver, trace: Trace | None) -> Pool:
    counts = [sum(map(len, own.moments)) for own in cut.drawn]
    moments = np.concatenate([np.zeros(0), *(part for own in cut.drawn for part in own.moments)])
    order = np.argsort(moments)
    if not np.diff(in_order := moments[order]).all():
        order = np.argsort(moments, kind="stable")  # which takes several times as long
    feeds = np.repeat(np.arange(len(counts), dtype=nothing.feeds.dtype), counts)[order]
    turns = Turns(standing=cut.standing, feeds=feeds if trace else None)
    if trace and trace.columns:
        lengths = np.concatenate([[], *(part for own in cut.drawn for part in own.lengths)])
        for first, own in zip(offsets_of(np.array(counts)), cut.drawn, strict=False):
            lengths[first : first + 1] -= own.items
        turns = replace(turns, lengths=lengths[order].astype(np.uint32), width=trace.width)
    checks = sorted(set().union(*(own.checks for own in cut.drawn)))
    window = replace(
        _window(key, len(feeds), is_last=not cut.next_standing),
        check=checksum([zlib.crc32(in_order.tobytes()), *checks]),
        turns=turns,
        next_standing=cut.next_standing or Standing(),
    )
    runs, begun = [own.runs for own in cut.drawn], [own.items for own in cut.drawn]
    return Pool(window, 0, replace(nothing, runs=runs, begun=begun, feeds=feeds, tally=cut.tally))
