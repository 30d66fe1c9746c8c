"""Workers load the code of a feed's tasks while its dealer boots, and not after it."""

from typing import Any

import ray

from feeds.core.lazy import load
from feeds.planner.runner import Needs
from feeds.runtime.ray import cluster

_warmed: set[str] = set()  # jobs; later loaders find workers that the first has used


def warm_workers(most: int) -> None:
    """On CPUs that are free now, so that it asks nothing of an autoscaler."""
    context = ray.get_runtime_context()
    if (job := context.get_node_id() + context.get_job_id()) in _warmed:
        return
    _warmed.add(job)
    offer = cluster.capacity(Needs())
    task: Any = ray.remote(load).options(
        max_retries=0, scheduling_strategy="DEFAULT", **offer.task_options(Needs())
    )
    for _ in range(min(most, offer.slots, int(ray.available_resources().get("CPU", 0)))):
        task.remote("feeds.runtime.ray.tickets", "feeds.planner.plan")
