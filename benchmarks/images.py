"""Decoding, cropping and flipping JPEGs, against a torch DataLoader, with default settings on Ray.

Each contender takes some steps to warm up, and is then timed over whole epochs without a pause.
They take turns, and the ratios are those of their medians.
"""

import argparse
import contextlib
import sys
import time
from collections import Counter, defaultdict, deque
from itertools import chain, count, islice
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import psutil

import feeds
from benchmarks import image_products, measure, photos
from benchmarks.peers import Epoch
from benchmarks.photos import BATCH, SIDE
from tests.gcs_emulator import emulator

LATENCY_S = 0.03
WARM_STEPS = 16


class Result(NamedTuple):
    rate: float  # images a second
    labels: float  # that a full batch has, on average
    cpu: dict[str, float]  # microseconds for an image, by the kind of process


def decoded(rows: feeds.Feed) -> feeds.Feed:
    return rows.shuffle().decode_image("image", SIDE, crop="random", flip=True).batch(BATCH)


def of_files(place: str | Path, **options: Any) -> feeds.Feed:
    files = feeds.read_files(place, **options).select(["folder", "bytes"])
    return decoded(files.rename({"folder": "label", "bytes": "image"}))


def cpu_seconds() -> Counter[str]:
    found: Counter[str] = Counter()
    for process in [me := psutil.Process(), *me.children(recursive=True)]:
        with contextlib.suppress(psutil.Error, IndexError):
            title = process.cmdline()[0]
            kind = "trainer" if process == me else "other"
            if title.startswith("ray::"):
                kind = "dealer" if "Dealer" in title else "tasks"
            elif "raylet" in title or "gcs_server" in title:
                kind = "Ray"
            found[kind] += sum(process.cpu_times()[:2])
    return found


def timed(name: str, epoch: Epoch, steps: int) -> Result:
    measure.settle()
    batches = chain.from_iterable(epoch() for _ in count())
    deque(islice(batches, WARM_STEPS), maxlen=0)
    before, began = cpu_seconds(), time.perf_counter()
    labels = [np.asarray(batch["label"]).copy() for batch in islice(batches, steps)]
    seconds, rows = time.perf_counter() - began, sum(map(len, labels))
    cpu = {kind: 1e6 * spent / rows for kind, spent in (cpu_seconds() - before).most_common()}
    mixed = float(np.mean([len(set(batch)) for batch in labels if len(batch) == BATCH]))
    shares = ", ".join(f"{kind} {spent:,.0f}" for kind, spent in cpu.items())
    print(f"{name:<26}{rows / seconds:>9,.0f}{mixed:>8.1f}  {sum(cpu.values()):,.0f} ({shares})")
    return Result(rows / seconds, mixed, cpu)


def of_feed(name: str, feed: feeds.Feed, steps: int, **options: Any) -> Result:
    with feed.loader(**options) as loader:
        return timed(name, loader.__iter__, steps)


def labels_under_a_full_shuffle(rows: int) -> float:
    labels, rng = np.arange(rows) * photos.LABELS // rows, np.random.default_rng(0)
    return float(np.mean([len(set(rng.choice(labels, BATCH, replace=False))) for _ in range(999)]))


def parse_args() -> argparse.Namespace:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--data", type=Path, default=measure.parser(None).get_default("data"))
    flags.add_argument("--rows", type=int, default=photos.ROWS)
    flags.add_argument("--epochs", type=int, default=2, help="that are timed")
    flags.add_argument("--rounds", type=int, default=3)
    flags.add_argument("--local", action="store_true", help="also run the function without Ray")
    return flags.parse_args()


def race(args: argparse.Namespace) -> dict[str, list[Result]]:
    path, steps = photos.write(args.data, args.rows), args.epochs * -(-args.rows // BATCH)
    theirs = image_products.torch_stream("images", path / "parquet", measure.CORES, "cpu")
    next(theirs())  # its workers fork before Ray has started threads here
    stored = feeds.read_parquet(path / "parquet")
    own = stored.select(["image.bytes", "label"]).shuffle().random_map(photos.pillow_stage)
    if args.local:
        of_feed("Pillow, local=True", own.batch(BATCH), steps // 2, local=True)
    results = defaultdict(list)
    with emulator() as gcs, measure.local_ray(1 << 30):
        ours = {
            "Pillow": own.batch(BATCH),
            "decode_image": decoded(stored.select(["image", "label"])),
            "read_files": of_files(path / "files"),
            "emulator": of_files(gcs.upload(path / "files"), storage_options=gcs.options),
        }
        with gcs.faults(latency=LATENCY_S):
            for _ in range(args.rounds):
                results["DataLoader"].append(timed("DataLoader, Pillow", theirs, steps))
                for name, feed in ours.items():
                    results[name].append(of_feed(name, feed, steps))
    return results


def main() -> None:
    args = parse_args()
    print(f"{'':<26}{'images/s':>9}{'labels':>8}  CPU µs an image")
    results = race(args)
    rate = {name: median(one.rate for one in found) for name, found in results.items()}
    del results["DataLoader"]
    labels = min(one.labels for found in results.values() for one in found)
    bars = {
        "Pillow, against the DataLoader": (rate["Pillow"] / rate["DataLoader"], 0.75),
        "decode_image, against the DataLoader": (rate["decode_image"] / rate["DataLoader"], 1.1),
        "Labels, against a full shuffle": (labels / labels_under_a_full_shuffle(args.rows), 0.95),
        "The emulator, against local files": (rate["emulator"] / rate["read_files"], 0.5),
    }
    for name, (ratio, least) in bars.items():
        print(f"{name:<40}{ratio:>5.2f}  (at least {least})")
    sys.exit(any(ratio < least for ratio, least in bars.values()))


if __name__ == "__main__":
    main()
