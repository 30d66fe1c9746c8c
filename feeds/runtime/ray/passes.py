"""One pass over data on Ray Data, driven from this process."""

import queue
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import ray

from feeds.core.errors import FeedError, RecipeError
from feeds.planner.runner import Needs
from feeds.runtime.ray import cluster
from feeds.runtime.ray.packing import unpack
from feeds.runtime.ray.ray_data import Execution, Output
from feeds.tasks.slabs import as_feed_error

T = TypeVar("T")


@dataclass(frozen=True)
class RayRunner:
    timeout: float

    def __call__(self, work: Callable[[Any], T], items: Iterable[Any], needs: Needs) -> Iterator[T]:
        cluster.connect()
        offer = cluster.capacity(needs)
        outputs: queue.SimpleQueue[Output | BaseException | None] = queue.SimpleQueue()
        options = offer.task_options(needs)
        execution = Execution(partial(_caught, work), iter(items), options, outputs.put)
        try:
            done = 0
            while True:
                if done % 16 == 15:
                    offer = cluster.capacity(needs)
                execution.allow(done + offer.most_tasks_ahead(needs))
                if self._next(outputs, needs, started=False) is None:
                    return
                output = self._next(outputs, needs, started=True)
                assert output is not None
                if isinstance(result := unpack(ray.get(output.ref)), FeedError):
                    raise result
                done += 1
                yield result
        finally:
            execution.close()

    def _next(
        self, outputs: "queue.SimpleQueue[Any]", needs: Needs, *, started: bool
    ) -> Output | None:
        patience = cluster.Patience(self.timeout)
        while True:
            try:
                output: Output | BaseException | None = outputs.get(timeout=0.5)
            except queue.Empty:
                patience.check(needs, started=started)
                continue
            if isinstance(output, BaseException):
                raise task_failure(output) from None
            return output


def task_failure(error: BaseException) -> FeedError:
    """What to tell the user when Ray Data gives up."""
    if isinstance(error, ray.exceptions.WorkerCrashedError | ray.exceptions.OutOfMemoryError):
        return FeedError(
            "A read task's process died on every try. A function may crash it, or a pool may not "
            f"fit in memory: try a smaller shuffle window, or memory= on map. Ray says: {error}"
        )
    # Ray passes on a failure to unpickle a task only as text.
    if missing := re.search(r"No module named '.+?'|Can't get attribute '.+?'", str(error)):
        return not_importable(missing[0])
    return as_feed_error(error)


def not_importable(reason: object) -> FeedError:
    return RecipeError(
        f"The feed uses code that Ray's workers cannot import: {reason}. Install it on every node, "
        "or send it with the runtime environment's working_dir or py_modules."
    )


def _caught(work: Callable[[Any], T], item: Any) -> Iterator[T | FeedError]:
    try:
        yield work(item)
    except Exception as error:
        yield as_feed_error(error)
