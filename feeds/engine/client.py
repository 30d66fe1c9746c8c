"""A rank's side of the dealer: finds it, starts it if need be, and fetches blocks."""

import contextlib
import threading
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayActorError, RayError

from feeds.engine import cluster
from feeds.engine.orders import Order, Server, Slab, Stopped, Waiting
from feeds.engine.packing import unpack
from feeds.engine.slabs import Block, Key
from feeds.errors import FeedError, RecipeError
from feeds.plan.pools import Layout
from feeds.state import Identity

NAMESPACE = "feeds"
MAX_LOSSES = 8  # of the dealer or of a block, in a row

# An actor ends with its creator's last handle, which other ranks may outlast.
_handles_kept: dict[str, Any] = {}


class DealerClient(Server):
    def __init__(self, order: Order, name: str, rank: int, address: str | None = None) -> None:
        self._order, self._name, self._rank, self._address = order, name, rank, address
        self._identity = Identity(order.recipe)
        self._lock = threading.Lock()
        self._dealer: Any = None
        self._joined: Any = None

    def start(self) -> tuple[Any, Any]:
        """The dealer, which boots in the background, and its answer to this rank's joining."""
        with self._lock:
            if self._dealer is None:
                cluster.connect(self._address)
                self._dealer = _find_or_start(self._name, self._order)
                identity = self._identity
                self._joined = self._dealer.join.remote(self._rank, identity.data, identity.recipe)
            return self._dealer, self._joined

    def reading(self, layout: Layout, stop: threading.Event) -> Callable[[Key], Slab]:
        previous: Key | None = None

        def next_slab(key: Key) -> Slab:
            nonlocal previous
            find = partial(self._refs, layout, key, previous, stop)
            previous = key
            return cache(partial(self._block, [], find, stop))

        return next_slab

    def rows(self, layout: Layout, epoch: int) -> int:
        rows: int = self._call(lambda dealer: dealer.rows.remote(layout, epoch), threading.Event())
        return rows

    def close(self) -> None:
        with self._lock:
            dealer, self._dealer = self._dealer, None
        if dealer is None or not ray.is_initialized():
            return
        with contextlib.suppress(RayError):
            is_alone = self._order.seating.ranks == 1
            if is_alone or ray.get(dealer.leave.remote(self._rank), timeout=30):
                _handles_kept.pop(self._name, None)
                ray.kill(dealer)
            else:
                _handles_kept.setdefault(self._name, dealer)

    def _refs(self, layout: Layout, key: Key, previous: Key | None, stop: threading.Event) -> Any:
        patience = cluster.Patience(self._order.timeout)
        while True:
            answer = self._call(lambda d: d.slab.remote(self._rank, layout, key, previous), stop)
            if not isinstance(answer, Waiting):
                return answer
            if answer.needs:
                patience.check(answer.needs, started=answer.started)
            else:  # the dealer minds its own passes
                patience = cluster.Patience(self._order.timeout)

    def _block(
        self, refs: list[Any], find: Callable[[], list[Any]], stop: threading.Event, number: int
    ) -> Block:
        for losses in range(MAX_LOSSES):
            refs[:] = refs or find()
            try:
                block: Block = unpack(_get(refs[number], stop))
                return block
            except RayError as error:
                if losses + 1 == MAX_LOSSES:
                    raise FeedError(f"Ray lost a slab {MAX_LOSSES} times: {error}") from None
                refs.clear()
                self._call(lambda dealer: dealer.restart.remote(self._rank), stop)
        raise AssertionError

    def _call(self, request: Callable[[Any], Any], stop: threading.Event) -> Any:
        for losses in range(MAX_LOSSES):
            dealer, joined = self.start()
            try:
                answer = _get(joined, stop) or _get(request(dealer), stop)
            except RayActorError as error:
                if losses + 1 == MAX_LOSSES or getattr(error, "actor_init_failed", False):
                    raise FeedError(f"The feed's dealer could not be started: {error}") from None
                with self._lock:
                    self._dealer = None if self._dealer is dealer else self._dealer
                time.sleep(0.1 * losses)
                continue
            if isinstance(answer, FeedError):
                raise answer
            return answer


def _find_or_start(name: str, order: Order) -> Any:
    with contextlib.suppress(ValueError):
        return ray.get_actor(name, NAMESPACE)
    try:
        packed = cloudpickle.dumps(order)
    except Exception as error:
        raise RecipeError(
            f"The feed cannot be sent to Ray: {error}. Pass map a class that opens files, locks "
            "and connections in its __init__, or use loader(local=True)."
        ) from None
    return (
        _dealer_class()
        .options(
            name=name,
            namespace=NAMESPACE,
            get_if_exists=True,
            num_cpus=0,
            resources={cluster.HEAD_RESOURCE: 0.0001},  # no other node is safe from preemption
            scheduling_strategy="DEFAULT",
            max_concurrency=100_000,
        )
        .remote(packed)
    )


@cache
def _dealer_class() -> Any:
    from feeds.engine.dealer import Dealer  # loads Ray Data, which only the first rank needs

    return ray.remote(Dealer)


def _get(ref: Any, stop: threading.Event) -> Any:
    while not ray.wait([ref], timeout=0.1)[0]:
        if stop.is_set():
            raise Stopped
    return ray.get(ref)
