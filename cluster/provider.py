"""Simulated nodes for Ray's autoscaler: each is a raylet on this machine."""

# mypy: allow-untyped-calls
from typing import Any
from unittest import mock

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider


class SimulatedNodes(FakeMultiNodeProvider):
    def create_node_with_resources_and_labels(
        self, node_config: Any, tags: Any, count: int, resources: dict[str, float], labels: Any
    ) -> None:
        # The autoscaler needs each node type's memory, but a raylet refuses it as a resource.
        resources = {name: amount for name, amount in resources.items() if name != "memory"}
        # Ray's minimal agent, as a raylet dies if its agent is slow to start on a busy machine.
        minimal = mock.patch("ray._private.utils.get_dashboard_dependency_error", ImportError)
        # The head's monitor sees all nodes' logs. Each further one would repeat every line.
        unmonitored = mock.patch("ray._private.node.Node.start_log_monitor")
        with self.lock, minimal, unmonitored:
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
