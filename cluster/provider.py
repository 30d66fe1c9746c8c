"""Simulated nodes for Ray's autoscaler: each is a raylet on this machine."""

# mypy: allow-untyped-calls
import uuid
from typing import Any
from unittest import mock

from ray._private.parameter import RayParams
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider


class SimulatedNodes(FakeMultiNodeProvider):
    def create_node_with_resources_and_labels(
        self, node_config: Any, tags: Any, count: int, resources: dict[str, float], labels: Any
    ) -> None:
        # The autoscaler needs each node type's memory, but a raylet refuses it as a resource.
        resources = {name: amount for name, amount in resources.items() if name != "memory"}
        # Ray's minimal agent, as a raylet dies if its agent is slow to start on a busy machine.
        minimal = mock.patch("ray._private.utils.get_dashboard_dependency_error", ImportError)
        with self.lock, minimal, mock.patch("ray._private.parameter.RayParams", _own_parameters):
            super().create_node_with_resources_and_labels(
                node_config, tags, count, resources, labels
            )

    def non_terminated_nodes(self, tag_filters: dict[str, str]) -> list[str]:
        """A node whose raylet was killed is gone, like a spot machine that was taken back."""
        with self.lock:
            for name, entry in list(self._nodes.items()):
                node: Any = entry.get("node")
                if node and any(kind == "raylet" for kind, _ in node.dead_processes()):
                    self.terminate_node(name)
            return list(super().non_terminated_nodes(tag_filters))


def _own_parameters(**parameters: Any) -> RayParams:
    """Keeps apart what real nodes do not share, as they have a disk each."""
    return RayParams(
        # A node that unpacks a job's files first deletes the folder, in which the driver runs.
        runtime_env_dir_name=f"runtime_resources_{uuid.uuid4().hex[:8]}",
        # The head's monitor sees all logs, and each further one would repeat them.
        include_log_monitor=False,  # type: ignore[arg-type]
        **parameters,
    )
