"""What the benchmarks share: their flags, a local Ray, and ways to measure."""

import argparse
import contextlib
import logging
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil
import ray
from ray._private.internal_api import get_memory_info_reply, get_state_from_address

from benchmarks import workloads

ROOT = Path(__file__).parent.parent
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
MB = 1 << 20
DATA = Path(tempfile.gettempdir()) / "feeds-benchmarks"


def parser(description: str | None, names: Sequence[str] = ()) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("--data", type=Path, default=DATA, help="where the data sets are kept")
    flags.add_argument("--scale", type=int, default=1, help="1 suits two cores")
    flags.add_argument("--rounds", type=int, default=3)
    choices = list(workloads.BATCH)
    flags.add_argument("--workloads", nargs="+", choices=choices, default=list(names) or choices)
    return flags


def export_root() -> None:
    """Lets the processes that this one starts import the benchmarks."""
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))


@contextlib.contextmanager
def local_ray(object_store_bytes: int | None = None, cpus: int = CORES) -> Iterator[None]:
    from ray.data import DataContext

    export_root()
    DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    ray.init(
        address="local",
        num_cpus=cpus,
        object_store_memory=object_store_bytes,
        include_dashboard=False,
        logging_level=logging.ERROR,
    )
    try:
        yield
    finally:
        ray.shutdown()


def settle(most_seconds: float = 10) -> None:
    """Waits for background work to end, so that one contestant's does not slow the next."""
    deadline = time.monotonic() + most_seconds
    while psutil.cpu_percent(0.25) > 25 and time.monotonic() < deadline:
        pass


def spread(values: Sequence[float], form: str = ",.0f") -> str:
    """The median, and the range."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


class PeakMemory:
    """The summed PSS of this process and all that it started, plus the bytes that Ray spilled."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> "PeakMemory":
        self._thread.start()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._done.set()
        self._thread.join()
        if ray.is_initialized():
            state = get_state_from_address(ray.get_runtime_context().gcs_address)
            self.nbytes += get_memory_info_reply(state).store_stats.spilled_bytes_total

    def _watch(self) -> None:
        me = psutil.Process()
        while not self._done.wait(0.2):
            total = 0
            for process in [me, *me.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    total += process.memory_full_info().pss
            self.nbytes = max(self.nbytes, total)
