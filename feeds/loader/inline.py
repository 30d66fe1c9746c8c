"""Batches made on the calling thread, with nothing ahead: for a first look, and for profiling."""

import threading
from collections.abc import Callable, Iterator

from feeds.loader.batches import BatchMaker, Ready
from feeds.loader.devices import Host
from feeds.loader.making import make_delivery
from feeds.loader.meter import Meter
from feeds.loader.shares import shares
from feeds.loader.steps import steps
from feeds.order.cursor import Cursor
from feeds.order.dealing import Seating
from feeds.recipe.recipe import Recipe
from feeds.runtime.local import LocalServer
from feeds.runtime.options import Options
from feeds.tasks.rounds import Key, Round

Reading = Callable[[Key], Round]


def inline_batches(
    recipe: Recipe,
    watch: Callable[[Reading], Reading] = lambda reading: reading,
    *,
    is_one_pool: bool = False,
) -> Iterator[Ready]:
    delivery = make_delivery(recipe, Options(local=True), Seating(1, 1))
    server = LocalServer(delivery, reads_ahead=False)
    layout = recipe.default_layout(is_one_pool=is_one_pool)
    reading = watch(server.reading(layout, threading.Event()))
    cut = steps(shares(reading, Cursor(), delivery, layout, 0), Cursor(), delivery, 0)
    make, meter = BatchMaker(Host(), as_tuple=None, sparse=False), Meter(None)
    for some in cut:
        meter.received(some.tally, 0)  # for its warnings
        yield make(some).split()
