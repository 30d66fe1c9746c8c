"""An `Execution` in Ray Data's actor pool. It is one run, so that each actor builds a model once.

It needs more of Ray's internals than `ray_data` does. tests/runtime/test_actor_pool.py holds:

- A run goes on while its source has not completed, and takes bundles that are added to it.
- A pandas block is pickled by Ray, which thus keeps track of the references in an item.
- A forced shutdown kills the actors, and their blocks outlast them.
"""

import contextlib
import queue
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import ray
import ray.data
from ray.data import DataContext
from ray.data.block import BlockMetadata

from feeds.planner.runner import Needs
from feeds.runtime.ray import cluster
from feeds.runtime.ray.execution import DATASET, IDLE_POLL_S, POLL_S, Execution, Output
from feeds.runtime.ray.packing import pack
from feeds.runtime.ray.ray_data import (
    BlockEntry,
    Executor,
    RefBundle,
    configure,
    count_try,
)

TASKS_IN_AN_ACTOR = 2  # one waits, so that the GPU does not


def execute(
    work: Callable[[Any], Iterator[Any]],
    items: Iterator[Any],
    needs: Needs,
    deliver: Callable[[Output | BaseException | None], object],
    **settings: Any,
) -> Execution:
    """In tasks or in actors, as `needs` says."""
    kind = ActorExecution if needs.in_actors else Execution
    return kind(work, items, run_options(needs), deliver, **settings)


def run_options(needs: Needs) -> dict[str, Any]:
    """Those of `map_batches`."""
    options = cluster.capacity(needs).task_options(needs)
    if not needs.in_actors:
        return options
    pool = ray.data.ActorPoolStrategy(
        size=cluster.actor_count(needs), max_tasks_in_flight_per_actor=TASKS_IN_AN_ACTOR
    )
    return options | {"compute": pool}


class ActorExecution(Execution):
    """It takes an item only when its task may start."""

    def _start_runs(self) -> None:
        inlet: queue.SimpleQueue[RefBundle | None] = queue.SimpleQueue()
        failure = None
        try:
            while self._admits(self.items_taken, None):
                block = _as_block(next(self._items))
                if self.items_taken:
                    inlet.put(_as_bundle(block))
                else:
                    self._runs.put((0, *self._start_pool(block, inlet)))
                self.items_taken += 1
                del block
        except StopIteration:
            pass
        except Exception as error:
            failure = error
        inlet.put(None)
        self._runs.put(failure)

    def _start_pool(
        self, block: pd.DataFrame, inlet: "queue.SimpleQueue[RefBundle | None]"
    ) -> tuple[Any, Any]:
        # A Dataset keeps its own inputs to its end, so it gets none that holds rows.
        dataset = ray.data.from_blocks([_as_block(None)])
        dataset.set_name(DATASET)
        configure(dataset.context, is_ordered=self._is_ordered)
        dataset = dataset.map_batches(
            _Actor,
            fn_constructor_args=(self._work,),
            batch_size=1,
            batch_format="pandas",
            **self._options,
        )
        inlet.put(_as_bundle(block))
        executor = _OpenExecutor(dataset.context, dataset.get_dataset_id(), inlet)
        return self._noted(executor, dataset._build_bundle_iterator(executor))


class _OpenExecutor(Executor):
    """Its inputs come through `inlet`, until None does."""

    def __init__(
        self, context: DataContext, name: str, inlet: "queue.SimpleQueue[RefBundle | None]"
    ) -> None:
        super().__init__(context, name, POLL_S)
        self._inlet, self._has_all = inlet, False

    def execute(self, dag: Any, *others: Any, **options: Any) -> Any:
        # A task may wait until its rounds are taken, so it must not run before an earlier one.
        dag._ray_remote_args["allow_out_of_order_execution"] = False
        return super().execute(dag, *others, **options)

    def _scheduling_loop_step(self, topology: Any) -> bool:
        (source, inputs), (pool, state) = topology.items()
        source.has_next = source.has_completed = lambda: False
        pool._output_blocks_stats.clear()  # they would grow for as long as the training
        is_idle = not pool.metrics.num_tasks_running and not state.has_pending_bundles()
        if is_idle and self._has_all:
            return False
        waits = is_idle and not pool.num_active_tasks()  # or the loop would spin
        with contextlib.suppress(queue.Empty):
            while bundle := self._inlet.get(waits, IDLE_POLL_S):
                inputs.add_output(bundle)
                waits = False
            self._has_all = True
        return super()._scheduling_loop_step(topology)

    def shutdown(self, force: bool, exception: Exception | None = None) -> None:
        super().shutdown(True, exception)

    def running_tasks(self) -> list[Any]:
        return []  # they end with their actors


@dataclass(frozen=True)
class _Opaque:
    item: Any


@dataclass(frozen=True)
class _Actor:
    work: Callable[[Any], Iterator[Any]]

    def __call__(self, block: pd.DataFrame) -> Iterator[pa.Table]:
        count_try()
        yield from map(pack, self.work(block.iat[0, 0].item))


def _as_block(item: Any) -> pd.DataFrame:
    return pd.DataFrame({"item": np.array([_Opaque(item)], object)})


def _as_bundle(block: pd.DataFrame) -> RefBundle:
    about = BlockMetadata(num_rows=1, size_bytes=1, exec_stats=None, input_files=None)
    ref: Any = ray.put(block)
    return RefBundle((BlockEntry(ref, about),), owns_blocks=False, schema=None)
