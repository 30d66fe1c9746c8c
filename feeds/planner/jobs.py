"""Jobs that become known a few at a time, run in the background in waves."""

import contextlib
import threading
from concurrent.futures import Future
from functools import partial
from typing import Any

from feeds.core.errors import FeedError
from feeds.planner.runner import Needs, Runner
from feeds.tasks.portions import Job, Made
from feeds.tasks.work import as_feed_error

WAVES = 3  # at once, so that they hide each other's start and stragglers

_Queued = tuple[Job, float, "Future[Made]"]


class Jobs:
    """With a runner that has no slots, each job runs when it is added."""

    def __init__(self, run: Runner, needs: Needs) -> None:
        self.run, self._needs = run, needs
        self.slots = run.slots(needs)
        self._added: list[_Queued] = []
        self._queued: list[_Queued] = []
        self._changed = threading.Condition()
        self._waves = 0
        self._has_news = self._is_closed = False

    def add(self, job: Job, size: float) -> "Future[Made]":
        """`size` is about its share of the work that is worth a task."""
        future: Future[Made] = Future()
        if self.slots:
            self._added.append((job, size, future))
        else:
            future.set_result(job())
        return future

    def start(self) -> None:
        """Those that were added."""
        with self._changed:
            self._queued += self._added
            self._added = []
            if self._queued and self._waves < WAVES:
                self._waves += 1
                threading.Thread(target=self._run_waves, name="feeds-mix", daemon=True).start()

    def wait(self) -> None:
        """Until a job has ended since the last call, or none is left."""
        self.start()
        with self._changed:
            self._changed.wait_for(lambda: self._has_news or not self._waves)
            self._has_news = False

    def close(self) -> None:
        self._is_closed = True

    def _run_waves(self) -> None:
        while wave := self._next_wave():
            try:
                self._run(_in_tasks(wave, self.run.slots(self._needs)))
            except Exception as error:
                _fail(wave, as_feed_error(error))
            del wave

    def _next_wave(self) -> list[_Queued]:
        with self._changed:
            wave, self._queued = [] if self._is_closed else self._queued, []
            self._waves -= not wave
            self._has_news = True
            self._changed.notify_all()
        return wave

    def _run(self, tasks: list[list[_Queued]]) -> None:
        calls = [partial(_of_jobs, [job for job, _, _ in task]) for task in tasks]
        with contextlib.closing(self.run.with_blocks(calls, self._needs)) as outputs:
            for task, (results, blocks) in zip(tasks, outputs, strict=True):
                for (_, _, future), (about, count) in zip(task, results, strict=True):
                    future.set_result(Made(about, blocks[:count]))
                    blocks = blocks[count:]
                with self._changed:
                    self._has_news = True
                    self._changed.notify_all()
                if self._is_closed:
                    return


def _in_tasks(wave: list[_Queued], slots: int) -> list[list[_Queued]]:
    most = min(sum(size for _, size, _ in wave) / slots, 1)
    tasks: list[list[_Queued]] = []
    filled = most
    for one in wave:
        if filled >= most:
            tasks.append([])
            filled = 0.0
        tasks[-1].append(one)
        filled += one[1]
    return tasks


def _of_jobs(jobs: list[Job]) -> tuple[Any, list[Any]]:
    made = [job() for job in jobs]
    return [(one.about, len(one.blocks)) for one in made], [b for one in made for b in one.blocks]


def _fail(wave: list[_Queued], error: FeedError) -> None:
    for _, _, future in wave:
        if not future.done():
            future.set_exception(error)
