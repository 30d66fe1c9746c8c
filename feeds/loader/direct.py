"""Batches made on the calling thread, with nothing ahead: for a first look, and for profiling."""

import threading
from collections.abc import Callable, Iterator

from feeds.loader.batches import BatchMaker, Ready
from feeds.loader.devices import Host
from feeds.loader.making import make_delivery
from feeds.loader.shares import shares
from feeds.loader.steps import steps
from feeds.order.cursor import Cursor
from feeds.order.dealing import Seating
from feeds.recipe.recipe import Recipe
from feeds.runtime.options import Options
from feeds.runtime.server import LocalServer, Slab
from feeds.tasks.slabs import Key


class Direct:
    def __init__(self, recipe: Recipe) -> None:
        self._options = Options(local=True)
        self._delivery = make_delivery(recipe, self._options, Seating(1, 1))
        self._server = LocalServer(self._delivery)

    def slabs(self) -> Callable[[Key], Slab]:
        return self._server.reading(self._delivery.recipe.default_layout(), threading.Event())

    def batches(self, slabs: Callable[[Key], Slab]) -> Iterator[Ready]:
        own = shares(slabs, Cursor(), self._delivery.seating, rank=0)
        cut = steps(own, Cursor(), self._delivery, rank=0)
        return map(BatchMaker(Host(), as_tuple=None, sparse=False), cut)
