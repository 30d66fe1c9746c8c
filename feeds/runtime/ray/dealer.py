"""The actor that reads a feed once for all ranks. It passes references, never rows.

It holds nothing that a rank cannot ask for again, so if it dies the ranks start another.
"""

import asyncio
import itertools
import pickle
import time
from dataclasses import dataclass
from typing import Any

import ray

from feeds.core.errors import FeedError, RecipeError
from feeds.order.dealing import Seating
from feeds.order.pools import Layout
from feeds.planner.program import Program
from feeds.recipe.state import Identity
from feeds.runtime.ray.passes import RayRunner, not_importable
from feeds.runtime.ray.ray_data import end_all_tasks, tune_for_dealer
from feeds.runtime.ray.stream import Stream
from feeds.runtime.server import Delivery, Form, Waiting
from feeds.tasks.slabs import Key, SlabMaker, as_feed_error

POLL_S = 1.0  # how long a rank's request is held before it is told why it waits
ORPHAN_S = 120.0
END_TASKS_S = 5.0


@dataclass(frozen=True)
class _Read:
    form: Form
    stream: Stream


class Dealer:
    def __init__(self, packed: bytes) -> None:
        tune_for_dealer()
        self._refusal: FeedError | None = None
        try:
            self._delivery: Delivery = pickle.loads(packed)
            self._identity = Identity(self._delivery.recipe)
        except (ImportError, AttributeError) as error:
            self._refusal = not_importable(error)
        self._programs: dict[Layout, asyncio.Future[Program]] = {}
        self._reads: dict[int, _Read] = {}
        self._names = itertools.count()
        self._seen: set[int] = set()  # ranks that have asked for a slab, or have left
        self._present: set[int] = set()
        self._last_call = time.monotonic()
        self._watch: asyncio.Task[None] | None = None

    async def join(
        self, rank: int, data: list[list[str]], recipe: list[str]
    ) -> Seating | FeedError:
        self._present.add(rank)
        if self._refusal:
            return self._refusal
        if difference := self._identity.difference(data, recipe):
            return RecipeError(
                f"Rank {rank} made its loader from {difference} Make the feed once, outside the "
                "training function, and call loader() in the same order on every rank."
            )
        return self._delivery.seating

    async def slab(
        self, rank: int, form: Form, key: Key, previous: Key | None
    ) -> list[Any] | Waiting | FeedError:
        """The references to a slab's blocks, or why there are none yet."""
        self._last_call = time.monotonic()
        planning = self._program(form.layout)
        if not planning.done() and not (await asyncio.wait([planning], timeout=POLL_S))[0]:
            return Waiting(None, started=True)
        if error := planning.exception():
            self._programs.pop(form.layout, None)
            return as_feed_error(error)
        stream = self._attach(rank, form, planning.result(), key, previous)
        await stream.wait_until(lambda: key in stream.shelf.slabs, POLL_S)
        if found := stream.shelf.slabs.get(key):
            return found.refs
        if stream.error:
            self._detach(rank)  # so that another try starts afresh
        return stream.error or stream.cause_of_wait()

    async def lost(self, block: str) -> None:
        """Ends any read that still deals a block which Ray could not bring back."""
        for name, read in list(self._reads.items()):
            if any(ref.hex() == block for s in read.stream.shelf.slabs.values() for ref in s.refs):
                self._reads.pop(name).stream.close()

    async def room(self, stream: int, key: Key) -> bool:
        """Waits until a task may yield a slab. False if nobody will read it."""
        if read := self._reads.get(stream):
            await read.stream.wait_until(lambda: read.stream.has_room_for(key))
        return stream in self._reads

    async def rows(self, layout: Layout, epoch: int) -> int | FeedError:
        try:
            program = await self._program(layout)
            return int((await asyncio.to_thread(program.pool_rows, epoch)).sum())
        except Exception as error:
            return as_feed_error(error)

    async def leave(self, rank: int) -> bool:
        """Whether that was the last rank. If so no task is left, and it must end the dealer."""
        self._present.discard(rank)
        self._seen.add(rank)
        if self._present:
            self._detach(rank)
            self._watch = self._watch or asyncio.create_task(self._end_once_orphaned())
            return False
        # Should that rank die first, a latecomer must not wait on reads that have ended.
        asyncio.get_running_loop().call_later(2 * END_TASKS_S, _end_this_actor)
        await asyncio.to_thread(end_all_tasks, END_TASKS_S)
        return True

    def _program(self, layout: Layout) -> "asyncio.Future[Program]":
        if layout not in self._programs:
            self._programs[layout] = asyncio.ensure_future(asyncio.to_thread(self._plan, layout))
        return self._programs[layout]

    def _plan(self, layout: Layout) -> Program:
        program = Program(self._delivery.recipe, layout, RayRunner(self._delivery.timeout))
        _ = program.needs  # takes any counting pass here, off the event loop
        return program

    def _attach(
        self, rank: int, form: Form, program: Program, key: Key, previous: Key | None
    ) -> Stream:
        """The stream that will give the rank its slab: a new one if it is too far behind."""
        self._seen.add(rank)
        usable = [
            read.stream
            for read in self._reads.values()
            if read.form == form and read.stream.shelf.can_serve(key, previous)
        ]
        stream = max(usable, key=lambda one: len(one.shelf.places), default=None)
        if stream is None:
            name, delivery = next(self._names), self._delivery
            maker = SlabMaker.of(
                delivery.recipe, program.pipeline, form.seating, delivery.options.expand_late
            )
            stream = Stream(name, program, maker, key, delivery)
            self._reads[name] = _Read(form, stream)
        stream.ask(rank, key)
        self._detach(rank, but=stream)
        # Ranks on other streams may be about to follow, as after load_state_dict.
        awaited = set(range(self._delivery.members)) - self._seen | self._present
        stream.shelf.tidy(awaited - stream.shelf.places.keys(), stream.bytes_behind)
        return stream

    def _detach(self, rank: int, but: Stream | None = None) -> None:
        for name, read in list(self._reads.items()):
            if read.stream is not but:
                read.stream.shelf.places.pop(rank, None)
                if not read.stream.shelf.places:
                    self._reads.pop(name).stream.close()

    async def _end_once_orphaned(self) -> None:
        """Some rank has left. If the others fall silent they may have died, and cannot say so."""
        await asyncio.sleep(ORPHAN_S / 8)
        while time.monotonic() - self._last_call <= ORPHAN_S:
            await asyncio.sleep(ORPHAN_S / 8)
        await asyncio.to_thread(end_all_tasks, END_TASKS_S)
        _end_this_actor()


def _end_this_actor() -> None:
    ray.kill(ray.get_runtime_context().current_actor)
