"""One read of a feed inside a dealer: from some place on, through every later epoch."""

import asyncio
import time
from collections.abc import AsyncIterator, Coroutine, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from feeds.core.errors import FeedError
from feeds.planner.opening import with_opening
from feeds.planner.plan import Plan
from feeds.planner.runner import Needs
from feeds.runtime.ray import cluster
from feeds.runtime.ray.freeing import hurry_deletion, is_worth_hurrying
from feeds.runtime.ray.kept import KeptRounds
from feeds.runtime.ray.requests import Form, Waiting
from feeds.runtime.ray.tickets import MIN_ALLOWANCE, Changes, Ticket, Tickets
from feeds.runtime.server import Delivery
from feeds.runtime.sparing import Sparing
from feeds.tasks.pools import Pool, Window
from feeds.tasks.rounds import Cost, Key, Lost, Round, merged
from feeds.tasks.slices import Slicer
from feeds.tasks.work import as_feed_error

FIRST_POOLS_AHEAD = 2
TASK_SECONDS = 1.0  # Ray Data costs a worker and its owner some 50 ms a task
LAST_TASK_SECONDS = 0.3
MIN_TASK_BYTES, MAX_TASK_BYTES = 32 << 20, 48 << 20  # that come of slices
BLOCK_BYTES = 56 << 20  # a round costs Ray some 10 ms, so most tasks give only one
CAPACITY_LIFETIME_S = 2.0


@dataclass
class _Started:
    """A window whose tasks are being submitted."""

    window: Window
    key: Key
    first: int  # pools of this read before it
    tickets: list[Ticket]
    is_fused: bool = False  # its one task runs the slices too


