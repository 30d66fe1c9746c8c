"""The total rate of several ranks, each in its own process, against that of one."""

import statistics
import time
from pathlib import Path
from typing import Any

import ray

import feeds
from benchmarks import measure, product, workloads


class Rank:
    def __init__(self, loader: feeds.Loader) -> None:
        self._loader = loader

    def epoch(self) -> int:
        return sum(len(batch["id"]) for batch in product.unread_epoch(self._loader))


def rate(ranks: list[Any], expected: int) -> float:
    measure.settle()
    began = time.perf_counter()
    rows = sum(ray.get([rank.epoch.remote() for rank in ranks]))
    if rows != expected:
        raise SystemExit(f"{len(ranks)} ranks got {rows} rows of {expected}.")
    return float(rows / (time.perf_counter() - began))


def compare(workload: str, path: Path, sizes: list[int], rounds: int) -> None:
    feed = product.feed(workload, path)
    actor: Any = ray.remote(num_cpus=0)(Rank)
    groups = {size: [actor.remote(shard) for shard in feed.shards(size)] for size in sizes}
    rates: dict[int, list[float]] = {size: [] for size in sizes}
    for number in range(rounds + 1):
        for size in sizes[:: -1 if number % 2 else 1]:
            rates[size].append(rate(groups[size], feed.count()))
    for size, (_warm_up, *timed) in rates.items():
        share = statistics.median(timed) / statistics.median(rates[sizes[0]][1:])
        print(f"{workload:8} {size} ranks: {measure.spread(timed)} rows/s, {share:.0%}", flush=True)


def main() -> None:
    flags = measure.parser(__doc__)
    flags.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 8])
    args = flags.parse_args()
    for workload in args.workloads:
        path = workloads.write(args.data, workload, args.scale)
        with measure.local_ray():
            compare(workload, path, args.ranks, args.rounds)


if __name__ == "__main__":
    main()
