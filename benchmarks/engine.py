"""How well the engine mixes sorted data, and how it spreads a costly function over the CPUs."""

import argparse
import tempfile
import time
import uuid
import warnings
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import feeds
from benchmarks import measure

LABELS = 100
FEATURES = 64
ROW_BYTES = 4 * FEATURES + 8
BATCH = 512
CENTRES = np.random.default_rng(0).normal(0, 0.42, (LABELS, FEATURES)).astype(np.float32)


def points(labels: np.ndarray, seed: int) -> np.ndarray:
    noise = np.random.default_rng(seed).standard_normal((len(labels), FEATURES), np.float32)
    found: np.ndarray = CENTRES[labels] + noise
    return found


def sorted_by_label(root: Path, groups: int, mib: int) -> feeds.Feed:
    path, rows = root / f"sorted-{groups}x{mib}", (mib << 20) // ROW_BYTES
    if not path.exists():
        (partial := path.with_suffix(".partial")).mkdir(parents=True, exist_ok=True)
        for group in range(groups):
            labels = np.arange(group * rows, (group + 1) * rows) * LABELS // (groups * rows)
            x = pa.FixedSizeListArray.from_arrays(points(labels, group).ravel(), FEATURES)
            table = pa.table({"label": labels, "x": x})
            options: Any = {"use_dictionary": False, "compression": "none", "row_group_size": rows}
            pq.write_table(table, partial / f"part-{group:04}.parquet", **options)
        partial.rename(path)
    return feeds.read_parquet(path)


def labels_and_rate(feed: feeds.Feed) -> tuple[float, float]:
    """The labels in a full batch, and the rows a second, of an epoch after a warm-up."""
    with feed.batch(BATCH, tail="drop").loader() as loader:
        next(iter(loader))
        loader.set_epoch(100)
        measure.settle()
        began = time.perf_counter()
        batches = [batch["label"].clone() for batch in loader]
        rate = len(batches) * BATCH / (time.perf_counter() - began)
    return float(np.mean([len(labels.unique()) for labels in batches])), rate


def accuracy(batches: Iterable[dict[str, torch.Tensor]]) -> float:
    """Of a linear model after one epoch at a constant rate."""
    torch.manual_seed(0)
    model = torch.nn.Linear(FEATURES, LABELS)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for batch in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch["x"]), batch["label"]).backward()
        optimizer.step()
    labels = np.arange(50_000) % LABELS
    guesses = model(torch.from_numpy(points(labels, 10**6))).argmax(1)
    return float((guesses.numpy() == labels).mean())


def fully_shuffled(feed: feeds.Feed) -> Iterator[dict[str, torch.Tensor]]:
    whole = feed.batch(feed.count()).peek()
    for rows in torch.randperm(len(whole["label"])).split(BATCH):
        yield {name: values[rows] for name, values in whole.items()}


def mixing(root: Path) -> None:
    small, large = sorted_by_label(root, 200, 2), sorted_by_label(root, 48, 32)
    with measure.local_ray(4 << 30):
        labels, _ = labels_and_rate(small.shuffle())
        print(f"200 row groups of 2 MiB, by default: {labels:.1f} labels in a batch of {BATCH}")
        with small.shuffle().batch(BATCH).loader() as loader:
            ours = accuracy(loader)
        with small.shuffle(window="8MiB").batch(BATCH).loader() as loader:
            weak = accuracy(loader)
        full = accuracy(fully_shuffled(small))
        print(f"Accuracy: {ours:.3f}; a full shuffle {full:.3f}; four chunks a window {weak:.3f}")
        _, by_default = labels_and_rate(large.shuffle())
    with measure.local_ray(10**9):
        labels, rate = labels_and_rate(large.shuffle(window="all"))
    print(
        f'48 row groups of 32 MiB, "all", in a store of 1 GB: {labels:.1f} labels, at '
        f"{rate / by_default:.2f} times the default's rate in a store of 4 GiB"
    )


def costly(root: Path) -> None:
    log, rows = Path(tempfile.mkdtemp(dir=root)), 20_000
    pq.write_table(pa.table({"id": np.arange(rows)}), one_group := root / "one-group.parquet")

    def slow(columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        count = len(columns["id"])
        (log / f"{count}-{uuid.uuid4().hex}").touch()
        time.sleep(0.003 * count)
        return columns | {"bulk": np.zeros((count, 50_000), np.uint8)}

    def rows_begun() -> int:
        return sum(int(path.name.split("-")[0]) for path in log.iterdir())

    ids = feeds.read_parquet(one_group)
    with measure.local_ray(4 << 30, cpus=4):
        with ids.map(slow).batch(100).loader() as loader:  # until all the workers have started
            for _ in islice(loader, 100):
                pass
        for name, feed in (("after shuffle", ids.shuffle()), ("without a shuffle", ids)):
            with feed.map(slow).batch(100).loader() as loader:
                for _ in islice(loader, 30):  # until the tasks have their full size
                    pass
                began = time.perf_counter()
                taken = sum(len(batch["id"]) for batch in islice(loader, 120))
                cpus = 0.003 * taken / (time.perf_counter() - began)
                late = loader.state_dict()
            with feed.map(slow).batch(100).loader() as loader:
                loader.load_state_dict(late)
                before = rows_begun()
                next(iter(loader))
                print(
                    f"A function of 3 ms and 50 KB a row, {name}: {cpus:.2f} of 4 CPUs at work; "
                    f"begun on {rows_begun() - before} rows by the first batch after a late resume"
                )


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--data", type=Path, default=measure.DATA)
    flags.add_argument(
        "--parts", nargs="+", choices=["mixing", "costly"], default=["mixing", "costly"]
    )
    args = flags.parse_args()
    args.data.mkdir(parents=True, exist_ok=True)
    warnings.filterwarnings("ignore", "The training loop has waited|A weak shuffle")
    for part in args.parts:
        {"mixing": mixing, "costly": costly}[part](args.data)


if __name__ == "__main__":
    main()
