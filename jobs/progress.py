"""A progress bar and messages that Ray's workers send, and the job's own process shows."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import ray
from ray.util.queue import Queue
from tqdm import tqdm


class Progress:
    """The sending side. It is picklable."""

    def __init__(self, events: Queue, interval: float) -> None:
        self._events, self._interval = events, interval
        self._sent_at = 0.0

    def say(self, text: str) -> None:
        self._events.put(text)

    def show(self, title: str, step: int, steps: int | None, *, now: bool = False) -> None:
        if now or time.monotonic() - self._sent_at > self._interval:
            self._sent_at = time.monotonic()
            self._events.put((title, step, steps))


@contextlib.contextmanager
def shown() -> Iterator[Progress]:
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    events = Queue(actor_options={"num_cpus": 0, "label_selector": here})
    drawing = threading.Thread(target=_draw, args=(events,), daemon=True)
    drawing.start()
    try:
        yield Progress(events, interval=0.25 if sys.stderr.isatty() else 15)
    finally:
        with contextlib.suppress(ray.exceptions.RayError):
            events.put(None)
        drawing.join(timeout=10)
        events.shutdown(force=True)


def _draw(events: Queue) -> None:
    """A message ends the bar. A log has no cursor to move, so it gets a line for each state."""
    bar: Any = None
    while (event := events.get()) is not None:
        if isinstance(event, str):
            if bar is not None:
                bar.close()
            bar = None
            print(event, flush=True)
            continue
        title, step, steps = event
        if bar is None:
            bar = _bar(title, step, steps)
        else:
            bar.update(step - bar.n)
    if bar is not None:
        bar.close()


def _bar(title: str, step: int, steps: int | None) -> Any:
    if sys.stderr.isatty():
        return tqdm(desc=title, initial=step, total=steps, unit=" steps", dynamic_ncols=True)
    return _LoggedBar(title, step, steps)


class _LoggedBar:
    def __init__(self, title: str, step: int, steps: int | None) -> None:
        self.n = self._first = step
        self._title, self._steps, self._began = title, steps, time.monotonic()

    def update(self, more: int) -> None:
        self.n += more
        elapsed = time.monotonic() - self._began
        options = {"prefix": self._title, "unit": " steps", "initial": self._first, "ascii": True}
        print(tqdm.format_meter(self.n, self._steps, elapsed, **options), flush=True)

    def close(self) -> None:
        """A line needs no ending."""
