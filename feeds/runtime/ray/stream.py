"""One read of a feed inside the dealer: from some pool on, through every later epoch."""

import asyncio
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ray

from feeds.core.errors import FeedError
from feeds.planner.program import Program
from feeds.runtime.ray import cluster
from feeds.runtime.ray.passes import task_failure
from feeds.runtime.ray.ray_data import Execution, Output
from feeds.runtime.ray.shelf import Shelf, Shelved
from feeds.runtime.server import Delivery, Waiting
from feeds.tasks.slabs import Block, Key, SlabMaker
from feeds.tasks.task import Pool

FIRST_POOLS_AHEAD = 2
MIN_TASK_BYTES = 64 << 20  # what a task may yield before it must wait for its readers
SLABS_AHEAD = 2  # of the lead, for a task past that allowance
CAPACITY_LIFETIME_S = 2.0


class Stream:
    """Lives on the dealer's event loop. Tasks start only as the furthest rank moves on."""

    def __init__(
        self, name: int, program: Program, maker: SlabMaker, start: Key, delivery: Delivery
    ) -> None:
        self.shelf = Shelf(start)
        self.needs = program.needs
        self.error: FeedError | None = None
        self.is_closed = False
        self._allowance = max(2 * self.needs.nbytes, MIN_TASK_BYTES)
        self._blocks = maker.seating.blocks
        self._prefetched = delivery.seating.ranks * delivery.options.prefetched_bytes
        self._most_ahead = delivery.options.pools_ahead
        self._ahead = delivery.options.pools_ahead or FIRST_POOLS_AHEAD
        self._offer, self._offer_time = cluster.capacity(self.needs), time.monotonic()
        self._pools: dict[int, tuple[int, int]] = {}  # by ticket; written by the planning thread
        self._lead_ticket = 0
        self._started = -1  # the ticket of the task whose outputs are arriving
        self._next_slab = 0
        self._partial: list[Output] = []
        self._changed = asyncio.Event()
        loop = asyncio.get_running_loop()
        dealer = ray.get_runtime_context().current_actor
        self._execution = Execution(
            _PacedWork(maker, dealer, name, self._allowance),
            self._noted(program.endless_pools(start.epoch, start.pool)),
            self._offer.task_options(self.needs),
            lambda output: loop.call_soon_threadsafe(self._receive, output),
        )

    @property
    def bytes_behind(self) -> int:
        """To keep for slower ranks. Even ranks in step ask for slabs a whole prefetch apart."""
        wanted = self._allowance + self._prefetched
        return max(min(wanted, self._capacity().share_of_store), self._allowance)

    def cause_of_wait(self) -> Waiting:
        is_planned = self._lead_ticket in self._pools
        return Waiting(self.needs if is_planned else None, self._started >= self._lead_ticket)

    def ask(self, rank: int, key: Key) -> None:
        before = self.shelf.lead
        self.shelf.ask(rank, key)
        if self.shelf.lead[:2] != before[:2]:
            self._advance()
            if key not in self.shelf.slabs:  # the ranks are faster than the tasks
                self._ahead = self._most_ahead or min(2 * self._ahead, self._limit())
        self._execution.allow(self._lead_ticket + 1 + self._ahead)
        if self.shelf.lead != before:
            self._notify()

    async def wait_until(self, is_done: Callable[[], bool], timeout: float | None = None) -> None:
        try:
            async with asyncio.timeout(timeout):
                while not (is_done() or self.is_closed or self.error):
                    await self._changed.wait()
        except TimeoutError:
            return

    def has_room_for(self, key: Key) -> bool:
        return key._replace(slab=max(key.slab - SLABS_AHEAD, 0)) <= self.shelf.lead

    def close(self) -> None:
        self.is_closed = True
        self.shelf.slabs.clear()
        self._notify()
        asyncio.get_running_loop().run_in_executor(None, self._execution.close)

    def _advance(self) -> None:
        lead = self.shelf.lead[:2]
        while self._pools.get(self._lead_ticket, lead) < lead:
            self._lead_ticket += 1

    def _limit(self) -> int:
        return self._capacity().most_tasks_ahead(self.needs)

    def _capacity(self) -> cluster.Capacity:
        if time.monotonic() - self._offer_time > CAPACITY_LIFETIME_S:
            self._offer, self._offer_time = cluster.capacity(self.needs), time.monotonic()
        return self._offer

    def _noted(self, pools: Iterator[Pool]) -> Iterator[Pool]:
        for ticket, pool in enumerate(pools):
            self._pools[ticket] = (pool.epoch, pool.number)
            yield pool

    def _receive(self, output: Output | BaseException | None) -> None:
        if not isinstance(output, Output):
            self.error = task_failure(output or FeedError("The read ended early."))
        elif output.ticket != self._started:
            self._pools.pop(min(self._started, self._lead_ticket) - 1024, None)
            self._started, self._next_slab = output.ticket, 0
        elif not self.is_closed:
            self._partial.append(output)
            if len(self._partial) < self._blocks:
                return
            blocks, self._partial = self._partial, []
            slab = Shelved([block.ref for block in blocks], sum(block.nbytes for block in blocks))
            self.shelf.put(Key(*self._pools[output.ticket], self._next_slab), slab)
            self._next_slab += 1
        self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


@dataclass(frozen=True)
class _PacedWork:
    """Yields a pool's blocks. Past its allowance, it goes only as fast as they are read."""

    maker: SlabMaker
    dealer: Any
    stream: int
    allowance: int

    def __call__(self, pool: Pool) -> Iterator[Block]:
        spent = 0
        for blocks in self.maker(pool):
            # A task that waits in ray.get lends its CPU out, so another feed can run meanwhile.
            key = blocks[0].header.key
            if spent > self.allowance and not ray.get(self.dealer.room.remote(self.stream, key)):
                return
            spent += sum(block.rows.nbytes for block in blocks)
            yield from blocks
