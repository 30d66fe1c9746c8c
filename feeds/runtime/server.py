"""What a loader asks of the engine, and the contract of what serves it."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from feeds.order.dealing import Seating
from feeds.order.layout import Layout
from feeds.planner.runner import default_timeout
from feeds.recipe.recipe import Recipe
from feeds.runtime.options import Options
from feeds.tasks.rounds import Key, Round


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


class Stopped(Exception):
    """The loader no longer wants what a background thread was waiting for."""


class Server(ABC):
    """One rank's way to the rounds."""

    @abstractmethod
    def seating(self, stop: threading.Event) -> Seating:
        """How rounds are cut into blocks. Ranks on nodes of different sizes must agree on it."""

    @abstractmethod
    def reading(self, layout: Layout, stop: threading.Event) -> Callable[[Key], Round]:
        """A function to call with a key whose offset is 0, and then with each round's next."""

    @abstractmethod
    def rows(self, layout: Layout, epoch: int) -> int: ...

    def close(self) -> None:
        return None

    def close_at_exit(self) -> None:
        """Does as much of `close` as is safe while Python exits."""
        return None
