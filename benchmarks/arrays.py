"""Counts the bytes read for random crops and for a filter, and races TileDB-SOMA-ML.

Bytes are the kernel's count of all that this process read, opening included, so they need Linux.
For the race, give --soma a Python that has tiledbsoma-ml. Else the peer is a TileDB-Py loop.
"""

import argparse
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow.compute as pc
import tiledb

import feeds
from benchmarks import measure, sparse

PARTS = ("crops", "filter", "cells")
SIDE = 8192
CROPS = ((64, 64), (64, 256), (256, 256))  # the sides of a crop and of a tile
SPOTS = 40
QUIET_SECONDS = 0.7


def bytes_so_far() -> int:
    """Once the loader has stopped reading ahead."""
    process = psutil.Process()
    while True:
        before = process.io_counters().read_chars
        time.sleep(QUIET_SECONDS)
        if (now := process.io_counters().read_chars) - before < 1024:  # the counters themselves
            return int(now)


def bytes_read(opening: Callable[[], feeds.Feed], column: str) -> tuple[int, Any]:
    """For opening and one epoch, with a column's values.

    It is the second epoch, as the loader is as far ahead at its start as at its end.
    """
    opening()  # so that no import is counted
    start = bytes_so_far()
    feed = opening()
    opened = bytes_so_far() - start
    with feed.shuffle().batch(sparse.BATCH).loader(local=True, sparse=True) as loader:
        counts = []
        for _ in range(2):
            values = np.concatenate([batch[column].numpy() for batch in loader])
            counts.append(bytes_so_far())
    return opened + counts[1] - counts[0], values


def crops(folder: Path) -> None:
    print("Bytes read for crops, over those of the cells that they cover (at most 3, target 1.5)")
    random = np.random.default_rng(0)
    raster = random.integers(256, size=(SIDE, SIDE), dtype=np.uint8)
    for tile in {tile for _, tile in CROPS}:
        tiledb.from_numpy(str(folder / f"raster-{tile}"), raster, tile=(tile, tile)).close()
    for size, tile in CROPS:
        # Foreground: 50 crops around each of a few spots.
        spots = random.integers(SIDE - 5 * size, size=(SPOTS, 1, 2))
        around = (spots + random.integers(4 * size, size=(SPOTS, 50, 2))).reshape(-1, 2)
        for name, origins in {"random": "random", "around spots": around}.items():
            uri, window = folder / f"raster-{tile}", feeds.SlidingWindow((size, size))
            opening = partial(feeds.read_tiledb_windows, uri, window, origins=origins)
            nbytes, places = bytes_read(opening, "window_origin")
            covered = np.zeros(raster.shape, bool)
            for y, x in places.tolist():
                covered[y : y + size, x : x + size] = True
            print(
                f"  {len(places):6,} crops of {size:3}, tiles of {tile:3}, {name:12} "
                f"{nbytes / covered.sum():5.2f}×, or {nbytes / len(places) / size**2:.2f}× the "
                "crops' own bytes",
                flush=True,
            )


def filtered(uris: dict[str, str], rows: int) -> None:
    ids = pc.field("obs")
    run = (ids >= int(0.42 * rows)) & (ids < int(0.47 * rows))
    whole, _ = bytes_read(partial(feeds.read_tiledb, uris), "obs")
    part, kept = bytes_read(partial(feeds.read_tiledb, uris, filter=run), "obs")
    print(
        f"A filter that keeps a run of {len(kept) / rows:.1%} of the rows reads {part / whole:.1%} "
        f"of {whole / measure.MB:,.0f} MiB (at most 15%, target 7%)",
        flush=True,
    )


def soma(python: str, *arguments: object) -> str:
    command = [python, "-m", "benchmarks.soma", *map(str, arguments)]
    return subprocess.check_output(command, cwd=measure.ROOT, text=True)


def plain_rate(uri: str, rows: int) -> float:
    began = time.perf_counter()
    return sum(map(len, sparse.plain_batches(uri, rows))) / (time.perf_counter() - began)


def own_rates(uris: dict[str, str], rounds: int, **options: Any) -> list[float]:
    rates = []
    with feeds.read_tiledb(uris).shuffle().batch(sparse.BATCH).loader(**options) as loader:
        next(iter(loader))  # so that starting the workers is not timed
        for number in range(rounds):
            began = time.perf_counter()
            loader.set_epoch(2 * number + 2)  # never the one that was read ahead
            rates.append(sum(len(batch["x"]) for batch in loader) / (time.perf_counter() - began))
    return rates


def race(args: argparse.Namespace, uris: dict[str, str]) -> None:
    print("Shuffled cells a second, in dense batches with labels (ahead, target 3 times)")
    peers = []
    if args.soma:
        experiment = args.data / f"soma-{args.rows}"
        if not experiment.exists():
            soma(args.soma, "write", experiment, args.rows, sparse.WIDTH)
        uris = {"x": f"{experiment}/ms/RNA/X/raw", "obs": f"{experiment}/obs"}
        for workers in args.soma_workers:
            said = soma(args.soma, "rate", experiment, sparse.BATCH, workers, args.rounds)
            peers.append(shown(f"TileDB-SOMA-ML, {workers} workers", [*map(float, said.split())]))
    else:
        rates = [plain_rate(uris["x"], args.rows) for _ in range(args.rounds)]
        peers.append(shown("TileDB-Py, unshuffled", rates))
    shown("feeds, local=True", own_rates(uris, args.rounds, local=True), max(peers))
    with measure.local_ray(2**30):
        shown("feeds, on Ray", own_rates(uris, args.rounds), max(peers))


def shown(name: str, rates: list[float], best_peer: float | None = None) -> float:
    """Prints the rates, and returns their median."""
    median = float(np.median(rates))
    ratio = f"  {median / best_peer:.2f}× the best peer" if best_peer else ""
    print(f"  {name:28} {measure.spread(rates)}{ratio}", flush=True)
    return median


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    flags.add_argument("--rows", type=int, default=200_000, help="of the sparse matrix")
    flags.add_argument("--rounds", type=int, default=3)
    flags.add_argument("--soma", metavar="PYTHON", help="one that has tiledbsoma-ml")
    flags.add_argument("--soma-workers", type=int, nargs="+", default=[0, measure.CORES])
    flags.add_argument("--data", type=Path, help="a folder that keeps the SOMA experiment")
    args = flags.parse_args()
    with tempfile.TemporaryDirectory(prefix="feeds-arrays-") as name:
        folder = Path(name)
        args.data = (args.data or folder).absolute()
        uris = {"x": str(folder / "x"), "obs": str(folder / "obs")}
        if "crops" in args.parts:
            crops(folder)
        if "filter" in args.parts or ("cells" in args.parts and not args.soma):
            sparse.write(uris["x"], args.rows)
            feeds.from_columns({"id": np.arange(args.rows)}).write_tiledb(uris["obs"], local=True)
        if "filter" in args.parts:
            filtered(uris, args.rows)
        if "cells" in args.parts:
            race(args, uris)


if __name__ == "__main__":
    main()
