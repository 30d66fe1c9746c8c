"""What dealers allow at cluster scale, from their CPU time for real tasks, requests and references.

The source costs nothing and its rows are tiny, but it declares chunks of 16 MiB, so windows, pools
and blocks are as many as for real data. A dealer never touches a block's bytes.
"""

import argparse
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import psutil
import ray
from ray.cluster_utils import Cluster
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import feeds
from benchmarks import measure
from feeds.loader.shares import Share
from feeds.order.dealing import Seating
from feeds.runtime.options import Options
from feeds.runtime.ray import client, requests
from feeds.runtime.ray.link import find_or_start
from feeds.runtime.server import Delivery
from feeds.tasks.rounds import Key

CHUNK_BYTES = 16 << 20
CHUNK_ROWS = 4096
RANKS_PER_NODE = 8
BATCH = 64
PROCESSES = 4  # that hold the simulated ranks


class Simulated(feeds.Source):
    fingerprint = "simulated"

    def __init__(self, chunks: int, rows: int) -> None:
        self.schema = {"id": feeds.Field("int64")}
        self._count, self._rows = chunks, rows

    def chunks(self) -> list[feeds.Chunk]:
        return [feeds.Chunk(number, self._rows, CHUNK_BYTES) for number in range(self._count)]

    def read(self, key: int, columns: list[str]) -> dict[str, Any]:
        return {"id": np.arange(self._rows) + key * self._rows}


@dataclass(frozen=True)
class Cost:
    seconds: float  # of all dealers' CPU, for a window
    window_bytes: float
    dealers: int

    def cap(self, ranks: int) -> float:
        """In MB/s a rank, if each dealer has one core."""
        return self.dealers * self.window_bytes / self.seconds / ranks / 1e6


def dealer_seconds() -> float:
    found = [
        p
        for p in psutil.process_iter(["cmdline"])
        if "ray::Dealer" in " ".join(p.info["cmdline"] or ())
    ]
    own = set(psutil.Process().children(recursive=True))
    return sum(sum(process.cpu_times()[:2]) for process in found if process in own)


class Node:
    """The ranks of some nodes. Each asks for every round, as its loader would."""

    def __init__(self, delivery: Delivery, name: str, ranks: range, dealers: int) -> None:
        vars(client)["dealers_for"] = lambda *_: dealers
        self._delivery, self._ranks = delivery, ranks
        self._clients = [client.DealerClient(delivery, name, rank, rank) for rank in ranks]
        self._readings: list[Any] = []
        self._key = Key(0, 0)

    def take(self, windows: int) -> None:
        layout, seating = self._delivery.recipe.default_layout(), self._delivery.seating
        self._readings = self._readings or [
            c.reading(layout, threading.Event()) for c in self._clients
        ]

        def one(rank: int, reading: Any) -> Key:
            got = reading(self._key)
            Share(round=got, seating=seating, rank=rank, first_unit=0, first_row=0).fetch()
            key: Key = got.header.next_key
            return key

        stop = self._key.window + windows
        with ThreadPoolExecutor(RANKS_PER_NODE) as threads:
            while self._key.window < stop:
                self._key = max(threads.map(one, self._ranks, self._readings))

    def close(self) -> None:
        for one in self._clients:
            one.close()


