"""An endless, bounded `map_batches` run."""

import logging
import queue
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import ray
import ray.data

from feeds.runtime.ray.packing import pack, unpack
from feeds.runtime.ray.ray_data import Executor, configure, count_try, gated

THREAD = "feeds-execution"
DATASET = "feeds_run"
POLL_S = 0.03
IDLE_POLL_S = 0.25
MIN_RUN_ITEMS = 8
MAX_RUN_ITEMS = 256
MAX_RUN_BYTES = 32 << 20

_lock = threading.Lock()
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
        poll_s: float = POLL_S,
    ) -> None:
        self._work, self._items, self._options, self._deliver = work, items, options, deliver
        self._is_ordered, self._poll_s = is_ordered, poll_s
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
        first, due, failure = 0, 0, None
        try:
            while not failure and self._admits(due, None):
                # Short at first, for a quick first batch.
                size = max(min(first + MIN_RUN_ITEMS, MAX_RUN_ITEMS), self._allowed - first)
                blocks, failure = _next_blocks(self._items, max(size, self.least_run))
                if not blocks:
                    break
                self._runs.put((first, *self._start(blocks, first)))
                first = self.items_taken = first + len(blocks)
                due = first - len(blocks) // 16  # a long run takes a while to start
        except Exception as error:
            failure = error
        self._runs.put(failure)

    def _start(self, blocks: list[pa.Table], first: int) -> tuple[Any, Any]:
        dataset = ray.data.from_blocks(blocks)
        dataset.set_name(DATASET)
        configure(dataset.context, is_ordered=self._is_ordered)
        dataset = dataset.map_batches(
            _Task(self._work),
            batch_size=None,
            batch_format="pyarrow",
            **self._options,
        )
        with gated(
            dataset.context, lambda n, is_busy: self._admits(first + n, IDLE_POLL_S, is_busy)
        ):
            executor = Executor(dataset.context, dataset.get_dataset_id(), self._poll_s)
            bundles = dataset._build_bundle_iterator(executor)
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


@dataclass(frozen=True)
class _Task:
    work: Callable[[Any], Iterator[Any]]

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        count_try()
        yield from map(pack, self.work(unpack(block)))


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
