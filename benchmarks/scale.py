"""The dealer at cluster scale, with a simulated source and simulated ranks."""

import argparse
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import ray

import feeds
from benchmarks import measure
from feeds.columns.base import Dense
from feeds.columns.rows import Rows
from feeds.core.tally import Tally
from feeds.formats.source import ListedSource, Manifest, Reader, Span
from feeds.order.dealing import Seating
from feeds.order.pools import SHUFFLE_BYTES
from feeds.recipe.recipe import Recipe
from feeds.runtime.options import Options
from feeds.runtime.ray.client import find_or_start
from feeds.runtime.server import Delivery, Form, Waiting
from feeds.tasks.slabs import Key

CHUNK_ROWS = 1000
CHUNK_BYTES = 16 << 20  # as the manifest tells it; the rows that are made are far smaller
RANKS_PER_NODE = 8


class SimulatedSource(ListedSource):
    """Its chunks cost nothing to read, so that only planning and dealing take time."""

    def __init__(self, chunks: int) -> None:
        self.schema, self.label = {"id": feeds.Field("int64")}, "simulated"
        self.manifest = Manifest(
            rows=np.full(chunks, CHUNK_ROWS),
            nbytes=np.full(chunks, CHUNK_BYTES),
            identity="simulated",
            summary=f"{chunks:,} chunks",
        )

    def reader(self, spans: Sequence[Span], columns: Sequence[str]) -> Reader:
        return partial(_read, [span.chunk for span in spans])


def _read(chunks: list[int], tally: Tally) -> Iterator[tuple[int, Rows]]:
    for index, chunk in enumerate(chunks):
        yield index, Rows({"id": Dense(np.arange(CHUNK_ROWS) + chunk * CHUNK_ROWS)}, CHUNK_ROWS)


def first_batch_seconds(feed: feeds.Feed) -> float:
    began = time.perf_counter()
    with feed.loader() as loader:
        next(iter(loader))
        return time.perf_counter() - began


def slabs_per_second(recipe: Recipe, ranks: int, seconds: float) -> float:
    """Every rank asks the dealer for every slab, as a loader does, but fetches no block."""
    seating = Seating(ranks, min(RANKS_PER_NODE, ranks))
    order = Delivery(recipe=recipe, seating=seating, options=Options(), members=ranks)
    dealer, form = find_or_start(f"scale-{ranks}", order), Form(recipe.default_layout(), seating)

    def deal(pool: int) -> None:
        key, previous = Key(0, pool, 0), Key(0, pool - 1, 0) if pool else None
        answers: list[Any] = [Waiting(None, started=False)]
        while any(isinstance(answer, Waiting) for answer in answers):
            answers = ray.get([dealer.slab.remote(r, form, key, previous) for r in range(ranks)])

    warm_up = 8
    for pool in range(warm_up):
        deal(pool)
    began, dealt = time.perf_counter(), 0
    while time.perf_counter() - began < seconds:
        deal(warm_up + dealt)
        dealt += 1
    ray.kill(dealer)
    return dealt / (time.perf_counter() - began)


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--chunks", type=int, default=1_000_000)
    flags.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 256])
    flags.add_argument("--seconds", type=float, default=15)
    args = flags.parse_args()
    feed = feeds.Feed(Recipe(SimulatedSource(args.chunks))).shuffle().batch(512)
    with measure.local_ray():
        print(f"{args.chunks:,} chunks: first batch after {first_batch_seconds(feed):.1f} s, cold")
        for ranks in args.ranks:
            slabs = slabs_per_second(feed._recipe, ranks, args.seconds)
            blocks = slabs * -(-ranks // RANKS_PER_NODE)
            caps = [slabs * size / 1e6 / ranks for size in (SHUFFLE_BYTES, 8 * SHUFFLE_BYTES)]
            print(
                f"{ranks} ranks: {slabs:.1f} slabs and {blocks:.0f} blocks a second. That caps a "
                f"rank at {caps[0]:.1f} MB/s with 64 MiB pools, and {caps[1]:.1f} with 512 MiB."
            )


if __name__ == "__main__":
    main()
