"""What ranks and dealers say to each other."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from feeds.order.dealing import Seating
from feeds.order.layout import Layout
from feeds.planner.runner import Needs
from feeds.recipe.recipe import Recipe
from feeds.stages.resources import in_actors
from feeds.tasks.rounds import Key

NODES_PER_DEALER = 4
MAX_DEALERS = 8


def dealers_for(recipe: Recipe, seating: Seating) -> int:
    """Each dealer plans by itself, so a feed whose planning takes a pass has one.

    So has a feed with actors, of which each dealer would start its own.
    """
    is_single = recipe.needs_counting or in_actors(recipe.resources)
    return 1 if is_single else min(-(-seating.nodes // NODES_PER_DEALER), MAX_DEALERS)


@dataclass(frozen=True)
class Form:
    """Ranks can share a read only if they agree on this."""

    layout: Layout
    seating: Seating
    dealers: int

    def dealer_of(self, key: Key) -> int:
        return (key.epoch + key.window) % self.dealers


class Request(NamedTuple):
    member: int
    rank: int
    form: bytes  # pickled, as every request has the same one
    origin: Key  # where this rank began to read
    key: Key


# A header, pickled once for all ranks, and references to the blocks that the rank is likely to
# need, or their addresses. Ray takes longer to send a class of ours than a tuple.
Dealt = tuple[bytes, dict[int, Any]]


@dataclass(frozen=True)
class Waiting:
    """Why the dealer has no round yet."""

    needs: Needs | None  # None while it plans
    started: bool  # whether the task that the rank waits for has had a CPU