def cost(feed: feeds.Feed, ranks: int, dealers: int, hosts: list[Any], windows: int) -> Cost:
    recipe, name = feed._recipe, f"scale-{time.time_ns()}"
    delivery = Delivery(
        recipe=recipe, seating=Seating(ranks, RANKS_PER_NODE), options=Options(), members=ranks
    )
    names = [name, *(f"{name}-{number}" for number in range(1, dealers))]
    started = [find_or_start(one, delivery, number) for number, one in enumerate(names)]
    each, shared = ranks // len(hosts), ray.put(delivery)
    actor: Any = ray.remote(Node)
    nodes = [
        actor.options(num_cpus=0, scheduling_strategy=host).remote(
            shared, name, range(n * each, (n + 1) * each), dealers
        )
        for n, host in enumerate(hosts)
    ]

    def take(count: int) -> None:
        for _ in range(count):  # in step, as training keeps them
            ray.get([node.take.remote(1) for node in nodes])

    take(2 * dealers + 2)
    before = dealer_seconds()
    take(windows)
    seconds = dealer_seconds() - before
    ray.get([node.close.remote() for node in nodes])
    del started
    chunks = recipe.default_layout().window_rows / CHUNK_ROWS
    return Cost(seconds / windows, chunks * CHUNK_BYTES, dealers)


def first_batch_seconds(feed: feeds.Feed) -> float:
    began = time.perf_counter()
    with feed.loader() as loader:
        next(iter(loader))
        return time.perf_counter() - began


def report(label: str, ranks: int, found: Cost) -> None:
    print(
        f"{label:66}{1000 * found.seconds:5.0f} ms of dealer CPU for "
        f"{found.window_bytes / 2**30:.1f} GiB: {found.cap(ranks):,.0f} MB/s a rank",
        flush=True,
    )


def blocks(feed: feeds.Feed, ranks: int) -> int:
    """Those of a window."""
    pools = feed._recipe.default_layout().pools
    return Seating(ranks, RANKS_PER_NODE).stripes(pools) * pools


def on_simulated_nodes(feed: feeds.Feed, nodes: int, windows: int) -> Cost:
    """Each rank is a process, and its node pulls its blocks from the head."""
    head = {"num_cpus": 2, "object_store_memory": 2**30, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        added = [cluster.add_node(num_cpus=0, object_store_memory=2**28) for _ in range(nodes)]
        ray.init(address=cluster.address, logging_level=logging.ERROR)
        places = [NodeAffinitySchedulingStrategy(node.node_id, soft=False) for node in added]
        hosts = [place for place in places for _ in range(RANKS_PER_NODE)]
        return cost(feed, len(hosts), 1, hosts, windows)
    finally:
        ray.shutdown()
        cluster.shutdown()


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--chunks", type=int, default=1_000_000)
    flags.add_argument("--ranks", type=int, default=256)
    flags.add_argument("--windows", type=int, default=16)
    flags.add_argument("--nodes", type=int, default=4, help="simulated ones, to check the method")
    args = flags.parse_args()
    feed = feeds.from_source(Simulated(args.chunks, CHUNK_ROWS)).shuffle().batch(BATCH)
    ranks, few, shared = args.ranks, args.nodes * RANKS_PER_NODE, ["DEFAULT"] * PROCESSES
    measured = []
    with measure.local_ray(2**30):
        print(f"{args.chunks:,} chunks: first batch after {first_batch_seconds(feed):.1f} s, cold")
        several = requests.dealers_for(feed._recipe, Seating(ranks, RANKS_PER_NODE))
        for dealers in sorted({1, several}):
            measured.append(cost(feed, ranks, dealers, shared, args.windows))
            report(
                f"{ranks} ranks in {PROCESSES} processes, {dealers} dealer(s):", ranks, measured[-1]
            )
        together = cost(feed, few, 1, shared, args.windows)
        report(f"{few} ranks in {PROCESSES} processes:", few, together)
    apart = on_simulated_nodes(feed, args.nodes, args.windows)
    report(f"{few} ranks in processes of their own, on {args.nodes} nodes:", few, apart)
    # One machine hides what it costs a dealer that other nodes pull blocks. Each is pulled once.
    more = max(apart.seconds - together.seconds, 0) * blocks(feed, ranks) / blocks(feed, few)
    for found in measured:
        label = f"Derived: {ranks} ranks on nodes of their own, {found.dealers} dealer(s):"
        report(label, ranks, replace(found, seconds=found.seconds + more))


if __name__ == "__main__":
    main()
