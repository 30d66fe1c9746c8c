"""A loader's link to one dealer: it finds the dealer, starts it if need be, and calls it."""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import GetTimeoutError, RayActorError, RayError

from feeds.core.errors import FeedError, RecipeError
from feeds.order.dealing import Seating
from feeds.recipe.identity import Identity
from feeds.runtime.ray import cluster
from feeds.runtime.ray.dealer import Dealer
from feeds.runtime.server import Delivery, Stopped

NAMESPACE = "feeds"
MAX_DEATHS = 8  # in a row
LEAVE_S = 30.0

# An actor ends with its creator's last handle, which other ranks may outlast.
_handles_kept: dict[str, Any] = {}


class DealerLink:
    def __init__(self, delivery: Delivery, name: str, member: int, number: int) -> None:
        """Starts the dealer if no other rank has. It boots in the background."""
        self.delivery, self._member, self._number = delivery, member, number
        self.name = f"{name}-{number}" if number else name
        self._identity = Identity(delivery.recipe)
        self._session = _session()
        self._lock = threading.Lock()
        self.dealer: Any = None
        self._joined: Any = None  # the dealer's answer, or a reference to it
        self.find()

    def seating(self, stop: threading.Event) -> Seating:
        """That of the rank which started the dealer."""
        self.call(lambda _: None, stop)
        self.delivery = replace(self.delivery, seating=self._joined)
        return self.delivery.seating

    def call(self, request: Callable[[Any], Any], stop: threading.Event) -> Any:
        for deaths in range(MAX_DEATHS):
            dealer, answer = self.find()
            try:
                if isinstance(answer, ray.ObjectRef):
                    answer = self.get([answer], stop)[0]
                    with self._lock:
                        self._joined = answer if self.dealer is dealer else self._joined
                if not isinstance(answer, FeedError) and (answer := request(dealer)):
                    answer = self.get([answer], stop)[0]
            except RayActorError as error:
                death = error
                if getattr(error, "actor_init_failed", False):
                    break
                with self._lock:
                    self.dealer = None if self.dealer is dealer else self.dealer
                stop.wait(0.05 * 2**deaths)  # its name is free only once Ray has seen it die
                continue
            if isinstance(answer, FeedError):
                raise answer
            return answer
        raise FeedError(f"The feed's dealer could not be started: {death}")

    def get(
        self, refs: list[Any], stop: threading.Event, on_wait: Callable[[], None] = lambda: None
    ) -> list[Any]:
        while not stop.is_set():
            self._require_ray()
            if not ray.wait(refs, num_returns=len(refs), timeout=0.1)[1]:
                values: list[Any] = ray.get(refs)
                return values
            on_wait()
        raise Stopped

    def close(self) -> None:
        with self._lock:
            dealer, self.dealer = self.dealer, None
        if dealer is None or _session() != self._session:
            return
        with contextlib.suppress(RayError):
            if self._leave(dealer):
                _handles_kept.pop(self.name, None)
                ray.kill(dealer)
            else:
                _handles_kept[self.name] = dealer

    def find(self) -> tuple[Any, Any]:
        """The dealer, and its answer to this rank's joining."""
        with self._lock:
            self._require_ray()
            if self.dealer is None:
                self.dealer = find_or_start(self.name, self.delivery, self._number)
                identity = self._identity
                self._joined = self.dealer.join.remote(self._member, identity.data, identity.recipe)
            return self.dealer, self._joined

    def _leave(self, dealer: Any) -> bool:
        """Whether the dealer is now this rank's to end."""
        is_alone = self.delivery.members == 1
        is_pending = isinstance(self._joined, ray.ObjectRef)
        if is_alone and is_pending and not ray.wait([self._joined], timeout=0)[0]:
            return True  # it is still booting, so it has no tasks
        try:
            return bool(ray.get(dealer.leave.remote(self._member), timeout=LEAVE_S))
        except GetTimeoutError:
            return is_alone

    def _require_ray(self) -> None:
        if _session() != self._session:  # any other call would start a new Ray
            raise RecipeError("Ray was shut down while the loader was open. Close loaders first.")


def _session() -> tuple[str, str] | None:
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_worker_id()


def find_or_start(name: str, delivery: Delivery, number: int) -> Any:
    with contextlib.suppress(ValueError):
        return ray.get_actor(name, NAMESPACE)
    try:
        # Unpickling a device would load torch in the dealer.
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
            enable_task_events=False,  # they would cost it more than most requests do
        )
        .remote(packed, number)
    )


@cache
def _dealer_class() -> Any:
    return ray.remote(Dealer)
