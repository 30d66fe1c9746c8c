"""Streams a sparse TileDB matrix of 200,000 × 20,000 at 1% density, and watches every process.

Memory is each process's peak resident set, the pages of the object store that it touched included.
The baseline slices the array with TileDB-Py and fills dense batches, unshuffled, in one process.
"""

import argparse
import contextlib
import multiprocessing
import resource
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tiledb

import feeds
from benchmarks import measure

WIDTH = 20_000
CELLS_PER_ROW = WIDTH // 100
ROW_TILE = 2048
BATCH = 256
MODES = ("TileDB-Py", "feeds, dense batches", "feeds, sparse batches")


def write(uri: str, rows: int) -> None:
    """Counts of 1 to 9, one in each run of a hundred columns."""
    domain = tiledb.Domain(
        tiledb.Dim("cell", (0, 2**31), tile=ROW_TILE, dtype=np.int64),
        tiledb.Dim("gene", (0, 2**31), tile=WIDTH, dtype=np.int64),
    )
    counts = tiledb.Attr("counts", np.float32, filters=[tiledb.ZstdFilter(1)])
    tiledb.Array.create(uri, tiledb.ArraySchema(domain, [counts], sparse=True, capacity=100_000))
    rng = np.random.default_rng(0)
    for start in range(0, rows, 8 * ROW_TILE):
        cells = np.arange(start, min(start + 8 * ROW_TILE, rows))
        genes = np.arange(0, WIDTH, 100) + rng.integers(100, size=(len(cells), CELLS_PER_ROW))
        values = rng.integers(1, 10, genes.size).astype(np.float32)
        with tiledb.open(uri, "w") as array:
            array[np.repeat(cells, CELLS_PER_ROW), genes.ravel()] = values


def plain_batches(uri: str, rows: int) -> Iterator[Any]:
    with tiledb.open(uri) as array:
        for start in range(0, rows, 2 * ROW_TILE):
            cells = array.query(order="C")[start : start + 2 * ROW_TILE]
            for first in range(start, min(start + 2 * ROW_TILE, rows), BATCH):
                part = slice(*np.searchsorted(cells["cell"], [first, first + BATCH]))
                batch = np.zeros((min(BATCH, rows - first), WIDTH), np.float32)
                batch[cells["cell"][part] - first, cells["gene"][part]] = cells["counts"][part]
                yield batch


@contextlib.contextmanager
def child_peaks() -> Iterator[dict[int, int]]:
    """The most that each child process was seen to hold, by its id."""
    peaks: dict[int, int] = {}
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            for child in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    peaks[child.pid] = max(peaks.get(child.pid, 0), child.memory_info().rss)

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield peaks
    finally:
        done.set()
        thread.join()


def epoch(mode: str, uri: str, rows: int) -> tuple[float, int, int]:
    """Rows a second, and the peak bytes of this process and of the largest other one."""
    with contextlib.ExitStack() as stack:
        batches, peaks = plain_batches(uri, rows), {}
        if mode != MODES[0]:
            stack.enter_context(measure.local_ray())
            peaks = stack.enter_context(child_peaks())
            feed = feeds.read_tiledb(uri, shape=(rows, WIDTH)).shuffle().batch(BATCH)
            loader = stack.enter_context(feed.loader(sparse=mode == MODES[2]))
            next(iter(loader))  # so that starting the workers is not timed
            loader.set_epoch(1)
            batches = (batch["counts"] for batch in loader)
        began = time.perf_counter()
        seen = sum(len(batch) for batch in batches)
        seconds = time.perf_counter() - began
    if seen != rows:
        raise RuntimeError(f"{mode} gave {seen} of {rows} rows.")
    own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    return rows / seconds, own, max(peaks.values(), default=0)


def in_fresh_process(function: Any, *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--rows", type=int, default=200_000)
    rows = flags.parse_args().rows
    with tempfile.TemporaryDirectory() as folder:
        uri = str(Path(folder) / "counts")
        in_fresh_process(write, uri, rows)
        print(f"{rows:,} × {WIDTH:,}, {rows * WIDTH * 4 / 2**30:.1f} GiB when dense")
        baseline = None
        for mode in MODES:
            rate, own, other = in_fresh_process(epoch, mode, uri, rows)
            baseline = baseline or rate
            print(
                f"{mode:22} {rate:9,.0f} rows/s ({rate / baseline:.2f}×)  consumer "
                f"{own / measure.MB:,.0f} MiB, largest other process {other / measure.MB:,.0f} MiB",
                flush=True,
            )


if __name__ == "__main__":
    main()
