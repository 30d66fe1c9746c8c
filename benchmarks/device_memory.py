"""The most that a loader holds on its device, against `prefetch_bytes` plus one batch.

Intermediate results count. Without a GPU, it takes the same route on CPU tensors.
"""

import argparse
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import tiledb
import torch

import feeds
from benchmarks import workloads as w
from tests.device_memory import usage_of, usage_on_cuda

MB = 10**6
BAR = 2


def recipes(folder: Path) -> dict[str, feeds.Feed]:
    rng = np.random.default_rng(0)
    lengths = np.clip(rng.lognormal(4.3, 0.8, 60_000), 1, w.TEXT_MAX).astype(int)
    tokens = np.split(np.ones(lengths.sum(), np.int32), lengths.cumsum()[:-1])
    text = feeds.from_columns({"tokens": tokens}).shuffle()
    channels = {f"x{n}": rng.random(600_000, np.float32) for n in range(9)}
    series = feeds.from_columns(channels)
    numbers = {"x": np.ones((600_000, 13), np.float32), "c": np.ones((600_000, 26), np.int32)}
    images = feeds.from_columns({"image": np.ones((1500, 3, 128, 128), np.uint8)}).shuffle()
    tiledb.from_numpy(raster := str(folder / "raster"), np.ones((4096, 4096), np.float32), tile=256)
    return {
        "tabular": feeds.from_columns(numbers).cast({"c": "int64"}).shuffle().batch(512),
        "text": text.pad("tokens", w.TEXT_MAX).batch(64),
        "text, left, shifted": text.pad("tokens", 513, side="left").shift("tokens").batch(64),
        "text, large batches": text.pad("tokens", w.TEXT_MAX).batch(4096),
        "packed": text.pack("tokens", 2048).batch(8),
        "series": series.stack("x", list(channels)).rolling("x", 96, stride=4).shuffle().batch(256),
        "series, 9 columns": series.rolling(list(channels), 96, stride=4).shuffle().batch(256),
        "normalized images": images.normalize("image", 0.5, 0.25).batch(128),
        "raster": feeds.read_tiledb_windows(raster, feeds.SlidingWindow((64, 64)))
        .shuffle()
        .batch(16),
        "raster, overlapping": feeds.read_tiledb_windows(raster, feeds.SlidingWindow((64, 64), 32))
        .shuffle()
        .batch(16),
    }


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--prefetch-mb", type=int, nargs="+", default=[8, 64])
    flags.add_argument("--ranks", type=int, default=1, help="on the node; the first is measured")
    args = flags.parse_args()
    warnings.simplefilter("ignore", feeds.FeedWarning)
    print(f"{'MB':22}prefetch   batch    peak   ratio  closed  uploaded  delivered")
    device, usage = ("cuda", usage_on_cuda) if torch.cuda.is_available() else ("cpu", usage_of)
    worst = left = 0.0
    with tempfile.TemporaryDirectory() as folder:
        for name, feed in recipes(Path(folder)).items():
            for cap in args.prefetch_mb:
                options = {"local": True, "prefetch_bytes": cap * MB, "device": device}
                used = usage(feed.shards(args.ranks, ranks_per_node=args.ranks, **options)[0])
                ratio = used.peak / (cap * MB + used.batch)
                worst, left = max(worst, ratio), max(left, used.held)
                print(
                    f"{name:22}{cap:8}{used.batch / MB:8.1f}{used.peak / MB:8.1f}{ratio:8.2f}"
                    f"{used.held / MB:8.1f}{used.uploaded / MB:10.0f}{used.delivered / MB:11.0f}",
                    flush=True,
                )
    print(f"The worst ratio is {worst:.2f} (at most {BAR}); {left:,.0f} bytes outlive close() (0).")
    sys.exit(worst > BAR or left > 0)


if __name__ == "__main__":
    main()
