"""A rank's side of the dealer: finds it, starts it if need be, and fetches blocks."""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import GetTimeoutError, RayActorError, RayError

from feeds.core.errors import FeedError, RecipeError
from feeds.order.dealing import Seating
from feeds.order.pools import Layout
from feeds.recipe.state import Identity
from feeds.runtime.ray import cluster
from feeds.runtime.ray.packing import unpack
from feeds.runtime.server import Delivery, Form, Server, Slab, Stopped, Waiting
from feeds.tasks.slabs import Block, Key

NAMESPACE = "feeds"
MAX_LOSSES = 8  # of the dealer or of a block, in a row
LEAVE_S = 30.0

# An actor ends with its creator's last handle, which other ranks may outlast.
_handles_kept: dict[str, Any] = {}


class DealerClient(Server):
    def __init__(self, delivery: Delivery, name: str, rank: int) -> None:
        """Starts the dealer if no other rank has. It boots in the background."""
        self._delivery, self._name, self._rank = delivery, name, rank
        self._identity = Identity(delivery.recipe)
        self._session = _session()
        self._is_driver = ray.get_runtime_context().worker.mode == ray.SCRIPT_MODE
        self._seating: Seating | None = None
        self._lock = threading.Lock()
        self._dealer: Any = None
        self._joined: Any = None
        self._find()

    def seating(self, stop: threading.Event) -> Seating:
        if self._seating is None:
            self._seating = self._call(lambda _: self._joined, stop)
            self._delivery = replace(self._delivery, seating=self._seating)
        return self._seating

    def reading(self, layout: Layout, stop: threading.Event) -> Callable[[Key], Slab]:
        form = Form(layout, self.seating(stop))
        previous: Key | None = None

        def next_slab(key: Key) -> Slab:
            nonlocal previous
            find = partial(self._refs, form, key, previous, stop)
            previous = key
            return cache(partial(self._block, [], find, stop))

        return next_slab

    def rows(self, layout: Layout, epoch: int) -> int:
        rows: int = self._call(lambda dealer: dealer.rows.remote(layout, epoch), threading.Event())
        return rows

    def close(self) -> None:
        with self._lock:
            dealer, self._dealer = self._dealer, None
        if dealer is None or _session() != self._session:
            return
        with contextlib.suppress(RayError):
            if self._leave(dealer):
                _handles_kept.pop(self._name, None)
                ray.kill(dealer)
            else:
                _handles_kept[self._name] = dealer

    def close_at_exit(self) -> None:
        if self._is_driver:  # a worker has lost its link to Ray by then
            self.close()

    def _leave(self, dealer: Any) -> bool:
        """Whether the dealer is now this rank's to end."""
        is_alone = self._delivery.members == 1
        if is_alone and not ray.wait([self._joined], timeout=0)[0]:
            return True  # it is still booting, so it has no tasks
        try:
            return bool(ray.get(dealer.leave.remote(self._rank), timeout=LEAVE_S))
        except GetTimeoutError:
            return is_alone

    def _find(self) -> tuple[Any, Any]:
        """The dealer, and its answer to this rank's joining."""
        with self._lock:
            self._require_ray()
            if self._dealer is None:
                self._dealer = find_or_start(self._name, self._delivery)
                identity = self._identity
                self._joined = self._dealer.join.remote(self._rank, identity.data, identity.recipe)
            return self._dealer, self._joined

    def _refs(self, form: Form, key: Key, previous: Key | None, stop: threading.Event) -> Any:
        patience = cluster.Patience(self._delivery.timeout)
        while True:
            answer = self._call(lambda d: d.slab.remote(self._rank, form, key, previous), stop)
            if not isinstance(answer, Waiting):
                return answer
            if answer.needs:
                patience.check(answer.needs, started=answer.started)
            else:  # the dealer minds its own passes
                patience = cluster.Patience(self._delivery.timeout)

    def _block(
        self, refs: list[Any], find: Callable[[], list[Any]], stop: threading.Event, number: int
    ) -> Block:
        for _ in range(MAX_LOSSES):
            refs[:] = refs or find()
            try:
                block: Block = unpack(self._get(refs[number], stop))
                return block
            except RayError as error:
                loss = error
            lost, refs[:] = refs[number].hex(), []
            self._call(partial(_report_loss, lost), stop)
        raise FeedError(f"Ray lost the same rows {MAX_LOSSES} times: {loss}")

    def _call(self, request: Callable[[Any], Any], stop: threading.Event) -> Any:
        for losses in range(MAX_LOSSES):
            dealer, joined = self._find()
            try:
                if not isinstance(answer := self._get(joined, stop), FeedError):
                    answer = self._get(request(dealer), stop)
            except RayActorError as error:
                loss = error
                if getattr(error, "actor_init_failed", False):
                    break
                with self._lock:
                    self._dealer = None if self._dealer is dealer else self._dealer
                stop.wait(0.05 * 2**losses)  # its name is free only once Ray has seen it die
                continue
            if isinstance(answer, FeedError):
                raise answer
            return answer
        raise FeedError(f"The feed's dealer could not be started: {loss}")

    def _get(self, ref: Any, stop: threading.Event) -> Any:
        while not stop.is_set():
            self._require_ray()
            if ray.wait([ref], timeout=0.1)[0]:
                return ray.get(ref)
        raise Stopped

    def _require_ray(self) -> None:
        if _session() != self._session:  # any other call would start a new Ray
            raise FeedError("Ray was shut down while the loader was open. Close loaders first.")


def _session() -> tuple[str, str] | None:
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_worker_id()


def _report_loss(ref: str, dealer: Any) -> Any:
    return dealer.lost.remote(ref)


def find_or_start(name: str, delivery: Delivery) -> Any:
    with contextlib.suppress(ValueError):
        return ray.get_actor(name, NAMESPACE)
    try:
        packed = cloudpickle.dumps(
            replace(delivery, options=replace(delivery.options, device=None))
        )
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
    from feeds.runtime.ray.dealer import Dealer  # loads Ray Data, which only the first rank needs

    return ray.remote(Dealer)