class Read:
    """Lives on the dealer's event loop. Tasks start only as the furthest rank moves on."""

    def __init__(
        self, name: int, plan: Plan, form: Form, delivery: Delivery, dealer: int, origin: Key
    ) -> None:
        self.form, self.origin = form, origin
        self.kept = KeptRounds(origin)
        self.failure: FeedError | None = None
        self.changes = Changes()
        self.dealable = Changes()  # apart, so that hundreds of waiting ranks are seldom woken
        self._plan, self._options = plan, delivery.options
        self._offer, self._offer_time = cluster.capacity(plan.needs), time.monotonic()
        # Several ranks must agree on the rounds. For one, fewer are less work for Ray Data.
        room = int(self._offer.object_store_bytes / 6) if form.seating.ranks == 1 else 0
        self._work = work = plan.work(
            form.seating,
            expand_late=delivery.options.expand_late,
            round_bytes=room,
            block_bytes=BLOCK_BYTES,
        )
        self._prefetched = form.seating.ranks * delivery.options.prefetched_bytes
        self._dealer = dealer
        self._ahead = self._options.pools_ahead or FIRST_POOLS_AHEAD
        self._wanted = plan.pools  # pools of this read that are needed now
        self._welcome = 0  # and those that have room, as the rounds before them have gone
        self._cost: Cost | None = None
        self._sparing = Sparing()
        self._awaited: Ticket | None = None  # the task for which the ranks wait, last of all
        self._windows: asyncio.Queue[_Started] = asyncio.Queue()
        self._finals: list[tuple[Tickets, Ticket]] = []  # whose rounds go to the ranks, in order
        remembered = 0 if plan.is_made_in_turn else 2 * plan.pools + 8  # a mix's pools hold blocks
        self.runs = [Tickets((name, 0), work, plan.needs, self.changes, self.fail, remembered)]
        self._loops = [self._guarded(self._submit_pools()), self._guarded(self._keep_rounds())]
        if work.slice_stages:
            asked = work.slice_stages.resources if work.slice_stages.in_actors else None
            fitting = self._offer.share_of_store // (self._offer.slots + 3)
            nbytes = min(max(fitting, MIN_TASK_BYTES), MAX_TASK_BYTES) * min(form.seating.nodes, 4)
            needs = Needs(asked or plan.needs.resources, nbytes)
            self.runs.append(Tickets((name, 1), work, needs, self.changes, self.fail, 0))
            self._loops.append(self._guarded(self._submit_slices()))

    @property
    def bytes_behind(self) -> int:
        """To keep for slower ranks. Even ranks in step ask for rounds a whole prefetch apart."""
        least = max(2 * self._plan.needs.nbytes, MIN_ALLOWANCE)
        return max(min(least + self._prefetched, self._capacity().share_of_store), least)

    def cause_of_wait(self) -> Waiting:
        ticket = self._awaited
        return Waiting(ticket.needs if ticket else None, not ticket or ticket.has_started)

    def fail(self, error: FeedError) -> None:
        self.failure = self.failure or error
        self.dealable.notify()

    def close(self) -> None:
        self.fail(Lost("its read has ended"))
        self.kept.rounds.clear()
        while self._loops:  # a cancelled task keeps its frames, and with them their rounds
            self._loops.pop().cancel()
        for run in self.runs:
            run.close()

    def _guarded(self, loop: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        def report(task: "asyncio.Task[None]") -> None:
            if not task.cancelled() and (error := task.exception()):
                self.fail(as_feed_error(error))

        task = asyncio.create_task(loop)
        task.add_done_callback(report)
        return task

    def _own_windows(self) -> Iterator[list[Pool]]:
        own = self._plan.windows_from(self.origin, lambda k: self.form.dealer_of(k) == self._dealer)
        return with_opening(own, self._plan, self._work)

    async def _submit_pools(self) -> None:
        windows, submitted, epoch = self._own_windows(), 0, self.origin.epoch
        while True:
            await self.changes.until(partial(self._may_start, submitted, False))
            try:
                pools = await asyncio.to_thread(next, windows)
            except Exception:  # it is due only once the ranks need that window
                await self.changes.until(lambda n=submitted: n < self._wanted)  # type: ignore[misc]
                raise
            window = pools[0].window
            key = self.origin if self.origin[:2] == window.key[:2] else window.key
            started = _Started(
                window, key, submitted, [], key == window.key and self._is_cheap(window)
            )
            self._windows.put_nowait(started)
            self.runs[0].expect(len(pools))
            is_spared, epoch = epoch == self.origin.epoch < window.epoch, window.epoch
            if epoch > self.origin.epoch + self.form.dealers:  # the read may end with its first
                await self.changes.until(lambda: self.kept.lead.epoch > self.origin.epoch)
            for pool in pools:
                await self.changes.until(partial(self._may_start, submitted, is_spared))
                started.tickets.append(self.runs[0].submit([pool] if started.is_fused else pool))
                submitted += 1
                self.changes.notify()

    def _may_start(self, pool: int, is_spared: bool) -> bool:
        if is_spared and self._sparing.lasts():
            return pool < self._wanted
        return pool < max(self._wanted, self._welcome) + self._ahead

    async def _next_window(self, after: _Started | None) -> _Started:
        """It waits until all the window's pools have been submitted."""
        self._want(after.first + after.window.pools + 1 if after else 1)
        started = await self._windows.get()
        self._want(started.first + started.window.pools)
        await self.changes.until(lambda: len(started.tickets) == started.window.pools)
        if after and not all(ticket.is_announced for ticket in started.tickets):
            self._read_further_ahead()
        return started

    async def _next_round(self, run: Tickets, tickets: list[Ticket]) -> Round:
        for ticket in tickets:
            self._awaited = ticket
            await self.changes.until(lambda one=ticket: one.is_announced)  # type: ignore[misc]
        for ticket in tickets:
            self._awaited = ticket
            await run.collect(ticket)
        one = merged([ticket.take() for ticket in tickets])
        self.changes.notify()
        return one

    async def _pool_rounds(self) -> AsyncIterator[Round]:
        started = None
        while True:
            started = await self._next_window(started)
            began, nbytes = time.monotonic(), 0
            for number in range(2**62):
                self._make_way(started, number / self._work.rounds)
                one = await self._next_round(self.runs[0], started.tickets)
                is_last, nbytes = one.header.is_last, nbytes + one.header.nbytes
                yield one
                del one  # or it would stay in the store until the next window is whole
                if is_last:
                    break
            for ticket in started.tickets:
                self.runs[0].finish(ticket)
            if is_worth_hurrying(nbytes, time.monotonic() - began):
                asyncio.get_running_loop().run_in_executor(None, hurry_deletion)

    async def _submit_slices(self) -> None:
        started, stages = None, self._work.slice_stages
        assert stages
        while True:
            await self.changes.until(self._has_room)
            started = await self._next_window(started)
            if started.is_fused:
                self._add_final(self.runs[0], started.tickets[0])
                continue
            slicer = Slicer(stages, started.window, started.key)
            while not slicer.is_done:
                await self.changes.until(self._has_room)
                if slices := slicer.cut(self._rows_for_a_task(slicer, started.window)):
                    self._add_final(self.runs[1], self.runs[1].submit(slices))
                    self._make_way(
                        started, 1.5 * slicer.position / max(started.window.stored_rows, 1)
                    )
                else:
                    slicer.add(await self._next_round(self.runs[0], started.tickets))
                del slices
            for ticket in started.tickets:
                self.runs[0].finish(ticket)

    async def _slice_rounds(self) -> AsyncIterator[Round]:
        while True:
            await self.changes.until(lambda: self._finals)
            run, ticket = self._finals[0]
            one = await self._next_round(run, [ticket])
            self._cost = one.header.cost or self._cost
            if one.header.is_last:
                del self._finals[0]
                run.finish(ticket)
            yield one
            del one

    async def _keep_rounds(self) -> None:
        rounds = self._slice_rounds() if self._work.slice_stages else self._pool_rounds()
        while True:
            await self.changes.until(lambda: self.kept.is_behind)
            one = await anext(rounds)
            if isinstance(error := one.header.error, Lost):
                raise error
            self._warn_of_spilling(one)
            if (spared := self._sparing.note_round()) is not None:
                asyncio.get_running_loop().call_later(spared + 0.01, self.changes.notify)
            self.kept.put(one)
            self.dealable.notify()
            if error:
                return
            del one

    def _add_final(self, run: Tickets, ticket: Ticket) -> None:
        self._finals.append((run, ticket))
        self.changes.notify()

    def _has_room(self) -> bool:
        run = self.runs[1]
        offer = run.offer or self._capacity()
        # Until the cost is known, tasks are too short to be worth queuing.
        most = offer.most_tasks_ahead(run.needs) if self._cost else offer.slots
        most = self._options.pools_ahead or most
        return len(self._finals) <= most // self.form.dealers

    def _rows_for_a_task(self, slicer: Slicer, window: Window) -> int:
        """Until the cost is known, a task has one slice, for a quick first batch."""
        if not (cost := self._cost):
            return 0
        by_size = self.runs[1].needs.nbytes / max(cost.nbytes, slicer.row_bytes, 1)
        seconds = TASK_SECONDS
        if window.ends_epoch and window.epoch == self.origin.epoch:
            # It may be the only epoch. Ever shorter tasks let all workers end it together.
            left = (window.stored_rows - slicer.position) * cost.seconds
            share = left / max(self._capacity().slots, 1)
            seconds = min(max(share, LAST_TASK_SECONDS), seconds)
            if left < 1.5 * LAST_TASK_SECONDS:  # what remained would not be worth a task
                seconds = TASK_SECONDS
        return int(min(seconds / max(cost.seconds, 1e-9), by_size))

    def _is_cheap(self, window: Window) -> bool:
        if not (cost := self._cost) or window.pools > 1 or self.runs[1].needs.in_actors:
            return False
        rows = window.stored_rows
        return rows * cost.seconds < TASK_SECONDS and rows * cost.nbytes < MIN_ALLOWANCE

    def _make_way(self, started: _Started, share: float) -> None:
        """The next window's pools take the place of the share of this one that has gone."""
        if (pools := started.window.pools) == 1:
            return
        self._welcome = max(self._welcome, started.first + pools + int(min(share, 1) * pools))
        self.changes.notify()

    def _want(self, pools: int) -> None:
        if pools > self._wanted:
            self._wanted = pools
            self.changes.notify()

    def _read_further_ahead(self) -> None:
        """The ranks are faster than the tasks."""
        most = max(self._capacity().most_tasks_ahead(self._plan.needs) // self.form.dealers, 1)
        self._ahead = self._options.pools_ahead or min(2 * self._ahead, most)
        self.changes.notify()

    def _warn_of_spilling(self, one: Round) -> None:
        window, store = self._plan.window_bytes, self._capacity().object_store_bytes
        if self._plan.pools > 1 and 0 < 0.8 * store < window and not one.header.key.offset:
            one.header.tally.warn(
                "spilling",
                f"The shuffle's window of {window >> 20:,} MiB does not fit in Ray's object store "
                f"of {int(store) >> 20:,} MiB, so it spills to disk. The order is the same. For "
                "more speed, give Ray more object_store_memory, or shuffle a smaller window.",
            )

    def _capacity(self) -> cluster.Capacity:
        if time.monotonic() - self._offer_time > CAPACITY_LIFETIME_S:
            self._offer, self._offer_time = cluster.capacity(self._plan.needs), time.monotonic()
        return self._offer
