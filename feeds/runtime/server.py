"""What a loader asks of the engine, and the contract of what serves it."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from feeds.order.dealing import Seating
from feeds.order.pools import Layout
from feeds.planner.program import Program
from feeds.planner.runner import Needs, default_timeout, run_here
from feeds.recipe.recipe import Recipe
from feeds.runtime.options import Options
from feeds.tasks.slabs import Block, Key, SlabMaker

Slab = Callable[[int], Block]  # fetches one of the slab's blocks


@dataclass(frozen=True, kw_only=True)
class Delivery:
    """What all the loaders that share a read are to get."""

    recipe: Recipe
    seating: Seating
    options: Options
    members: int  # the loaders; more than the ranks where several take the same rank's batches

    @property
    def timeout(self) -> float:
        return self.options.timeout or default_timeout()


@dataclass(frozen=True)
class Form:
    """Ranks can share a read only if they agree on this."""

    layout: Layout
    seating: Seating


@dataclass(frozen=True)
class Waiting:
    """Why the dealer has no slab yet."""

    needs: Needs | None  # None while it plans
    started: bool  # whether the task that the rank waits for has had a CPU


class Stopped(Exception):
    """The loader no longer wants what a background thread was waiting for."""


class Server(ABC):
    """One rank's way to the slabs."""

    @abstractmethod
    def seating(self, stop: threading.Event) -> Seating:
        """How slabs are cut into blocks. Ranks on nodes of different sizes must agree on it."""

    @abstractmethod
    def reading(self, layout: Layout, stop: threading.Event) -> Callable[[Key], Slab]:
        """A function to call with the first slab of some pool, and then with each next one."""

    @abstractmethod
    def rows(self, layout: Layout, epoch: int) -> int: ...

    def close(self) -> None:
        return None

    def close_at_exit(self) -> None:
        """Does as much of `close` as is safe while Python exits."""
        return None


class LocalServer(Server):
    """Runs the tasks in this process, one after another."""

    def __init__(self, delivery: Delivery) -> None:
        self._delivery = delivery
        self._programs: dict[Layout, Program] = {}

    def seating(self, stop: threading.Event) -> Seating:
        return self._delivery.seating

    def reading(self, layout: Layout, stop: threading.Event) -> Callable[[Key], Slab]:
        delivery, program = self._delivery, self._program(layout)
        maker = SlabMaker.of(
            delivery.recipe, program.pipeline, delivery.seating, delivery.options.expand_late
        )
        slabs: Iterator[list[Block]] = iter(())

        def next_slab(key: Key) -> Slab:
            nonlocal slabs
            if key.slab == 0:
                slabs = maker(program.pool(key.epoch, key.pool))
            return next(slabs).__getitem__

        return next_slab

    def rows(self, layout: Layout, epoch: int) -> int:
        return int(self._program(layout).pool_rows(epoch).sum())

    def _program(self, layout: Layout) -> Program:
        if layout not in self._programs:
            self._programs[layout] = Program(self._delivery.recipe, layout, run_here)
        return self._programs[layout]
