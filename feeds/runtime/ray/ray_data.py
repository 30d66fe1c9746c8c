"""An endless, bounded `map_batches` run.

All that feeds needs of Ray's internals is here and in `actor_pool`. tests/runtime/test_ray_data.py
and test_closing.py hold each assumption:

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
import queue
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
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
from feeds.runtime.ray.packing import pack, unpack

THREAD = "feeds-execution"
DATASET = "feeds_run"
DEALER_POLL_S = 0.002  # for more blocks, once one has come; Ray Data's default is 0.1
IDLE_POLL_S = 0.25
MAX_TASK_RETRIES = 8
MIN_RUN_ITEMS = 8
MAX_RUN_ITEMS = 256
MAX_RUN_BYTES = 32 << 20

_lock = threading.Lock()
_gates: dict[str, "_Gate"] = {}
_executions: "weakref.WeakSet[Execution]" = weakref.WeakSet()
_cancelled: set[Any] = set()  # a reference for each task, ready once it has ended


@dataclass(frozen=True)
class Output:
    """A value that a task yielded."""

    ticket: int  # the position of the task's item
    ref: Any


class Execution:
    """Runs `work` on each item as a Ray Data task, and hands the outputs to `deliver`.

    Ray Data needs all of a Dataset's inputs at its start, so items go in bounded, overlapping runs.
    `deliver` is called on other threads, last of all with None or with an exception.
    Unless `is_ordered`, no task's outputs wait for those of another.
    """

    def __init__(
        self,
        work: Callable[[Any], Iterator[Any]],
        items: Iterator[Any],
        options: dict[str, Any],
        deliver: Callable[[Output | BaseException | None], object],
        *,
        is_ordered: bool = True,
    ) -> None:
        self._work, self._items, self._options, self._deliver = work, items, options, deliver
        self._is_ordered = is_ordered
        self._changed = threading.Condition()
        self.items_taken = self._allowed = 0
        self.least_run = 0  # items
        self._closed, self._has_ended, self._is_urgent = False, False, True
        self._executors: list[Any] = []
        self._runs: queue.SimpleQueue[tuple[int, Any, Any] | BaseException | None]
        self._runs = queue.SimpleQueue()
        with _lock:
            _executions.add(self)
        _quieten_own_runs()
        for target in (self._start_runs, self._collect):
            threading.Thread(target=target, name=THREAD, daemon=True).start()

    def allow(self, tickets: int) -> None:
        """Lets the first `tickets` tasks start."""
        with self._changed:
            if tickets > self._allowed:
                self._allowed = tickets
                self._changed.notify_all()

    def set_urgent(self, is_urgent: bool) -> None:
        """Otherwise outputs are collected seldom, as each look for them costs milliseconds."""
        with self._changed:
            self._is_urgent = is_urgent
            self._changed.notify_all()

    def close(self) -> None:
        """Interrupts the tasks."""
        with self._changed:
            self._closed = True
            executors = list(self._executors)
            self._changed.notify_all()
        for executor in executors:
            _note_cancelled(executor.running_tasks())
            executor.shutdown(force=False)  # waits for any other thread that is doing the same
            self._forget(executor)

    def _forget(self, executor: Any) -> None:
        executor.release_function()
        with self._changed:
            self._executors = [one for one in self._executors if one is not executor]

    def _admits(self, ticket: float, timeout: float | None, has_tasks: bool = False) -> bool:
        def is_due() -> bool:
            return self._closed or ticket < self._allowed or (has_tasks and self._is_urgent)

        with self._changed:
            self._changed.wait_for(is_due, timeout)
            return not self._closed and ticket < self._allowed

    def _start_runs(self) -> None:
        first, failure = 0, None
        try:
            while not failure and self._admits(first, None):
                # Short at first, for a quick first batch.
                size = max(min(first + MIN_RUN_ITEMS, MAX_RUN_ITEMS), self._allowed - first)
                blocks, failure = _next_blocks(self._items, max(size, self.least_run))
                if not blocks:
                    break
                self._runs.put((first, *self._start(blocks, first)))
                first = self.items_taken = first + len(blocks)
        except Exception as error:
            failure = error
        self._runs.put(failure)

    def _start(self, blocks: list[pa.Table], first: int) -> tuple[Any, Any]:
        dataset = ray.data.from_blocks(blocks)
        dataset.set_name(DATASET)
        gate = f"{id(self)}-{first}"
        configure(dataset.context, gate, is_ordered=self._is_ordered)
        dataset = dataset.map_batches(
            _Task(self._work),
            batch_size=None,
            batch_format="pyarrow",
            **self._options,
        )
        executor = Executor(dataset.context, dataset.get_dataset_id())
        if not self._is_ordered:  # tickets, which poll only while a block is on its way
            executor.poll_s = 0.01
        _gates[gate] = lambda task, has_tasks: self._admits(first + task, IDLE_POLL_S, has_tasks)
        try:
            bundles = dataset._build_bundle_iterator(executor)
        finally:
            del _gates[gate]
        return self._noted(executor, bundles)

    def _noted(self, executor: Any, bundles: Any) -> tuple[Any, Any]:
        with self._changed:
            self._executors.append(executor)
        if self._closed:
            self.close()
        return executor, bundles

    def _collect(self) -> None:
        threads: list[threading.Thread] = []
        while isinstance(run := self._runs.get(), tuple):
            threads = [thread for thread in threads if thread.is_alive()]
            threads.append(threading.Thread(None, self._collect_run, THREAD, run, daemon=True))
            del run
            threads[-1].start()
            if self._is_ordered:
                threads[-1].join()
        for thread in threads:
            thread.join()
        self._end(run)

    def _collect_run(self, first: int, executor: Any, bundles: Any) -> None:
        try:
            for bundle in bundles:
                for ref, about in zip(bundle.block_refs, bundle.metadata, strict=True):
                    # A task that yields nothing leaves an empty block.
                    if about.num_rows and not self._has_ended:
                        self._deliver(Output(first + about.exec_stats.task_idx, ref))
            self._forget(executor)
        except Exception as error:
            self._end(error)

    def _end(self, outcome: BaseException | None) -> None:
        with self._changed:
            is_due, self._has_ended = not (self._closed or self._has_ended), True
        if is_due:
            self._deliver(outcome)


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
    gc.freeze()  # or each full collection would go through Ray Data's and pandas' modules


def end_all_tasks(timeout: float) -> None:
    """Call it before a dealer ends.

    Ray kills a task whose owner has died, but keeps its arguments in the object store for as long
    as the node lives: https://github.com/ray-project/ray/issues/64627
    """
    with _lock:
        executions = list(_executions)
    for execution in executions:
        execution.close()
    running = _note_cancelled([])
    for task in running:  # one that was only interrupted may be deep in a call
        ray.cancel(task, force=True)
    if running:
        ray.wait(running, num_returns=len(running), timeout=timeout, fetch_local=False)


def address_of(ref: Any) -> tuple[bytes, ...]:
    """For `ref_at`. An owner tracks each process that gets a reference, but none that gets this."""
    worker: Any = ray._private.worker.global_worker
    _, owner, status = worker.core_worker.serialize_object_ref(ref)
    return ref.binary(), owner, status


def ref_at(address: tuple[bytes, ...]) -> Any:
    """It does not keep the object. Once the owner has let that go, `ray.get` raises."""
    binary, owner, status = address
    return _object_ref_deserializer(binary, "", owner, status, None)


def _note_cancelled(tasks: list[Any]) -> list[Any]:
    """All the cancelled tasks that have not ended. It forgets the others."""
    with _lock:
        if known := [*_cancelled, *set(tasks) - _cancelled]:
            _, known = ray.wait(known, num_returns=len(known), timeout=0, fetch_local=False)
        _cancelled.clear()
        _cancelled.update(known)
    return known


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Drops Ray Data's notes on the start and end of our runs. Failures are raised anyway."""
    return record.threadName != THREAD and f"{DATASET}_" not in record.getMessage()


