"""What `execution` and `actor_pool` need of Ray's internals.

tests/runtime/test_ray_data.py and test_closing.py hold each assumption:

- With `target_max_block_size` at 1, a task's one-row tables stay separate blocks, in order.
- `exec_stats.task_idx` is the position of a block's input.
- Without `preserve_order`, each task's blocks still come in order.
- A back-pressure policy decides when a task starts. Ray's own policies pause running tasks, and a
  paused task keeps its CPU from any other feed.
- `_consumer_idling` would start tasks against the policy whenever the output has been collected.
- A run that makes no resource requests of its own leaves scaling to its waiting tasks.
- A run that ends early cancels its tasks, and waits for none.
- A task can tell how often it has been tried.
- An object can be fetched by its address, without its owner's knowledge, for as long as it lives.

It changes only executors of its own. `tune_for_dealer` goes further, and feeds works without it.
"""

import contextlib
import gc
import logging
import math
import sys
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import ray
import ray.data
from ray._private.serialization import _object_ref_deserializer
from ray.data import DataContext, ExecutionResources
from ray.data._internal.cluster_autoscaler import ClusterAutoscaler
from ray.data._internal.execution import streaming_executor, streaming_executor_state
from ray.data._internal.execution.backpressure_policy import (
    ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY,
    BackpressurePolicy,
)
from ray.data._internal.execution.interfaces import BlockEntry as BlockEntry
from ray.data._internal.execution.interfaces import RefBundle as RefBundle
from ray.data._internal.execution.metadata_fetcher import InlineMetadataFetcher

from feeds.core.errors import FeedError

DEALER_POLL_S = 0.002  # for more blocks, once one has come; Ray Data's default is 0.1
MAX_TASK_RETRIES = 8

_gates: dict[str, "_Gate"] = {}


def tune_for_dealer() -> None:
    """Changes settings of the whole process, so call it only in one of ours."""
    streaming_executor_state.WAIT_FOR_TASK_COMPLETION_TIMEOUT_S = DEALER_POLL_S
    # Ray's own would each start an actor, which nothing here needs.
    vars(streaming_executor)["_StatsManager"] = _NoStats()
    vars(streaming_executor)["create_cluster_autoscaler"] = lambda *_, **__: _NoRequests()
    logging.getLogger("ray.data").setLevel(logging.INFO)  # its debug log costs more than a task
    # Ray Data calls ray.get on threads of its own, which Ray takes for the event loop.
    logging.getLogger("ray._private.worker").addFilter(
        lambda record: "blocking ray.get" not in record.getMessage()
    )
    sys.setswitchinterval(0.001)  # or a thread that plans keeps the others from starting tasks
    gc.freeze()  # or each full collection would go through Ray Data's and pandas' modules


def address_of(ref: Any) -> tuple[bytes, ...]:
    """For `ref_at`. An owner tracks each process that gets a reference, but none that gets this."""
    worker: Any = ray._private.worker.global_worker
    _, owner, status = worker.core_worker.serialize_object_ref(ref)
    return ref.binary(), owner, status


def ref_at(address: tuple[bytes, ...]) -> Any:
    """It does not keep the object. Once the owner has let that go, `ray.get` raises."""
    binary, owner, status = address
    return _object_ref_deserializer(binary, "", owner, status, None)


_Gate = Callable[[float, bool], bool]


class _GatePolicy(BackpressurePolicy):
    def __init__(self, data_context: DataContext, *others: Any) -> None:
        super().__init__(data_context, *others)
        self._admits = _gates[data_context.get_config("feeds.gate")]

    def can_add_input(self, op: Any) -> bool:
        """The executor's loop rests here. With no task to wait for, it would otherwise spin."""
        if not op.input_dependencies:
            return True
        has_tasks = op.num_active_tasks() > 0
        if self._topology[op].has_pending_bundles():
            return self._admits(op.metrics.num_tasks_submitted, has_tasks)
        if has_tasks:
            self._admits(math.inf, has_tasks)
        return True


