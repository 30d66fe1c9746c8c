"""One pass over data on Ray Data, driven from this process."""

import itertools
import queue
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import ray

from feeds.columns.rows import Rows
from feeds.core.errors import FeedError, RecipeError
from feeds.planner.runner import Needs, Runner
from feeds.runtime.ray import cluster
from feeds.runtime.ray.actor_pool import execute
from feeds.runtime.ray.execution import Execution, Output
from feeds.runtime.ray.keeping import keep_a_while, keep_spares
from feeds.runtime.ray.packing import unpack
from feeds.runtime.ray.ray_data import TooManyTries
from feeds.tasks.pools import Pool
from feeds.tasks.rounds import Header, Lost, Round
from feeds.tasks.work import Work, as_feed_error, merged_rounds

T = TypeVar("T")
_Outcome = tuple[Any, list[Any]]  # of a task: a small result, and blocks that stay in the store
BUNDLE_BYTES = 32 << 20  # small blocks share an object, as each costs its owner time in every task


@dataclass(frozen=True)
class RayRunner(Runner):
    timeout: float

    def __call__(self, work: Callable[[Any], T], items: Iterable[Any], needs: Needs) -> Iterator[T]:
        for result, _ in self._outputs(partial(_alone, work), items, needs):
            yield result

    def rounds(self, work: Work, pools: list[Pool], needs: Needs) -> Iterator[Round]:
        """The blocks stay in the object store."""
        of_pools = self._outputs(partial(_headers_and_blocks, work), pools, needs)
        return merged_rounds([iter(list(_rounds(*made))) for made in of_pools])

    def slots(self, needs: Needs) -> int:
        cluster.connect()
        return max(cluster.capacity(needs).slots, 1)

    def with_blocks(
        self, calls: Sequence[Callable[[], tuple[T, list[Rows]]]], needs: Needs
    ) -> Generator[tuple[T, list[Any]], None, None]:
        # Ray keeps track of the references in a task's function, and not in its item.
        shared = [self.shared(call) for call in calls]
        try:
            outputs = self._outputs(partial(_bundled, shared), range(len(shared)), needs)
            for (result, counts), refs in outputs:
                bundles = zip(refs, counts, strict=True)
                yield result, [(ref, index) for ref, count in bundles for index in range(count)]
        finally:
            shared.clear()  # Ray Data holds the function in a cycle, until some later collection

    @property
    def load(self) -> Callable[[list[Any]], list[Rows]]:
        return _load_bundled

    def shared(self, value: T) -> Callable[[], T]:
        return partial(_fetched, ray.put(value))

    def _outputs(
        self, work: Callable[[Any], _Outcome], items: Iterable[Any], needs: Needs
    ) -> Iterator[_Outcome]:
        """For each task, its result and the references to its blocks."""
        cluster.connect()
        offer = cluster.capacity(needs)
        outputs: queue.SimpleQueue[Output | BaseException | None] = queue.SimpleQueue()
        task = partial(_counted, work)
        execution = execute(task, iter(items), needs, outputs.put)
        try:
            for done in itertools.count():
                if done % 16 == 15:
                    offer = cluster.capacity(needs)
                execution.allow(done + offer.most_tasks_ahead(needs))
                if not self._next(outputs, needs, partial(_lacks_item, execution, done)):
                    return
                next_ref = partial(self._ref, outputs, needs, done)
                result, count = _opened(next_ref())
                yield result, [next_ref() for _ in range(count)]
        finally:
            execution.close()

    def _ref(self, outputs: "queue.SimpleQueue[Any]", needs: Needs, ticket: int) -> Any:
        output = self._next(outputs, needs, lambda: True)
        if not output or output.ticket != ticket:
            raise task_failure(TooManyTries())
        return output.ref

    def _next(
        self, outputs: "queue.SimpleQueue[Any]", needs: Needs, is_placed: Callable[[], bool]
    ) -> Output | None:
        """`is_placed` tells that the wait is not for a CPU or a GPU."""
        wait = cluster.Wait(self.timeout)
        while True:
            try:
                output: Output | BaseException | None = outputs.get(timeout=0.5)
            except queue.Empty:
                wait.check(needs, started=is_placed())
                continue
            if isinstance(output, BaseException):
                raise task_failure(output) from None
            return output


def task_failure(error: BaseException) -> FeedError:
    """What to tell the user when Ray Data gives up."""
    if isinstance(error, TooManyTries) or "TooManyTries" in str(error):
        return FeedError(
            "A read task's process died on every try. A function may crash it, or a pool may not "
            "fit in memory: try smaller chunks, or memory= or batch_size= on map."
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


def load_blocks(refs: list[Any]) -> list[Rows]:
    try:
        return [unpack(block) for block in ray.get(refs)]
    except ray.exceptions.RayError as error:
        raise Lost(str(error)) from None


def _lacks_item(execution: Execution, ticket: int) -> bool:
    return execution.items_taken <= ticket


def _opened(ref: Any) -> Any:
    if isinstance(value := unpack(ray.get(ref)), FeedError):
        raise value
    return value


def _counted(work: Callable[[Any], _Outcome], item: Any) -> Iterator[Any]:
    """None, to say that the task has started; then its result and number of blocks; then those."""
    yield None
    keep_spares()
    try:
        result, blocks = work(item)
        values = [(result, len(blocks)), *blocks]
    except Exception as error:
        values = [as_feed_error(error)]
    keep_a_while()
    yield from values


def _alone(work: Callable[[Any], Any], item: Any) -> _Outcome:
    return work(item), []


def _fetched(ref: Any) -> Any:
    return ray.get(ref)


def _bundled(calls: list[Callable[[], Any]], number: int) -> _Outcome:
    result, blocks = calls[number]()()
    bundles: list[list[Rows]] = []
    nbytes = 0
    for block in blocks:
        if not bundles or nbytes + block.nbytes > BUNDLE_BYTES:
            bundles.append([])
            nbytes = 0
        bundles[-1].append(block)
        nbytes += block.nbytes
    return (result, list(map(len, bundles))), bundles


def _load_bundled(blocks: list[tuple[Any, int]]) -> list[Rows]:
    refs = list(dict.fromkeys(ref for ref, _ in blocks))
    bundles: dict[Any, Any] = dict(zip(refs, load_blocks(refs), strict=True))
    return [bundles[ref][index] for ref, index in blocks]


def _headers_and_blocks(work: Work, pool: Pool) -> _Outcome:
    rounds = list(work.of_pool(pool))
    return [one.header for one in rounds], [block for one in rounds for block in one.blocks]


def _rounds(headers: list[Header], refs: list[Any]) -> Iterator[Round]:
    blocks = iter(refs)
    for header in headers:
        yield Round(header, list(itertools.islice(blocks, header.blocks)), load_blocks)
