"""An actor beside the ranks of one node, which asks a dealer once for all of them.

It is only a short cut: where it has no answer, or has died, a rank asks the dealer itself.
"""

import asyncio
from collections import defaultdict
from functools import cache
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from feeds.core.errors import FeedError
from feeds.order.dealing import Seating
from feeds.runtime.ray.link import NAMESPACE
from feeds.runtime.ray.requests import Dealt, Request, Waiting

MIN_NODES = 4  # with fewer, a dealer's time goes to its tasks
KEPT_ANSWERS = 4


class Relay:
    def __init__(self) -> None:
        self._dealers: dict[str, Any] = {}
        self._answers: dict[tuple[Any, ...], asyncio.Task[Any]] = {}
        # By dealer and member: the last request that was answered here, of which it has not heard.
        self._served: defaultdict[str, dict[int, Request]] = defaultdict(dict)

    async def round(
        self, dealer: str, reading: int, request: Request
    ) -> Dealt | Waiting | FeedError | None:
        """`reading` counts the rank's jumps. Blocks that were dealt before one may be gone."""
        question = (dealer, reading, request.form, request.origin, request.key)
        if is_first := question not in self._answers:
            self._answers[question] = asyncio.create_task(self._forward(dealer, request))
        asked = self._answers[question]
        while len(self._answers) > KEPT_ANSWERS:
            del self._answers[next(iter(self._answers))]
        answer: Dealt | Waiting | FeedError | None = await asked
        if not isinstance(answer, tuple):
            if self._answers.get(question) is asked:
                del self._answers[question]
            return answer if is_first or isinstance(answer, Waiting) else None
        if not is_first:
            self._served[dealer][request.member] = request
        return answer

    async def _forward(self, dealer: str, request: Request) -> Any:
        served = self._served.pop(dealer, {}).values()
        try:
            if dealer not in self._dealers:
                self._dealers[dealer] = await asyncio.to_thread(ray.get_actor, dealer, NAMESPACE)
            places = [(one.member, tuple(one.origin), tuple(one.key)) for one in served]
            return await self._dealers[dealer].round.remote(request, places)
        except (ValueError, RayError):  # the ranks will start another
            self._dealers.pop(dealer, None)
            return None


def relay_for(feed_name: str, seating: Seating, rank: int) -> Any:
    """Starts it if no other rank of the node has. None where it would not pay."""
    if seating.width == 1 or seating.nodes < MIN_NODES:
        return None
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
    return (
        _relay_class()
        .options(
            name=f"{feed_name}-relay-{rank // seating.width}",
            namespace=NAMESPACE,
            get_if_exists=True,
            num_cpus=0,
            scheduling_strategy=here,
            enable_task_events=False,
        )
        .remote()
    )


@cache
def _relay_class() -> Any:
    return ray.remote(Relay)
