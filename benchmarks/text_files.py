"""JSON lines and CSV against pyarrow's own readers on all cores, and memory at ten times the file.

Epochs on Ray are timed after a loader's first one, each with nothing read ahead. Opening is shown
apart, and so is that first epoch, which waits for Ray's processes to start.
"""

import json
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.json

import feeds
from benchmarks import measure, product

READERS: dict[str, tuple[Any, Any]] = {
    "jsonl": (feeds.read_jsonl, pyarrow.json.read_json),
    "csv": (feeds.read_csv, pyarrow.csv.read_csv),
}
REQUIRED_SHARE, MOST_GROWTH = 0.6, 1.25
BLOCK_ROWS, BATCH = 20_000, 8192


def written(folder: Path, kind: str, megabytes: int) -> Path:
    """Ids, eight floats and a label a row."""
    path = folder / f"rows-{megabytes}.{kind}"
    if not path.exists():
        random = np.random.default_rng(0)
        columns = {f"x{n}": random.normal(size=BLOCK_ROWS).round(5) for n in range(8)}
        table = pa.table({"id": np.arange(BLOCK_ROWS), **columns, "y": columns["x0"] > 0})
        if kind == "csv":
            pyarrow.csv.write_csv(table, sink := pa.BufferOutputStream())
            header, end, block = sink.getvalue().to_pybytes().partition(b"\n")
        else:
            header = end = b""
            block = "".join(f"{json.dumps(row)}\n" for row in table.to_pylist()).encode()
        folder.mkdir(parents=True, exist_ok=True)
        with (draft := path.with_suffix(".tmp")).open("wb") as file:
            file.writelines([header, end, *[block] * (megabytes * measure.MB // len(block) + 1)])
        draft.rename(path)
    return path


def epoch_rows(loader: feeds.Loader) -> int:
    return sum(len(batch["id"]) for batch in loader)


def timed(call: Any, *arguments: Any, **options: Any) -> tuple[float, Any]:
    began, result = time.perf_counter(), call(*arguments, **options)
    return time.perf_counter() - began, result


def share_of_pyarrow(path: Path, kind: str, rounds: int) -> float:
    ours, theirs = READERS[kind]
    opening, feed = timed(ours, path)
    shares, began = [], time.perf_counter()
    with feed.batch(BATCH).loader() as loader:
        epoch_rows(loader)
        first = time.perf_counter() - began
        for _ in range(rounds):
            measure.settle(3)  # the loader reads ahead, which would slow pyarrow
            peer, table = timed(theirs, path)
            own, rows = timed(lambda: epoch_rows(product.unread_epoch(loader)))
            assert len(table) == rows
            shares.append(peer / own)
    print(
        f"{kind}: {measure.spread(shares, '.0%')} of pyarrow's rate. In the last round feeds took "
        f"{own:.2f} s and pyarrow {peer:.2f} s. Opening took {opening:.2f} s, and the first epoch "
        f"{first:.2f} s.",
        flush=True,
    )
    return statistics.median(shares)


def peak_bytes(path: Path, kind: str) -> int:
    with READERS[kind][0](path).batch(BATCH).loader(local=True) as loader:
        epoch_rows(loader)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def growth(paths: list[Path], kind: str) -> float:
    context = multiprocessing.get_context("forkserver")  # a child would inherit this one's peak
    with ProcessPoolExecutor(2, context, max_tasks_per_child=1) as processes:
        small, large = processes.map(peak_bytes, paths, [kind] * 2)
    print(f"{kind}: {small >> 20} MB at most, and {large >> 20} MB at ten times the file.")
    return large / small


def main() -> None:
    flags = measure.parser(__doc__)
    flags.add_argument("--megabytes", type=int, default=600, help="of the larger file")
    args = flags.parse_args()
    sizes = [args.megabytes * args.scale // 10, args.megabytes * args.scale]
    files = {kind: [written(args.data, kind, size) for size in sizes] for kind in READERS}
    pa.set_cpu_count(measure.CORES)
    with measure.local_ray(1 << 30):
        shares = [share_of_pyarrow(files[kind][1], kind, args.rounds) for kind in READERS]
    growths = [growth(files[kind], kind) for kind in READERS]
    if min(shares) < REQUIRED_SHARE or max(growths) > MOST_GROWTH:
        sys.exit(f"Missed: {REQUIRED_SHARE:.0%} of the rate, in {MOST_GROWTH} times the memory.")


if __name__ == "__main__":
    main()
