"""Tasks whose work is known only once earlier ones have ended.

Ray Data needs a run's inputs at its start, so the inputs are only numbers. A task shows its number
to the dealer, and gets a ticket's pool or slices. It sends each round's header to the dealer, and
yields the blocks.

Ray starts waiting tasks in any order, so each gets the earliest ticket that is left.
"""

import asyncio
import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import ray

from feeds.columns.rows import Rows
from feeds.core.errors import FeedError
from feeds.planner.runner import Needs
from feeds.runtime.ray import cluster
from feeds.runtime.ray.actor_pool import execute
from feeds.runtime.ray.execution import Output
from feeds.runtime.ray.keeping import keep_spares, keep_while_alive
from feeds.runtime.ray.passes import load_blocks, task_failure
from feeds.runtime.ray.ray_data import MAX_TASK_RETRIES, TooManyTries
from feeds.tasks.rounds import Header, Round
from feeds.tasks.work import Work

MIN_ALLOWANCE = 64 << 20  # the bytes that a task may yield before it must wait for its readers
MAX_ACTOR_TRIES = 3  # of a task; each starts an actor, and builds the model
ROUNDS_AHEAD = 2  # of those that have been taken, for a task past its allowance


class Changes:
    """What the coroutines of one read wait on."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def until(self, is_done: Callable[[], object]) -> None:
        while not is_done():
            await self._event.wait()


@dataclass(eq=False)
class Ticket:
    item: Any
    needs: Needs
    has_started: bool = False
    tries: int = 0
    is_wanted: bool = True
    taken: int = 0  # rounds
    headers: dict[int, Header] = field(default_factory=dict)
    refs: deque[Any] = field(default_factory=deque)

    @property
    def is_announced(self) -> bool:
        """Its next round has been made, and the blocks are on their way."""
        return self.taken in self.headers

    @property
    def is_ready(self) -> bool:
        header = self.headers.get(self.taken)
        return header is not None and len(self.refs) >= header.blocks

    def take(self) -> Round:
        header = self.headers.pop(self.taken)
        self.taken += 1
        return Round(header, [self.refs.popleft() for _ in range(header.blocks)], load_blocks)


class Tickets:
    """One `map_batches` run inside the dealer. It lives on the dealer's event loop."""

    def __init__(
        self,
        name: tuple[int, int],
        work: Work,
        needs: Needs,
        changes: Changes,
        fail: Callable[[FeedError], None],
        remembered: int,
    ) -> None:
        """Ray can make the lost blocks of the last `remembered` finished tickets again."""
        self.needs, self._changes, self._fail = needs, changes, fail
        self._tickets: dict[int, Ticket] = {}  # by the task that has claimed it
        self._unclaimed: deque[Ticket] = deque()
        self._unstarted: set[int] = set()  # as many tasks
        self._numbers = itertools.count()
        self._finished: deque[int] = deque()
        self._remembered = remembered
        self.offer = cluster.capacity(needs) if needs.in_actors else None  # a pool keeps its size
        loop, dealer = asyncio.get_running_loop(), ray.get_runtime_context().current_actor
        self._execution = execute(
            _Claiming(work, dealer, name, max(2 * needs.nbytes, MIN_ALLOWANCE)),
            itertools.count(),
            needs,
            lambda output: loop.call_soon_threadsafe(self._receive, output),
            is_ordered=False,
            poll_s=0.01,  # it polls only while a block is on its way
        )
        self._execution.set_urgent(False)
        self._collectors = 0

    def expect(self, tickets: int) -> None:
        """So many will soon be submitted. Each run of Ray Data takes a while to start."""
        self._execution.least_run = tickets

    def submit(self, item: Any) -> Ticket:
        self._unclaimed.append(ticket := Ticket(item, self.needs))
        self._unstarted.add(number := next(self._numbers))
        self._execution.allow(number + 1)
        return ticket

    async def collect(self, ticket: Ticket) -> None:
        """Waits for the blocks of its next round."""
        if ticket.is_ready:
            return
        self._collectors += 1
        self._execution.set_urgent(True)
        try:
            await self._changes.until(lambda: ticket.is_ready)
        finally:
            self._collectors -= 1
            self._execution.set_urgent(self._collectors > 0)

    def finish(self, ticket: Ticket) -> None:
        """Nothing more will be taken from it."""
        ticket.is_wanted = False
        ticket.refs.clear()
        self._finished += (n for n, one in self._tickets.items() if one is ticket)
        while len(self._finished) > self._remembered:
            self._tickets.pop(self._finished.popleft()).item = None
        self._changes.notify()

    def claim(self, number: int) -> Any:
        if number in self._unstarted:
            self._unstarted.remove(number)
            self._tickets[number] = self._unclaimed.popleft()
        if (ticket := self._tickets.get(number)) is None:
            return None
        ticket.has_started, ticket.tries = True, ticket.tries + 1
        if ticket.tries > (MAX_ACTOR_TRIES if self.needs.in_actors else MAX_TASK_RETRIES):
            self._fail(task_failure(TooManyTries()))
            return None
        return ticket.item

    async def report(self, number: int, index: int, header: Header, waits: bool) -> bool:
        """Whether the task should go on."""
        if (ticket := self._tickets.get(number)) is None:
            return False
        if index < ticket.taken:  # Ray is making a lost block again
            return True
        ticket.headers[index] = header
        self._changes.notify()
        if waits:
            await self._changes.until(
                lambda: not ticket.is_wanted or index <= ticket.taken + ROUNDS_AHEAD
            )
        return ticket.is_wanted

    def close(self) -> None:
        for ticket in [*self._tickets.values(), *self._unclaimed]:
            ticket.is_wanted, ticket.item = False, None  # an item may hold blocks too
            ticket.refs.clear()
        self._tickets.clear()
        self._unclaimed.clear()
        self._unstarted.clear()
        self._changes.notify()
        asyncio.get_running_loop().run_in_executor(None, self._execution.close)

    def _receive(self, output: Output | BaseException | None) -> None:
        if not isinstance(output, Output):
            self._fail(task_failure(output or FeedError("The read ended early.")))
        elif (ticket := self._tickets.get(output.ticket)) and ticket.is_wanted:
            ticket.refs.append(output.ref)
            if ticket.is_ready:
                self._changes.notify()


@dataclass(frozen=True)
class _Claiming:
    """A task's side. Past its allowance, it goes only as fast as its rounds are taken."""

    work: Work
    dealer: Any
    name: tuple[int, int]
    allowance: int

    def __call__(self, number: int) -> Iterator[Rows]:
        keep_spares()
        with contextlib.suppress(ray.exceptions.RayActorError):  # the feed ended
            yield from self._blocks(number)

    def _blocks(self, number: int) -> Iterator[Rows]:
        # Unlike ray.get, a future keeps the task's CPU, on which Ray would start another worker.
        item = self.dealer.claim.remote(self.name, number).future().result()
        if item is None:
            return
        keep_while_alive(self.dealer)
        spent, sent = 0, None
        for index, one in enumerate(self.work(item)):
            waits = spent > self.allowance and one.header.pools is None
            sent = self.dealer.report.remote(self.name, number, index, one.header, waits)
            # Here it does lend its CPU out, so that other feeds run meanwhile.
            if waits and not ray.get(sent):
                return
            spent += one.header.nbytes
            yield from one.blocks
        if sent:  # a task whose headers are lost with its worker must be tried again
            sent.future().result()
