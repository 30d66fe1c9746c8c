"""The contract of a pass over data, and the one that needs no Ray."""

import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from tqdm import tqdm

from feeds.columns.rows import Rows
from feeds.core.errors import RecipeError
from feeds.stages.resources import in_actors
from feeds.tasks.pools import Pool
from feeds.tasks.rounds import Round
from feeds.tasks.work import Work

T = TypeVar("T")
DEFAULT_TIMEOUT_S = 900.0  # long enough for a node to boot and install a runtime environment


@dataclass(frozen=True)
class Needs:
    """What one task asks of the cluster."""

    resources: dict[str, float] = field(default_factory=dict)
    nbytes: int = 0  # about the size of what it returns

    @property
    def cpus(self) -> float:
        """An actor holds none by default, or the tasks that read for it might never get one."""
        return self.resources.get("num_cpus", 0 if self.in_actors else 1)

    @property
    def gpus(self) -> float:
        return self.resources.get("num_gpus", 0)

    @property
    def in_actors(self) -> bool:
        return in_actors(self.resources)


class Runner:
    """Runs the tasks of a pass. This one does so in this process, one after another."""

    def __call__(self, work: Callable[[Any], T], items: Iterable[Any], needs: Needs) -> Iterator[T]:
        """Yields `work(item)` in order. Works little ahead, so that stopping early saves time."""
        return map(work, items)

    def rounds(self, work: Work, pools: list[Pool], needs: Needs) -> Iterator[Round]:
        """A window's rounds, which this runner's tasks can use."""
        return work.rounds_here(pools)

    def slots(self, needs: Needs) -> int:
        """The tasks that could run at once, in the background."""
        return 0

    def with_blocks(
        self, calls: Sequence[Callable[[], tuple[T, list[Rows]]]], needs: Needs
    ) -> Generator[tuple[T, list[Any]], None, None]:
        """Yields each call's result, with the blocks as `load` takes them. Calls may hold such."""
        return (call() for call in calls)

    @property
    def load(self) -> Callable[[list[Any]], list[Rows]]:
        return list

    def shared(self, value: T) -> Callable[[], T]:
        """A way to the value, which many tasks can carry at little cost."""
        return partial(_itself, value)  # a lambda is slow to pickle


def _itself(value: T) -> T:
    return value


HERE = Runner()


def default_timeout() -> float:
    given = os.environ.get("FEEDS_TIMEOUT_S", DEFAULT_TIMEOUT_S)
    try:
        return float(given)
    except ValueError:
        raise RecipeError(f"FEEDS_TIMEOUT_S must be a number of seconds, not {given!r}.") from None


def with_progress(results: Iterator[T], total: int | None, doing: str) -> Iterator[T]:
    """Shows a bar on a terminal once a pass has taken a second, and nothing in a log."""
    is_quiet = not (sys.stderr and sys.stderr.isatty())
    with tqdm(desc=doing, total=total, unit="part", delay=1, leave=False, disable=is_quiet) as bar:
        for result in results:
            yield result
            bar.update()
