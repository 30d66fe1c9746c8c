"""Peak memory with and without a `map` that grows rows 50-fold, for a slow consumer.

Each figure comes from a fresh process, and is the summed PSS of all processes plus spilled bytes.
"""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import measure, product, workloads

STORE_SIZES = (1 << 30, 6 << 30)
GROWTH = 50
SLOW_STEP_S = 0.01


def consume(batches: Iterator[Any], seconds: float, step_seconds: float = 0) -> None:
    """Counts its time from the first batch."""
    next(batches)
    deadline = time.monotonic() + seconds
    for _ in batches:
        if step_seconds:
            time.sleep(step_seconds)
        if time.monotonic() > deadline:
            return


def grow(columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: np.repeat(values[:, None], GROWTH, axis=1) for name, values in columns.items()}


def peak_with_slow_consumer(path: Path, store: int, grows: bool, seconds: float) -> int:
    rows = product.rows("tabular", path)
    feed = (rows.map(grow) if grows else rows).batch(workloads.BATCH["tabular"])
    with measure.local_ray(store), feed.loader() as loader, measure.PeakMemory() as peak:
        consume(iter(loader), seconds, SLOW_STEP_S)
    return peak.nbytes


def in_fresh_process(function: Callable[..., int], *arguments: object) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result() / measure.MB


def main() -> None:
    flags = measure.parser(__doc__)
    flags.add_argument("--seconds", type=float, default=10, help="of each epoch, at most")
    args = flags.parse_args()
    tabular = workloads.write(args.data, "tabular", args.scale)
    for store in STORE_SIZES:
        print(f"Object store of {store >> 30} GiB; peaks in MiB")
        plain, grown = (
            in_fresh_process(peak_with_slow_consumer, tabular, store, grows, args.seconds)
            for grows in (False, True)
        )
        print(f"  slow consumer {plain:,.0f}, with the map {grown:,.0f}: {grown / plain:.2f} times")


if __name__ == "__main__":
    main()
