"""Cuts and stitches a large raster on Ray, and races slice plus unslice against MONAI.

The raster needs about six times its size in free disk space, and Linux for the counters. They
count all that the workers read, imports included, so a small raster shows too high a ratio.
"""

import argparse
import contextlib
import math
import re
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import ray
import tiledb

import feeds
from benchmarks.measure import MB, local_ray, spread

WINDOW = feeds.SlidingWindow((256, 256), 128, edge="mirror")
ORDERS = ("stored", "shuffled")
BAND_CELLS = 1 << 23
RACES = {  # shape, window
    "2-D": ((1, 3, 2048, 2048), (256, 256)),
    "2-D, small windows": ((4, 1, 512, 512), (32, 32)),
    "3-D": ((1, 1, 200, 200, 200), (96, 96, 96)),
}


class Watch:
    """The kernel's counts for this process and all that it started."""

    def __init__(self) -> None:
        self.peaks: dict[int, tuple[int, str]] = {}  # resident bytes, shared pages included
        self.most_own = 0  # of any process, sampled, without the node's one object store
        self.most_pss = 0  # the same, with shared pages divided among the processes that map them
        self._read: dict[int, int] = {}
        self._done = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def bytes_read(self) -> int:
        """By Ray's workers, of any file: the Python modules that they import count too."""
        self._sample()
        return sum(self._read.values())

    def stop(self) -> None:
        self._done.set()
        self._sample()

    def _run(self) -> None:
        while not self._done.wait(0.5):
            self._sample()

    def _sample(self) -> None:
        me = psutil.Process()
        for process in [me, *me.children(recursive=True)]:
            with contextlib.suppress(psutil.Error, OSError, KeyError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                sizes = {key: 1024 * int(n) for key, n in re.findall(r"(\w+):\s*(\d+) kB", status)}
                peak = sizes["VmHWM"]
                self.most_own = max(self.most_own, sizes["VmRSS"] - sizes["RssShmem"])
                self.most_pss = max(self.most_pss, process.memory_full_info().pss)
                name = "driver" if process == me else process.name()
                if peak > self.peaks.get(process.pid, (0, ""))[0]:
                    self.peaks[process.pid] = (peak, name)
                if name.startswith("ray::"):
                    self._read[process.pid] = process.io_counters().read_chars


def bands(side: int, tile: int) -> list[slice]:
    step = max(BAND_CELLS // side // tile, 1) * tile
    return [slice(top, min(top + step, side)) for top in range(0, side, step)]


def write_raster(uri: str, side: int, tile: int) -> None:
    axes = [tiledb.Dim(name, (0, side - 1), min(tile, side), dtype="int64") for name in "ij"]
    schema = tiledb.ArraySchema(tiledb.Domain(*axes), [tiledb.Attr("x", dtype="float32")])
    tiledb.Array.create(uri, schema)
    random = np.random.default_rng(0)
    with tiledb.open(uri, "w") as array:
        for band in bands(side, tile):
            array[band] = random.random((band.stop - band.start, side), np.float32)


def largest_error(source: str, result: str, side: int, tile: int) -> float:
    with tiledb.open(source) as x, tiledb.open(result) as y:
        return max(float(abs(x[band]["x"] - y[band]["data"]).max()) for band in bands(side, tile))


def copy_pieces(loader: "feeds.Loader", stitcher: feeds.Stitcher) -> None:
    with loader:
        for batch in loader:
            stitcher.add(batch["x"], batch["window_origin"])


def cut_and_stitch(args: argparse.Namespace, source: Path, side: int, order: str) -> None:
    stored = sum(path.stat().st_size for path in source.rglob("*") if path.is_file())
    limits: dict[str, Any] = {
        "pools_ahead": args.pools_ahead or None,
        "prefetch_bytes": args.prefetch_mib * MB or None,
    }
    print(f"{WINDOW}, {order}, on {args.ranks} ranks, with {limits}", flush=True)
    feed = feeds.read_tiledb_windows(source, WINDOW)
    feed = (feed.shuffle() if order == "shuffled" else feed).batch(32, tail="pad")
    out = source.with_name("stitched")
    stitcher = feeds.Stitcher(WINDOW, (side, side), out=out, overwrite=True)
    with local_ray():
        watch, task = Watch(), ray.remote(num_cpus=0)(copy_pieces)
        before, began = watch.bytes_read(), time.perf_counter()
        loaders = feed.shards(args.ranks, **limits)
        ray.get([task.remote(loader, stitcher) for loader in loaders])
        read, added = watch.bytes_read() - before, time.perf_counter()
        before = psutil.Process().io_counters().read_chars
        result = stitcher.result()
        reread = psutil.Process().io_counters().read_chars - before
        ended = time.perf_counter()
        watch.stop()
    print(f"  cut and add    {added - began:6.1f} s, reading {read / stored:.2f} x the raster")
    print(
        f"  result         {ended - added:6.1f} s, reading back {reread / stored:.2f} x as pieces"
    )
    peaks = sorted(watch.peaks.values(), reverse=True)[:5]
    print("  resident      ", ", ".join(f"{peak / MB:,.0f} MiB ({name})" for peak, name in peaks))
    print(f"  less the store {watch.most_own / MB:,.0f} MiB at most")
    print(f"  PSS            {watch.most_pss / MB:,.0f} MiB at most")
    print(f"  largest error  {largest_error(str(source), result, side, args.tile):.1e}", flush=True)


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def there_and_back(window: feeds.SlidingWindow, x: Any, blend: Any) -> Any:
    return window.unslice(window.slice(x), x.shape, blend=blend)


def race(rounds: int) -> None:
    import torch
    from monai.inferers import sliding_window_inference

    print("Slice plus unslice, half-overlapping: MONAI's best time over ours (above 1 is faster)")
    for name, (shape, size) in RACES.items():
        x = torch.rand(shape)
        stride = (0, 0, *(side // 2 for side in size))
        window = feeds.SlidingWindow((-1, -1, *size), stride, edge="nopad")
        for blend, mode in {"avg": "constant", "gaussian": "gaussian"}.items():
            monai = partial(sliding_window_inference, predictor=lambda x: x, overlap=0.5, mode=mode)
            # With one window a call, MONAI weights it in place, which would change the input.
            batches = (1, 4, 32) if blend == "avg" else (4, 32)
            theirs = [partial(monai, x, size, batch) for batch in batches]
            ours = partial(there_and_back, window, x, blend)
            for contestant in (ours, *theirs):
                torch.testing.assert_close(contestant(), x)
            times = [(min(map(seconds, theirs)), seconds(ours)) for _ in range(rounds)]
            ratios = spread([peer / own for peer, own in times], ".2f")
            own = 1000 * statistics.median(own for _, own in times)
            print(f"  {name + ', ' + blend:30} {ratios}, ours {own:,.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4, help="of the raster; 0 skips it")
    parser.add_argument("--tile", type=int, default=256, help="the side of the raster's tiles")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--pools-ahead", type=int, default=2, help="0 leaves it to feeds")
    parser.add_argument("--prefetch-mib", type=int, default=32, help="0 leaves it to feeds")
    parser.add_argument("--orders", nargs="+", choices=ORDERS, default=ORDERS)
    parser.add_argument("--rounds", type=int, default=5, help="against MONAI; 0 skips it")
    args = parser.parse_args()
    if args.gigabytes > 0:
        with tempfile.TemporaryDirectory(prefix="feeds-windows-") as folder:
            side, source = math.isqrt(int(args.gigabytes * 2**30 / 4)), Path(folder, "raster")
            write_raster(str(source), side, args.tile)
            print(f"A float32 raster of {side:,} x {side:,} in tiles of {args.tile}")
            for order in args.orders:
                cut_and_stitch(args, source, side, order)
    if args.rounds > 0:
        race(args.rounds)


if __name__ == "__main__":
    main()