def _quieten_own_runs() -> None:
    for module in ("progress", "logging", "execution.streaming_executor"):
        logging.getLogger(f"ray.data._internal.{module}").addFilter(_is_worth_logging)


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
    poll_s = 0.03  # for any block; no task starts meanwhile

    def __init__(self, context: DataContext, name: str) -> None:
        super().__init__(context, name)
        self._metadata_fetcher = InlineMetadataFetcher()  # the other holds a block for a step

    def _scheduling_loop_step(self, topology: Any) -> bool:
        """Ray's own wait lasts its whole time, unless every task has a block."""
        if tasks := [task.get_waitable() for op in topology for task in op.get_active_tasks()]:
            ray.wait(tasks, timeout=self.poll_s, fetch_local=False)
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


@dataclass(frozen=True)
class _Task:
    work: Callable[[Any], Iterator[Any]]

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        count_try()
        yield from map(pack, self.work(unpack(block)))


def count_try() -> None:
    worker: Any = ray._private.worker.global_worker
    if worker.core_worker.get_current_task_attempt_number() > MAX_TASK_RETRIES:
        raise TooManyTries


def configure(context: DataContext, gate: str | None, *, is_ordered: bool) -> None:
    context.target_max_block_size = 1
    context.execution_options.preserve_order = is_ordered
    context.set_config(ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY, [_GatePolicy] if gate else [])
    context.set_config("feeds.gate", gate)
    context.op_resource_reservation_enabled = False
    context._max_num_blocks_in_streaming_gen_buffer = None  # type: ignore[assignment]
    context.execution_no_progress_timeout_s = -1  # a trainer may pause for as long as it likes
    context.issue_detectors_config.detectors = []
    context.memory_usage_poll_interval_s = None
    context.enable_progress_bars = context.print_on_execution_start = False


def _next_blocks(items: Iterator[Any], count: int) -> tuple[list[pa.Table], Exception | None]:
    """Up to `count` items, and the error that ended them, which is due only after their outputs."""
    blocks: list[pa.Table] = []
    nbytes = 0
    try:
        for item in items:
            blocks.append(pack(item))
            nbytes += blocks[-1].nbytes
            if len(blocks) >= count or nbytes > MAX_RUN_BYTES:
                break
    except Exception as error:
        return blocks, error
    return blocks, None
