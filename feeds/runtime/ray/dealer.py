"""The actor that reads a feed once for all ranks. It passes references, never rows.

It holds nothing that a rank cannot ask for again, so if it dies the ranks start another.

The rank that starts it imports this module, so Ray Data, which takes seconds to load, is imported
only in its methods.
"""

import asyncio
import contextlib
import itertools
import pickle
import time
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import ray

from feeds.core.errors import FeedError, RecipeError
from feeds.core.lazy import without_collections
from feeds.order.dealing import Seating
from feeds.order.layout import Layout
from feeds.planner.plan import Plan
from feeds.recipe.identity import Identity
from feeds.runtime.ray.requests import Dealt, Form, Request, Waiting
from feeds.runtime.server import Delivery
from feeds.tasks.rounds import Header, Key, Lost
from feeds.tasks.work import as_feed_error

if TYPE_CHECKING:
    from feeds.runtime.ray.read import Read

POLL_S = 1.0  # how long a rank's request is held before it is told why it waits
ORPHAN_S = 120.0
END_TASKS_S = 5.0

_form = lru_cache(8)(pickle.loads)


class Dealer:
    def __init__(self, packed: bytes, number: int) -> None:
        """`number` tells which of the windows are its own, where a feed has several dealers."""
        with without_collections():
            from feeds.runtime.ray.passes import not_importable
            from feeds.runtime.ray.ray_data import tune_for_dealer
        tune_for_dealer()
        self._number = number
        self._refusal: FeedError | None = None
        try:
            self._delivery: Delivery = pickle.loads(packed)
            self._identity = Identity(self._delivery.recipe)
            self._unseen = set(range(self._delivery.members))  # neither asked for a round, nor left
        except (ImportError, AttributeError) as error:
            self._refusal, self._unseen = not_importable(error), set()
        self._plans: dict[Layout, asyncio.Future[Plan]] = {}
        self._reads: dict[int, Read] = {}
        self._names = itertools.count()
        self._present: set[int] = set()
        self._last_call = time.monotonic()
        self._watch: asyncio.Task[None] | None = None

    async def join(
        self, member: int, data: list[list[str]], recipe: list[str]
    ) -> Seating | FeedError:
        self._present.add(member)
        if self._refusal:
            return self._refusal
        is_same = (data, recipe) == (self._identity.data, self._identity.recipe)
        if not is_same and (difference := self._identity.difference(data, recipe)):
            return RecipeError(
                f"Rank {member} made its loader from {difference} Make the feed once, outside the "
                "training function, and call loader() in the same order on every rank."
            )
        return self._delivery.seating

    async def round(
        self, request: Request, relayed: Sequence[tuple[int, Any, Any]] = ()
    ) -> Dealt | Waiting | FeedError:
        """A round's header and references, or why there are none yet.

        `relayed` has the member, origin and key of earlier requests, which a relay has answered.
        """
        for member, origin, reached in relayed:
            for known in self._reads.values():
                known.kept.move_on(member, Key(*origin), Key(*reached))
        self._last_call, form, key = time.monotonic(), _form(request.form), request.key
        if form.seating != self._delivery.seating:  # they would not agree on who gets which rows
            return FeedError(
                "The feed's ranks disagree on how many share a node. Start them again."
            )
        planning = self._plan(form.layout)
        if not planning.done() and not (await asyncio.wait([planning], timeout=POLL_S))[0]:
            return Waiting(None, started=True)
        if error := planning.exception():
            self._plans.pop(form.layout, None)
            return as_feed_error(error)
        if (read := self._attach(request, form, planning.result())) is None:
            return Lost("no read holds the rows that follow")
        if form.dealer_of(key) != self._number:  # it only came to start this dealer's windows
            return Waiting(None, started=True)
        if key not in read.kept.rounds:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_S):
                    await read.dealable.until(lambda: read.failure or not read.kept.is_to_come(key))
        if kept := read.kept.rounds.get(key):
            return kept.dealt_to(request.rank, form.seating)
        if read.failure:
            self._detach(request.member)  # so that another try starts afresh
            return read.failure
        return read.cause_of_wait() if read.kept.is_to_come(key) else Lost("they were dropped")

    async def blocks(self, form: bytes, key: Key, numbers: list[int]) -> list[Any] | Lost:
        """Those of a merged round that the rank was not given, and needs after all."""
        for read in self._reads.values():
            if read.form == _form(form) and (kept := read.kept.rounds.get(key)):
                return [kept.round.blocks[number] for number in numbers]
        return Lost("they were dropped")

    async def lost(self, block: str) -> None:
        """Ends any read that still deals a block which Ray could not bring back."""
        for name, read in list(self._reads.items()):
            if any(ref.hex() == block for k in read.kept.rounds.values() for ref in k.round.blocks):
                self._reads.pop(name).close()

    async def claim(self, run: tuple[int, int], ticket: int) -> Any:
        read = self._reads.get(run[0])
        return read and read.runs[run[1]].claim(ticket)

    async def report(
        self, run: tuple[int, int], ticket: int, index: int, header: Header, waits: bool
    ) -> bool:
        read = self._reads.get(run[0])
        return bool(read and await read.runs[run[1]].report(ticket, index, header, waits))

    async def never(self) -> None:
        """The call fails when the dealer ends, which tells a worker that the feed has."""
        await asyncio.Event().wait()

    async def rows(self, layout: Layout, epoch: int) -> int | FeedError:
        try:
            plan = await self._plan(layout)
            return await asyncio.to_thread(plan.total_rows, epoch)
        except Exception as error:
            return as_feed_error(error)

    async def leave(self, member: int) -> bool:
        """Whether that was the last one. If so no task is left, and it must end the dealer."""
        self._present.discard(member)
        self._unseen.discard(member)
        if self._present:
            self._detach(member)
            self._watch = self._watch or asyncio.create_task(self._end_once_orphaned())
            return False
        while self._reads:
            self._reads.popitem()[1].close()
        # Should that rank die first, a latecomer must not wait on reads that have ended.
        asyncio.get_running_loop().call_later(2 * END_TASKS_S, _end_this_actor)
        await _end_tasks()
        return True

    def _plan(self, layout: Layout) -> "asyncio.Future[Plan]":
        if layout not in self._plans:
            self._plans[layout] = asyncio.ensure_future(asyncio.to_thread(self._planned, layout))
        return self._plans[layout]

    def _planned(self, layout: Layout) -> Plan:
        from feeds.runtime.ray.passes import RayRunner

        plan = Plan(self._delivery.recipe, layout, RayRunner(self._delivery.timeout))
        _ = plan.needs  # takes any counting pass here, off the event loop
        return plan

    def _attach(self, request: Request, form: Form, plan: Plan) -> "Read | None":
        """The read that will give the rank its round: a new one if it is too far behind."""
        from feeds.runtime.ray.read import Read

        member, _, _, origin, key = request
        self._unseen.discard(member)

        def serves(read: "Read") -> bool:
            if not (read.form is form or read.form == form):
                return False
            if key in read.kept.rounds:
                return True
            is_on_it = read.kept.places.get(member, (None,))[0] == origin
            return (is_on_it or key in (read.origin, read.kept.lead)) and read.kept.is_to_come(key)

        usable = filter(serves, self._reads.values())
        if (read := max(usable, key=lambda one: len(one.kept.places), default=None)) is None:
            if key.offset:
                return None
            name = next(self._names)
            self._reads[name] = read = Read(name, plan, form, self._delivery, self._number, key)
        is_ahead = key > read.kept.lead
        read.kept.ask(member, origin, key)
        if is_ahead:
            read.changes.notify()
        self._detach(member, but=read)
        # Ranks on other reads may be about to follow, as after load_state_dict.
        is_whole = len(read.kept.places) == len(self._present) and not self._unseen
        awaited = () if is_whole else (self._unseen | self._present) - read.kept.places.keys()
        # A rank on one of several nodes may come back for a block of the rounds that it still uses.
        spare = 0 if form.seating.nodes == 1 or plan.pools == 1 else 2 if form.dealers == 1 else 1
        read.kept.tidy(awaited, read.bytes_behind, spare)
        return read

    def _detach(self, member: int, but: "Read | None" = None) -> None:
        for name, read in list(self._reads.items()):
            if read is not but:
                read.kept.forget(member)
                if not read.kept.places:
                    self._reads.pop(name).close()

    async def _end_once_orphaned(self) -> None:
        """Some rank has left. If the others fall silent they may have died, and cannot say so."""
        await asyncio.sleep(ORPHAN_S / 8)
        while time.monotonic() - self._last_call <= ORPHAN_S:
            await asyncio.sleep(ORPHAN_S / 8)
        await _end_tasks()
        _end_this_actor()


async def _end_tasks() -> None:
    from feeds.runtime.ray.execution import end_all_tasks

    await asyncio.to_thread(end_all_tasks, END_TASKS_S)


def _end_this_actor() -> None:
    ray.kill(ray.get_runtime_context().current_actor)
