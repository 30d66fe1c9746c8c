"""The tasks of a loader in its own process, without Ray."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial

from feeds.core.errors import FeedError
from feeds.order.dealing import Seating
from feeds.order.layout import Layout
from feeds.planner.opening import SHARE, with_opening
from feeds.planner.plan import Plan
from feeds.planner.runner import HERE
from feeds.runtime.local_slices import SliceRunner
from feeds.runtime.server import Delivery, Server, Stopped
from feeds.runtime.sparing import Sparing
from feeds.tasks.pools import Pool
from feeds.tasks.rounds import Key, Round
from feeds.tasks.slices import Slicer
from feeds.tasks.work import Work, merged_rounds

READERS = 2  # threads; decoding and shuffling leave the GIL
# A pool's rounds share its memory, so reading a window ahead takes that of two. A loop that gets
# through rows this quickly would gain little by it.
QUICK_BYTES_PER_S = 1 << 30


class LocalServer(Server):
    def __init__(self, delivery: Delivery, *, reads_ahead: bool = True) -> None:
        """Without `reads_ahead`, all work is done on the calling thread, when asked for."""
        self._delivery, self._reads_ahead = delivery, reads_ahead
        self._plans: dict[Layout, Plan] = {}

    def seating(self, stop: threading.Event) -> Seating:
        return self._delivery.seating

    def reading(self, layout: Layout, stop: threading.Event) -> Callable[[Key], Round]:
        plan, delivery = self._plan(layout), self._delivery
        work = plan.work(delivery.seating, expand_late=delivery.options.expand_late)
        if delivery.seating.ranks == 1 and 1 < work.rounds < SHARE and not work.slice_stages:
            # The loader asks for the next window as it begins the last round, which is then short.
            work = replace(work, rounds=SHARE - 1)
        read = _Read(plan, work, stop, self._reads_ahead)
        rounds: Iterator[Round] | None = None

        def next_round(key: Key) -> Round:
            nonlocal rounds
            rounds = rounds or read.of_window(key)
            if (one := next(rounds)).header.ends_window:
                rounds = None
            return one

        return next_round

    def rows(self, layout: Layout, epoch: int) -> int:
        return self._plan(layout).total_rows(epoch)

    def _plan(self, layout: Layout) -> Plan:
        if layout not in self._plans:
            self._plans[layout] = Plan(self._delivery.recipe, layout, HERE)
        return self._plans[layout]


class _Read:
    def __init__(self, plan: Plan, work: Work, stop: threading.Event, reads_ahead: bool) -> None:
        self._plan, self._work, self._stop = plan, work, stop
        # A user's function need not be safe to call from two threads.
        has_function = any(stage.function for stage in plan.recipe.stages[: plan.border])
        threads = 1 if has_function else READERS
        self._readers = ThreadPoolExecutor(threads, "feeds-read") if reads_ahead else None
        self._started: dict[tuple[int, int, int], Future[deque[Round]]] = {}
        self._slices = SliceRunner(work, stop, reads_ahead)
        self._sparing, self._first_epoch = Sparing(), 0
        self._windows: Iterator[list[Pool]] | None = None

    def of_window(self, key: Key) -> Iterator[Round]:
        plan, work = self._plan, self._work
        if self._windows is None:
            self._windows = with_opening(plan.windows_from(key), plan, work)
            self._first_epoch = key.epoch
        if (pools := next(self._windows))[0].is_opening:
            run = self._readers.map if self._readers else map
            yield from merged_rounds(
                list(map(_drained, run(partial(_read, work, self._stop), pools)))
            )
            pools = next(self._windows)
        rounds = self._of_pools(pools)
        if not work.slice_stages:
            yield from rounds
            return
        yield from self._slices.of_window(Slicer(work.slice_stages, pools[0].window, key), rounds)

    def _of_pools(self, pools: list[Pool]) -> Iterator[Round]:
        if len(pools) == 1 or not self._readers:
            yield from self._work.rounds_here(pools)
            return
        following = cache(partial(self._plan.window, *pools[0].window.next_key[:2]))
        window = pools[0].window
        is_spared = window.ends_epoch and window.epoch == self._first_epoch

        def make_way(done: int) -> None:
            """The next window is read as this one goes."""
            is_quick = time.monotonic() - began < self._plan.window_bytes / QUICK_BYTES_PER_S
            if not (is_quick or (is_spared and self._sparing.lasts())):
                gone = len(following()) * done // (self._work.rounds - 1)
                self._start(following()[: gone + READERS])

        self._start(pools)
        read = [self._started.pop(_name(pool)).result() for pool in pools]
        began = time.monotonic()
        for done, one in enumerate(merged_rounds([_drained(rounds) for rounds in read]), 1):
            self._sparing.note_round()
            yield one
            del one
            if done < self._work.rounds:
                with contextlib.suppress(FeedError):  # it is due only once that window is
                    make_way(done)

    def _start(self, pools: list[Pool]) -> None:
        assert self._readers
        for pool in pools:
            if _name(pool) not in self._started and pool.window.pools > 1:
                self._started[_name(pool)] = self._readers.submit(
                    _read, self._work, self._stop, pool
                )


def _name(pool: Pool) -> tuple[int, int, int]:
    return pool.window.epoch, pool.window.number, pool.number


def _read(work: Work, stop: threading.Event, pool: Pool) -> deque[Round]:
    if stop.is_set():
        raise Stopped
    return deque(work.of_pool(pool))


def _drained(rounds: deque[Round]) -> Iterator[Round]:
    while rounds:
        yield rounds.popleft()