class _NoRequests(ClusterAutoscaler):
    """Ray Data's own requests outlast a run by minutes, and can bring up GPU nodes for CPU work."""

    def try_trigger_scaling(self) -> None:
        return None

    def on_executor_shutdown(self) -> None:
        return None

    def get_total_resources(self) -> ExecutionResources:
        return ExecutionResources(cpu=1, object_store_memory=1)  # only shown, never enforced


class _NoStats:
    """A loader publishes its own figures."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *_, **__: None


class Executor(streaming_executor.StreamingExecutor):
    def __init__(self, context: DataContext, name: str, poll_s: float) -> None:
        """`poll_s` is its longest wait for any block. No task starts meanwhile."""
        super().__init__(context, name)
        self._poll_s = poll_s
        self._metadata_fetcher = InlineMetadataFetcher()  # the other holds a block for a step

    def _scheduling_loop_step(self, topology: Any) -> bool:
        """Ray's own wait lasts its whole time, unless every task has a block."""
        if tasks := [task.get_waitable() for op in topology for task in op.get_active_tasks()]:
            ray.wait(tasks, timeout=self._poll_s, fetch_local=False)
        return super()._scheduling_loop_step(topology)

    @property
    def _cluster_autoscaler(self) -> ClusterAutoscaler:
        return _NoRequests()

    @_cluster_autoscaler.setter
    def _cluster_autoscaler(self, rays_own: ClusterAutoscaler) -> None:
        rays_own.on_executor_shutdown()

    @property
    def _lineage_tracker(self) -> None:
        """Where a job lets Ray Data make lost blocks again, it would renumber their tasks."""
        return None

    @_lineage_tracker.setter
    def _lineage_tracker(self, rays_own: object) -> None:
        return None

    def _consumer_idling(self) -> bool:
        return False

    def _report_current_usage(self) -> None:
        return None

    def _refresh_progress_manager(self, topology: Any) -> None:
        return None

    def release_function(self) -> None:
        """After the run. Its operators are a cycle, which would pin the function's references."""
        for op in list(self._topology or ()):
            vars(op).pop("_map_transformer_ref", None)  # a cached property

    def running_tasks(self) -> list[Any]:
        """A reference for each, which is ready once it has ended."""
        with contextlib.suppress(RuntimeError):  # its thread has changed a dict meanwhile
            tasks: list[Any] = [
                task for op in self._topology or () for task in op.get_active_tasks()
            ]
            return [task.get_waitable().completed() for task in tasks]
        return self.running_tasks()


class TooManyTries(FeedError):
    """Ray Data tries a task again for ever, if its process dies.

    Ray drops this error if an earlier try has yielded a block: the task then just ends too soon.
    """


def count_try() -> None:
    worker: Any = ray._private.worker.global_worker
    if worker.core_worker.get_current_task_attempt_number() > MAX_TASK_RETRIES:
        raise TooManyTries


@contextlib.contextmanager
def gated(context: DataContext, admits: _Gate) -> Iterator[None]:
    """Wraps the start of a run. `admits` gets a task's number, and whether any task is running."""
    context.set_config(ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY, [_GatePolicy])
    context.set_config("feeds.gate", name := uuid.uuid4().hex)  # a context must be pickled
    _gates[name] = admits
    try:
        yield
    finally:
        del _gates[name]


def configure(context: DataContext, *, is_ordered: bool) -> None:
    context.target_max_block_size = 1
    context.execution_options.preserve_order = is_ordered
    context.set_config(ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY, [])
    context.op_resource_reservation_enabled = False
    context._max_num_blocks_in_streaming_gen_buffer = None  # type: ignore[assignment]
    context.execution_no_progress_timeout_s = -1  # a trainer may pause for as long as it likes
    context.issue_detectors_config.detectors = []
    context.memory_usage_poll_interval_s = None
    context.enable_progress_bars = context.print_on_execution_start = False
