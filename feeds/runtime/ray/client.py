"""A rank's side of the dealers: it asks for rounds, and fetches their blocks."""

import itertools
import pickle
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError

from feeds.columns.rows import Rows
from feeds.core.errors import FeedError
from feeds.order.dealing import Seating
from feeds.order.layout import Layout
from feeds.planner.runner import Needs
from feeds.runtime.ray import cluster
from feeds.runtime.ray.link import DealerLink
from feeds.runtime.ray.packing import unpack
from feeds.runtime.ray.relay import relay_for
from feeds.runtime.ray.requests import Dealt, Form, Request, Waiting, dealers_for
from feeds.runtime.ray.warming import warm_workers
from feeds.runtime.server import Delivery, Server
from feeds.tasks.rounds import Key, Lost, Round


class DealerClient(Server):
    def __init__(self, delivery: Delivery, name: str, member: int, rank: int) -> None:
        self._name, self._member, self._rank = name, member, rank
        self._is_driver = ray.get_runtime_context().worker.mode == ray.SCRIPT_MODE
        self._needs = Needs(delivery.recipe.resources)
        self._seating: Seating | None = None
        self._relay: Any = None
        self._readings = itertools.count()
        self.links = [DealerLink(delivery, name, member, 0)]
        if member == 0:
            warm_workers(max(delivery.recipe.default_layout().pools, 2))

    def seating(self, stop: threading.Event) -> Seating:
        if self._seating is None:
            seating, delivery = self.links[0].seating(stop), self.links[0].delivery
            others = range(1, dealers_for(delivery.recipe, seating))
            self.links[1:] = [DealerLink(delivery, self._name, self._member, n) for n in others]
            self._seating, self._relay = seating, relay_for(self._name, seating, self._rank)
        return self._seating

    def reading(self, layout: Layout, stop: threading.Event) -> Callable[[Key], Round]:
        form = Form(layout, self.seating(stop), len(self.links))
        packed, origin, reading = pickle.dumps(form), None, next(self._readings)

        def next_round(key: Key) -> Round:
            nonlocal origin
            request = Request(self._member, self._rank, packed, origin or key, key)
            link = self.links[form.dealer_of(key)]
            if origin is None:
                origin = key
                for other in self.links:  # so that each starts on its own first window
                    if other is not link:
                        other.find()[0].round.remote(request)
            pickled, refs = self._dealt(link, reading, request, stop)
            header = pickle.loads(pickled)
            return Round(
                header, range(header.blocks), partial(self._load, link, request, refs, stop)
            )

        return next_round

    def rows(self, layout: Layout, epoch: int) -> int:
        rows: int = self.links[0].call(lambda d: d.rows.remote(layout, epoch), threading.Event())
        return rows

    def close(self) -> None:
        self._relay = None  # it ends with its creator's handle
        for link in self.links:
            link.close()

    def close_at_exit(self) -> None:
        if self._is_driver:  # a worker has lost its link to Ray by then
            self.close()

    def _dealt(
        self, link: DealerLink, reading: int, request: Request, stop: threading.Event
    ) -> Dealt:
        wait = cluster.Wait(link.delivery.timeout)
        while True:
            answer: Dealt | Waiting = self._relayed(link, reading, request, stop) or link.call(
                lambda dealer: dealer.round.remote(request), stop
            )
            if not isinstance(answer, Waiting):
                return answer
            if answer.needs:
                wait.check(answer.needs, started=answer.started)
            else:  # the dealer minds its own passes
                wait = cluster.Wait(link.delivery.timeout)

    def _relayed(
        self, link: DealerLink, reading: int, request: Request, stop: threading.Event
    ) -> Dealt | Waiting | None:
        """A reading's first request goes to the dealer, which gives the rank a place on a read."""
        if (relay := self._relay) is None or request.key == request.origin:
            return None
        link.find()  # raises if Ray has been shut down
        try:
            (answer,) = link.get([relay.round.remote(link.name, reading, request)], stop)
        except RayError:
            self._relay = answer = None
        if isinstance(answer, FeedError):
            raise answer
        found: Dealt | Waiting | None = answer
        return found

    def _load(
        self,
        link: DealerLink,
        request: Request,
        dealt: dict[int, Any],
        stop: threading.Event,
        numbers: list[int],
    ) -> list[Rows]:
        if others := [number for number in numbers if number not in dealt]:
            more = link.call(lambda d: d.blocks.remote(request.form, request.key, others), stop)
            dealt.update(zip(others, more, strict=True))
        # The rows keep their memory. Without the reference, it is free as soon as they have gone.
        refs = [_as_ref(dealt.pop(number)) for number in numbers]
        on_wait = partial(cluster.Wait(link.delivery.timeout).check_blocks, self._needs)
        try:
            return [unpack(block) for block in link.get(refs, stop, on_wait)]
        except RayError as error:
            link.call(partial(_report_loss, refs[0].hex()), stop)
            raise Lost(str(error)) from None


def _as_ref(dealt: Any) -> Any:
    if not isinstance(dealt, tuple):
        return dealt
    from feeds.runtime.ray.ray_data import ref_at  # loads Ray Data, which one node can do without

    return ref_at(dealt)


def _report_loss(block: str, dealer: Any) -> Any:
    return dealer.lost.remote(block)
