"""The cases of `language` that are about mixes."""

import multiprocessing
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import feeds
from benchmarks import measure

STORE_BYTES = 4 << 30
WEIGHTS = {"web": 0.95, "books": 0.05}
DOCUMENTS, WIDTH, STEPS_BEFORE_RESUMING = 128_000, 1024, 100
FEEDS, ROWS_A_FEED, GROUP_ROWS, ROW_TOKENS, BATCH = 100, 6000, 1000, 256, 256


def write_corpus(path: Path, documents: int) -> Path:
    """The documents are equally long, so that a step holds as many of any corpus."""
    rng = np.random.default_rng(0)
    with pq.ParquetWriter(path, pa.schema({"tokens": pa.list_(pa.int32())})) as writer:
        for _ in range(documents // 1600):
            offsets = np.arange(1601, dtype=np.int32) * 100
            tokens = pa.ListArray.from_arrays(offsets, rng.integers(0, 250, offsets[-1], np.int32))
            writer.write_table(pa.table({"tokens": tokens}))
    return path


def noted(log: Path, columns: dict[str, Any]) -> dict[str, Any]:
    """It stands for a tokenizer, and leaves a byte for each document."""
    with log.open("ab") as file:
        file.write(bytes(len(columns["tokens"])))
    return columns


def token_mixes(paths: dict[str, Path], log: Path) -> dict[str, feeds.Feed]:
    parts = {n: feeds.read_parquet(p).shuffle().map(partial(noted, log)) for n, p in paths.items()}
    packed = {name: part.pack("tokens", WIDTH) for name, part in parts.items()}
    return {
        "packed feeds": feeds.mix(packed, weights=WEIGHTS).batch(8),
        "by tokens": feeds.mix(parts, weights=WEIGHTS, by="tokens").pack("tokens", WIDTH).batch(8),
    }


def processed(feed: feeds.Feed, state: dict[str, Any], log: Path) -> tuple[int, int]:
    """The documents that the first step waits for; and on Ray, those done by then, ahead or not."""
    log.write_bytes(b"")
    with feed.loader(local=True) as loader:
        loader.load_state_dict(state)
        next(loader._cutting().shares(loader._place(), threading.Event()))  # with no thread ahead
    needed = log.stat().st_size
    log.write_bytes(b"")
    with feed.loader() as loader:
        loader.load_state_dict(state)
        next(iter(loader))
        return needed, log.stat().st_size


def first_step_holds(folder: Path, scale: float, rounds: int) -> bool:
    found: dict[str, list[tuple[int, int]]] = {}
    with measure.local_ray(STORE_BYTES):
        for times in (1, 10):
            paths = {
                name: write_corpus(folder / f"{name}.parquet", int(DOCUMENTS * times * scale * own))
                for name, own in WEIGHTS.items()
            }
            for title, feed in token_mixes(paths, log := folder / "log").items():
                with feed.loader(local=True) as loader:
                    states = {"fresh": loader.state_dict()}
                    list(islice(loader, STEPS_BEFORE_RESUMING))
                    states["resumed"] = loader.state_dict()
                for start, state in states.items():
                    found.setdefault(f"{title}, {start}", []).append(processed(feed, state, log))
    print("Documents processed for the first step (and on Ray, with those that it has read ahead)")
    print(f"  {'':<26}{f'of {int(DOCUMENTS * scale):,}':<22}of ten times as many")
    for title, pairs in found.items():
        print(f"  {title:<26}" + "".join(f"{f'{a:,} ({b:,})':<22}" for a, b in pairs), flush=True)
    return all(large[0] <= small[0] for small, large in found.values())


def write_feeds(folder: Path, rows: int) -> list[Path]:
    rng = np.random.default_rng(0)
    paths = [folder / f"feed-{number}.parquet" for number in range(FEEDS)]
    for path in paths:
        ids = pa.array(rng.integers(0, 50_000, rows * ROW_TOKENS, np.int32))
        table = pa.table({"tokens": pa.FixedSizeListArray.from_arrays(ids, ROW_TOKENS)})
        pq.write_table(table, path, row_group_size=GROUP_ROWS, use_dictionary=False)
    return paths


def one_feed(paths: list[Path]) -> feeds.Feed:
    return feeds.read_parquet(paths).shuffle()


def many_feeds(paths: list[Path]) -> feeds.Feed:
    parts = {path.stem: one_feed([path]) for path in paths}
    return feeds.mix(parts, weights=dict.fromkeys(parts, 1))


def rates_and_peak(
    make: Callable[[list[Path]], feeds.Feed], paths: list[Path], rounds: int
) -> tuple[list[float], int]:
    """Rows a second from the second epoch on, with no pause; then the memory of all processes."""
    rates = []
    with measure.local_ray(STORE_BYTES), make(paths).batch(BATCH).loader() as loader:

        def rows_in(epochs: int) -> int:
            return sum(len(batch["tokens"]) for _ in range(epochs) for batch in loader)

        rows_in(1)
        for _ in range(rounds):
            began = time.perf_counter()
            rates.append(rows_in(2) / (time.perf_counter() - began))
        with measure.PeakMemory() as peak:  # it slows what it watches
            rows_in(2)
    return rates, peak.nbytes


def many_feeds_hold(folder: Path, scale: float, rounds: int) -> bool:
    """Each runs in two processes, the mix in the middle, so that a drift hits both alike."""
    paths = write_feeds(folder, int(ROWS_A_FEED * scale))
    makers = {"one feed": one_feed, "mix": many_feeds}
    runs: dict[str, list[tuple[list[float], int]]] = {title: [] for title in makers}
    for title in [*makers, *reversed(makers)]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            runs[title].append(
                process.submit(rates_and_peak, makers[title], paths, rounds).result()
            )
    print(f"{FEEDS} feeds against one of the same rows: rows a second, and peak MiB")
    found = []
    for title, own in runs.items():
        rates, peak = [rate for some, _ in own for rate in some], max(most for _, most in own)
        found.append((statistics.median(rates), peak))
        print(f"  {title:<12}{measure.spread(rates):<36}{peak / measure.MB:,.0f}", flush=True)
    rate, memory = np.divide(found[1], found[0])
    print(f"  ratios: {rate:.2f} (at least 0.5), and {memory:.2f} (at most 2)")
    return bool(rate >= 0.5 and memory <= 2)
