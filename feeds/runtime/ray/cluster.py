"""What the cluster offers to data tasks, and what to say when it offers nothing."""

import sys
import time
import warnings
from dataclasses import dataclass
from typing import Any

import ray
from ray import cloudpickle

from feeds.core.errors import FeedError, FeedWarning
from feeds.planner.runner import Needs

ROLE_LABEL = "feeds/role"  # "head" or "data"; either one sends all read tasks to the data nodes
HEAD_RESOURCE = "node:__internal_head__"
OBJECT_STORE_SHARE = 0.25
CPU_WARNING_S = 5.0
BUSY_WARNING_S = 30.0
SILENCE_WARNING_S = 60.0


@dataclass(frozen=True)
class Capacity:
    has_data_nodes: bool
    slots: int  # tasks that the eligible nodes could run at once
    object_store_bytes: float

    @property
    def share_of_store(self) -> int:
        return int(OBJECT_STORE_SHARE * self.object_store_bytes)

    def task_options(self, needs: Needs) -> dict[str, Any]:
        placement = {"label_selector": {ROLE_LABEL: "data"}} if self.has_data_nodes else {}
        asked = {name: value for name, value in needs.resources.items() if name != "concurrency"}
        return {**asked, **placement, **({"num_cpus": needs.cpus} if needs.in_actors else {})}

    def most_tasks_ahead(self, needs: Needs) -> int:
        """More than fit at once, because it is waiting tasks that make the autoscaler add nodes."""
        fitting = self.share_of_store // max(needs.nbytes, 1)
        return max(min(self.slots + self.slots // 2, fitting), self.slots + 2)


def connect(address: str | None = None) -> None:
    """Joins the cluster, or starts a local Ray if there is none."""
    if not ray.is_initialized():
        ray.init(address=address)
    # In a spawned process this is the main script, which Ray's workers cannot import.
    if main := sys.modules.get("__mp_main__"):
        cloudpickle.register_pickle_by_value(main)


def capacity(needs: Needs) -> Capacity:
    nodes = live_nodes()
    roles = [node.get("Labels", {}).get(ROLE_LABEL) for node in nodes]
    if has_data_nodes := ("head" in roles or "data" in roles) and not needs.gpus:
        nodes = [node for node, role in zip(nodes, roles, strict=True) if role == "data"]
    return Capacity(
        has_data_nodes,
        sum(_slots(node["Resources"], needs) for node in nodes),
        sum(node["Resources"].get("object_store_memory", 0) for node in nodes),
    )


def actor_count(needs: Needs) -> int:
    """By default, as many as fit on the GPUs that no trainer has reserved."""
    return int(needs.resources.get("concurrency") or max(_unreserved("GPU") / needs.gpus, 1))


def live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


class Wait:
    """Breaks the silence of one wait for rows: warns, and fails if it never gets a CPU."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._began = self._unplaced_since = time.monotonic()
        self._warned = False

    def check(self, needs: Needs, *, started: bool) -> None:
        now = time.monotonic()
        if now - self._began < min(CPU_WARNING_S, self._timeout):
            return
        offer = capacity(needs)
        if started and offer.slots:
            self._unplaced_since = now
            if now - self._began > SILENCE_WARNING_S:
                self._warn(
                    f"A feed has waited {now - self._began:.0f} s for one task. Its storage or one "
                    "of its functions is slow or stuck; `feeds profile` tells which."
                )
            return
        is_late = now - self._unplaced_since > self._timeout
        # Tasks also hold CPUs while their workers boot, which is no cause for alarm.
        is_hopeless = not offer.slots or _unreserved("CPU") < needs.cpus
        is_hopeless = is_hopeless or _unreserved("GPU") < needs.gpus
        if is_late or is_hopeless or now - self._began > BUSY_WARNING_S:
            cause, unit = _shortage(offer, needs), "GPU" if needs.gpus else "CPU"
            if is_late:
                raise FeedError(f"No read task got a {unit} in {self._timeout:g} s. {cause}")
            self._warn(
                f"A feed is waiting for a {unit}, and gives up after {self._timeout:g} s. {cause}"
            )

    def check_blocks(self, needs: Needs) -> None:
        """For blocks that have been made, and that Ray must make again if their node has died."""
        waited = time.monotonic() - self._began
        if waited < min(CPU_WARNING_S, self._timeout):
            return
        offer = capacity(needs)
        if offer.slots and waited < min(SILENCE_WARNING_S, self._timeout):
            return
        cause = "Its node may have died." if offer.slots else _shortage(offer, needs)
        if waited > self._timeout:
            raise FeedError(f"A block of rows did not arrive in {self._timeout:g} s. {cause}")
        self._warn(
            f"A feed is waiting for a block of rows, and gives up after {self._timeout:g} s. "
            f"{cause}"
        )

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(message, FeedWarning, stacklevel=1)


def _slots(resources: dict[str, float], needs: Needs) -> int:
    asked = {"CPU": needs.cpus, "GPU": needs.gpus, "memory": needs.resources.get("memory")}
    fitting = [resources.get(name, 0) / value for name, value in asked.items() if value]
    most = [needs.resources["concurrency"]] if "concurrency" in needs.resources else []
    return int(min(fitting + most))


def _unreserved(name: str) -> float:
    """Those outside placement groups, such as Ray Train's."""
    groups = [g for g in ray.util.placement_group_table().values() if g["state"] == "CREATED"]
    reserved = sum(bundle.get(name, 0) for g in groups for bundle in g["bundles"].values())
    return float(ray.cluster_resources().get(name, 0) - reserved)


def _shortage(offer: Capacity, needs: Needs) -> str:
    resources = {"num_cpus": needs.cpus, **needs.resources}
    asked = ", ".join(f"{name}={value:g}" for name, value in resources.items() if value)
    if not offer.slots:
        nodes = f"node labelled {ROLE_LABEL}=data" if offer.has_data_nodes else "node"
        return f"No {nodes} can run a task with {asked}. An autoscaler may still be adding one."
    known = ray.cluster_resources(), ray.available_resources()
    total, free = (r.get("GPU", 0) for r in known)
    if free < needs.gpus:
        return (
            f"Its function needs {asked}, and {free:g} of the cluster's {total:g} GPUs are free. "
            "Unless its actors are still starting, Train workers or other feeds hold them: use "
            "fewer workers, share a GPU with a num_gpus below 1 and concurrency=, or add GPUs."
        )
    total, free = (r.get("CPU", 0) for r in known)
    if free >= needs.cpus:
        return "CPUs are free, so Ray's workers are slow to start. See the raylet's log."
    return (
        f"A read task needs {asked}, and {free:g} of the cluster's {total:g} CPUs are free. Train "
        "workers hold theirs: use fewer workers, give them fewer CPUs with resources_per_worker, "
        "or add CPUs."
    )
