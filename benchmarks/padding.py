"""The share of cells that are padding on the `text` workload: python -m benchmarks.padding [DIR]

The data is written under DIR, or under a temporary folder. Each epoch is read in this process.
"""

import sys
import tempfile
import time
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq

import feeds
from benchmarks import workloads

BATCH, WIDTH = workloads.BATCH["text"], workloads.TEXT_MAX


def recipes(text: feeds.Feed) -> dict[str, tuple[feeds.Feed, float | None]]:
    """Each way to batch, with the share of padding that it must stay under."""
    to_batch = text.pad("tokens")
    return {
        f"pad({WIDTH})": (text.pad("tokens", WIDTH).batch(BATCH), None),
        "pad()": (to_batch.batch(BATCH), None),
        "pad(), bucket": (to_batch.batch(BATCH, bucket="tokens"), 0.05),
        "pad(), max_tokens": (to_batch.batch(max_tokens=BATCH * WIDTH, bucket="tokens"), 0.05),
        "pack": (text.pack("tokens", WIDTH).batch(BATCH), 0.01),
        "pack(split=False)": (text.pack("tokens", WIDTH, split=False).batch(BATCH), 0.03),
    }


def tokens_and_cells(feed: feeds.Feed) -> tuple[int, int]:
    tokens = cells = 0
    with feed.loader(local=True, as_tuple=("tokens",)) as loader:
        for (ids,) in loader:
            tokens += int(ids.count_nonzero())  # the workload has no token 0
            cells += ids.numel()
    return tokens, cells


def report(root: Path) -> bool:
    """Prints the table, and tells whether every share is under its limit with no token lost."""
    folder = workloads.write(root, "text")
    lists = (pq.read_table(path, columns=["tokens"])["tokens"] for path in folder.iterdir())
    stored = sum(pc.sum(pc.list_value_length(column)).as_py() for column in lists)
    print(f"{stored:,} tokens\n{'':<20}{'padding':>9}{'limit':>7}{'tokens lost':>13}{'seconds':>9}")
    passed = True
    for name, (feed, limit) in recipes(feeds.read_parquet(folder).shuffle()).items():
        began = time.perf_counter()
        tokens, cells = tokens_and_cells(feed)
        share, seconds = 1 - tokens / cells, time.perf_counter() - began
        shown = "" if limit is None else f"{limit:.0%}"
        print(f"{name:<20}{share:>9.3%}{shown:>7}{stored - tokens:>13,}{seconds:>9.1f}", flush=True)
        passed = passed and tokens == stored and share < (limit or 1)
    return passed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not report(Path(sys.argv[1] if sys.argv[1:] else scratch)))
