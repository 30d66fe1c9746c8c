"""Parquet at scale and over a slow link: bytes fetched, latency, opening, memory and resuming."""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import feeds
from benchmarks import measure, product, workloads
from benchmarks.measure import MB
from tests.gcs_emulator import emulator

FILE_ROWS = 100_000
LATENCY = 0.05


def click_log(folder: Path, files: int) -> Path:
    """Files like the tabular workload's. They are links to one, to spare the disk."""
    rng = np.random.default_rng(0)
    columns: dict[str, Any] = {"id": np.arange(FILE_ROWS)}
    columns |= {n: rng.standard_normal(FILE_ROWS, dtype=np.float32) for n in workloads.NUMERIC}
    for i, name in enumerate(workloads.CATEGORICAL):
        columns[name] = (rng.random(FILE_ROWS) ** 3 * 10 ** (1 + i % 6)).astype(np.int32)
    columns["label"] = rng.integers(0, 2, FILE_ROWS, dtype=np.int8)
    folder.mkdir()
    pq.write_table(pa.table(columns), folder / "part-0.parquet")
    for number in range(1, files):
        os.link(folder / "part-0.parquet", folder / f"part-{number}.parquet")
    return folder


def columns(folder: Path, rounds: int) -> None:
    rng, wanted = np.random.default_rng(0), (7, 30)
    stored = 0
    for number in range(4):
        table = pa.table({f"c{i}": rng.random(50_000, np.float32) for i in range(50)})
        pq.write_table(table, file := folder / f"{number}.parquet", row_group_size=25_000)
        groups = map(pq.read_metadata(file).row_group, range(2))
        stored += sum(group.column(i).total_compressed_size for group in groups for i in wanted)
    with emulator() as gcs:
        feed = feeds.read_parquet(gcs.upload(folder), storage_options=gcs.options)
        feed.fit_scaler([f"c{i}" for i in wanted], local=True)  # one pass; a loader reads ahead
        fetched = gcs.traffic().data_bytes
    print(
        f"2 columns of 50: opening and one pass fetch {fetched / stored:.2f} times their "
        f"{stored / MB:.1f} MB (target: under 1.5)"
    )


def latency(folder: Path, rounds: int) -> None:
    rates: dict[float, list[float]] = {0: [], LATENCY: []}
    with emulator() as gcs, measure.local_ray():
        url = gcs.upload(click_log(folder / "clicks", 48))
        feed = product.feed("tabular", url, storage_options=gcs.options)
        with feed.loader() as loader:
            sum(1 for _ in loader)
            for _ in range(rounds):
                for seconds, measured in rates.items():
                    measure.settle()
                    with gcs.faults(latency=seconds):
                        began = time.perf_counter()
                        rows = sum(len(batch["id"]) for batch in product.unread_epoch(loader))
                        measured.append(rows / (time.perf_counter() - began))
    cost = 1 - statistics.median(rates[LATENCY]) / statistics.median(rates[0])
    print(
        f"50 ms a request costs {cost:.0%} of the throughput (target: under 25%): "
        f"{measure.spread(rates[LATENCY])} rows a second, against {measure.spread(rates[0])}"
    )


def opening(folder: Path, rounds: int) -> None:
    table = pa.table({f"c{i}": np.arange(100) for i in range(20)})
    pq.write_table(table, first := folder / "part-0.parquet")
    files = [first, *(shutil.copy(first, folder / f"part-{n}.parquet") for n in range(1, 10_000))]
    ours, floor = [], []
    for _ in range(rounds):
        began = time.perf_counter()
        rows = feeds.read_parquet(folder).count(local=True)
        ours.append(time.perf_counter() - began)
        began = time.perf_counter()
        assert rows == sum(pq.read_metadata(file).num_rows for file in files)
        floor.append(time.perf_counter() - began)
    print(
        f"10,000 files of 20 columns open in {measure.spread(ours, '.1f')} s (target: under 10); "
        f"pyarrow reads their footers in {measure.spread(floor, '.1f')}"
    )


def scale(folder: Path, rounds: int) -> None:
    (peak, resume), (large_peak, large_resume) = (
        _peak_and_resume(click_log(folder / str(files), files), rounds) for files in (60, 600)
    )
    print(
        f"At ten times the data (target: under 1.25 each): peak memory {large_peak / peak:.2f} "
        f"times, {large_peak / MB:,.0f} against {peak / MB:,.0f} MB; resuming in the last step "
        f"{large_resume / resume:.2f} times, {large_resume:.2f} against {resume:.2f} s"
    )


def _peak_and_resume(path: Path, rounds: int) -> tuple[int, float]:
    """Resuming is timed from making the loader to its first batch, on a Ray that is running."""
    with measure.local_ray(512 * MB):
        feed = product.feed("tabular", path)
        with measure.PeakMemory() as peak, feed.loader() as loader:
            batches = iter(loader)
            for _ in range(len(loader) - 1):
                next(batches)
            state = loader.state_dict()
        seconds = []
        for _ in range(rounds):
            measure.settle()
            began = time.perf_counter()
            with feed.loader() as loader:
                loader.load_state_dict(state)
                next(iter(loader))
                seconds.append(time.perf_counter() - began)
                assert loader.epoch == 1
    return peak.nbytes, statistics.median(seconds)


def main() -> None:
    figures = {figure.__name__: figure for figure in (columns, latency, opening, scale)}
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--only", nargs="+", choices=list(figures), default=list(figures))
    flags.add_argument("--rounds", type=int, default=3)
    args = flags.parse_args()
    for name in args.only:
        with tempfile.TemporaryDirectory() as folder:
            figures[name](Path(folder), args.rounds)


if __name__ == "__main__":
    main()
