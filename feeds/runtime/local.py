"""The tasks of a loader in its own process, without Ray."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, partial

from feeds.columns.base import Index
from feeds.columns.rows import Rows, concat_rows
from feeds.core.errors import FeedError
from feeds.core.tally import Tally
from feeds.core.warning import warn
from feeds.order.dealing import Seating
from feeds.order.layout import Layout
from feeds.planner.opening import SHARE, with_opening
from feeds.planner.plan import Plan
from feeds.planner.runner import HERE
from feeds.runtime.server import Delivery, Server, Stopped
from feeds.runtime.sparing import Sparing
from feeds.tasks.pools import Pool
from feeds.tasks.rounds import Key, Round
from feeds.tasks.slices import Slicer, Slices
from feeds.tasks.work import Work, merged_rounds

READERS = 2  # threads; decoding and shuffling leave the GIL
TASK_SECONDS = 0.05  # of slices in one round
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
        self._seconds_a_row = TASK_SECONDS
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
        slicer = Slicer(work.slice_stages, pools[0].window, key)
        while not slicer.is_done:
            if not (slices := slicer.cut(int(TASK_SECONDS / self._seconds_a_row))):
                slicer.add(next(rounds))
            elif _can_defer(work) and not slices.skip:
                yield from _deferred(work, slices)
            else:
                for one in work.of_slices(slices):
                    if cost := one.header.cost:
                        self._seconds_a_row = max(cost.seconds, 1e-9)
                    yield one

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


def _can_defer(work: Work) -> bool:
    stages, seating = work.slice_stages, work.seating
    if not stages or stages.only_chooses or not seating.calls_alone or seating.ranks == 1:
        return False
    is_bucketed = bool(work.batching and work.batching.bucket)
    return not is_bucketed and any(stage.is_costly for stage in stages.making.stages)


def _deferred(work: Work, slices: Slices) -> Iterator[Round]:
    """A slice's rounds before its row-for-row stages, which then run on the rank's rows alone."""
    stages = work.slice_stages
    assert stages
    ranks = work.seating.ranks
    early = replace(
        work,
        slice_stages=replace(stages, only_chooses=True),
        batching=None,
        seating=Seating(ranks, ranks),
        expand_late=True,
    )
    rounds = list(early.of_slices(slices))
    if len(rounds) > 1 and any(stage.varies_by_epoch for stage in stages.making.stages):
        yield from work.of_slices(slices)  # draws go by calls, which would span these rounds
        return
    row_bytes = slices.probe.row_bytes if slices.probe else 0
    for one in rounds:
        header = replace(
            one.header,
            in_runs=work.deals_in_runs(slices),
            expanded_bytes=max(one.header.expanded_bytes, row_bytes * one.header.rows),
        )
        yield _Unfinished(header, one.blocks, work=work, slices=slices)


@dataclass(eq=False, kw_only=True)
class _Unfinished(Round):
    work: Work
    slices: Slices
    _whole: list[Rows] = field(default_factory=list)

    def take(self, block: int, index: Index) -> Rows:
        stages = self.work.slice_stages
        assert stages
        if not any(stage.varies_by_epoch for stage in stages.making.stages):
            return self._finished(super().take(block, index))
        # Draws go by calls, so those must be the same on every rank.
        self._whole[:] = self._whole or [self._finished(super().take(block, slice(None)))]
        return self._whole[0].take(index)

    def _finished(self, rows: Rows) -> Rows:
        stages, tally = self.work.slice_stages, Tally()
        assert stages
        made = stages.making.run(
            iter([rows]), stages.context(self.slices, self.slices.start, tally)
        )
        finished = self.work.checked(concat_rows(list(made)), tally)
        for topic, message in tally.warnings.items():
            warn(message, topic)
        return finished
