"""Jagged features against pyarrow, tokenize and pack against the tokenizer alone, and mixes.

Contestants take turns, and the first round only warms up. It fails if a required ratio is missed.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import tokenizers
import torch

import feeds
from benchmarks import measure, mixes, product

KEYS = [f"key_{number}" for number in range(26)]
ROWS, BATCH, GROUP_ROWS = 400_000, 1024, 32_768
TEXTS, WIDTH, WORDS, TEXTS_IN_CALL = 10_000, 1024, 20_000, 1000
RARE_SHARE = 0.15

Contestant = Callable[[], int]  # reads an epoch, and returns the ids that it got


def write_features(path: Path, rows: int) -> None:
    rng, columns = np.random.default_rng(0), {}
    for key in KEYS:
        offsets = np.append(0, rng.poisson(3, rows).cumsum()).astype(np.int32)
        columns[key] = pa.ListArray.from_arrays(offsets, rng.integers(0, 10**6, offsets[-1]))
    pq.write_table(pa.table(columns), path, row_group_size=GROUP_ROWS)


def jagged_by_hand(path: Path, *, shuffles: bool) -> int:
    """It shuffles only within a row group, where the feed mixes its whole window."""
    file, rng, ids = pq.ParquetFile(path), np.random.default_rng(0), 0
    for group in range(file.num_row_groups):
        table = file.read_row_group(group)
        table = table.take(rng.permutation(len(table))) if shuffles else table
        for batch in table.to_batches(BATCH):
            values = np.concatenate([key.flatten().to_numpy() for key in batch.columns])
            lengths = np.concatenate([pc.list_value_length(k).to_numpy() for k in batch.columns])
            ids += len((torch.from_numpy(values), torch.from_numpy(lengths))[0])
    return ids


def write_texts(path: Path, count: int, rare_share: float = 0) -> list[str]:
    """Made-up words, as unequally common as a language's. A rare word comes only once."""
    rng = np.random.default_rng(0)
    letters = list("etaoinshrdlucmfwypvbgk")
    words = np.array(["".join(rng.choice(letters, n)) for n in rng.integers(2, 10, WORDS)], object)
    lengths = rng.integers(20, 500, count)
    drawn = words[(WORDS ** rng.random(lengths.sum())).astype(int)]
    rare = np.flatnonzero(rng.random(len(drawn)) < rare_share)
    drawn[rare] = rng.choice(letters, (len(rare), 8)).view("U8")[:, 0]
    texts = [" ".join(some) + "." for some in np.split(drawn, lengths.cumsum()[:-1])]
    pq.write_table(pa.table({"text": texts}), path, row_group_size=1000)
    return texts


def trained_tokenizer(texts: list[str]) -> Any:
    """Byte-level BPE, as GPT-2's."""
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts[:2000], vocab_size=16_000, show_progress=False)
    return tokenizers.Tokenizer.from_str(bpe.to_str())


def tokenizer_alone(encode: Callable[[list[str]], list[Any]], texts: list[str]) -> int:
    """The texts are in memory, and the ids stay inside the encodings."""
    calls = (texts[n : n + TEXTS_IN_CALL] for n in range(0, len(texts), TEXTS_IN_CALL))
    return sum(sum(map(len, encode(call))) for call in calls)


def epoch(loader: feeds.Loader, count: Callable[[Any], Any]) -> int:
    return sum(int(count(batch)) for batch in product.unread_epoch(loader))


def race(contestants: dict[str, Contestant], rounds: int) -> dict[str, list[float]]:
    """Millions of ids a second."""
    rates: dict[str, list[float]] = {name: [] for name in contestants}
    counts = set()
    for _ in range(rounds + 1):
        measure.settle()  # the last contestant reads ahead
        for name, run in contestants.items():
            began = time.perf_counter()
            counts.add(ids := run())
            rates[name].append(ids / (time.perf_counter() - began) / 1e6)
    if len(counts) > 1:
        raise SystemExit(f"The contestants got different numbers of ids: {counts}")
    return {name: own[1:] for name, own in rates.items()}


@dataclass(frozen=True)
class Case:
    title: str
    peers: dict[str, Contestant]  # ratios are to the first
    feed: feeds.Feed
    count: Callable[[Any], Any]  # the ids in a batch
    required: float

    def holds(self, rounds: int) -> bool:
        """Prints the rates. The required ratio is for the default loader, on Ray."""
        with self.feed.loader() as on_ray:
            ours: dict[str, Contestant] = {
                "feeds, local": self._local,
                "feeds": partial(epoch, on_ray, self.count),
            }
            rates = race({**self.peers, **ours}, rounds)
        first = statistics.median(next(iter(rates.values())))
        print(f"{self.title}: millions of ids a second, and the ratio (at least {self.required})")
        for name, own in rates.items():
            ratio = statistics.median(own) / first
            print(f"  {name:<20}{measure.spread(own, '.2f'):<28}{ratio:.2f}", flush=True)
        return statistics.median(rates["feeds"]) >= self.required * first

    def _local(self) -> int:
        with self.feed.loader(local=True) as loader:
            return epoch(loader, self.count)


def jagged_cases(folder: Path, scale: float) -> Iterator[Case]:
    write_features(path := folder / "features.parquet", int(ROWS * scale))
    stored = feeds.read_parquet(path)
    for title, rows in (("jagged", stored), ("jagged, shuffled", stored.shuffle())):
        peers = {"pyarrow": partial(jagged_by_hand, path, shuffles=rows is not stored)}
        feed = rows.jagged("ids", KEYS).batch(BATCH)
        yield Case(title, {**peers}, feed, lambda batch: len(batch["ids_values"]), 0.8)


def text_cases(folder: Path, scale: float) -> Iterator[Case]:
    """feeds remembers words. It also gets too many for that, and a tokenizer that rules it out."""
    yield text_case("tokenize and pack", folder, scale)
    yield text_case(f"the same, {RARE_SHARE:.0%} rare words", folder, scale, RARE_SHARE)
    yield text_case("the same, in whole texts", folder, scale, is_whole=True)


def text_case(
    title: str, folder: Path, scale: float, rare_share: float = 0, *, is_whole: bool = False
) -> Case:
    path = folder / f"texts-{rare_share:g}-{is_whole}.parquet"
    texts = write_texts(path, int(TEXTS * scale), rare_share)
    tokenizer = trained_tokenizer(texts)
    tokenizer.normalizer = tokenizers.normalizers.Strip() if is_whole else None
    peers: dict[str, Contestant] = {
        name: partial(tokenizer_alone, getattr(tokenizer, name), texts)
        for name in ("encode_batch_fast", "encode_batch")
    }
    feed = feeds.read_parquet(path).shuffle().tokenize("text", tokenizer).pack("text", WIDTH)
    return Case(title, peers, feed.batch(32), lambda b: b["text_mask"].sum(), 0.7)


def main() -> None:
    makers = {"jagged": jagged_cases, "tokenize": text_cases}
    of_mixes = {"first-step": mixes.first_step_holds, "100-feeds": mixes.many_feeds_hold}
    names = [*makers, *of_mixes]
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--cases", nargs="+", choices=names, default=names)
    flags.add_argument("--scale", type=float, default=1, help="1 suits two cores")
    flags.add_argument("--rounds", type=int, default=3)
    args = flags.parse_args()
    held = []
    with tempfile.TemporaryDirectory() as folder:
        if raced := [makers[name] for name in args.cases if name in makers]:
            with measure.local_ray(int(max(args.scale, 1) * 2**30)):
                cases = (case for make in raced for case in make(Path(folder), args.scale))
                held += [case.holds(args.rounds) for case in cases]
        mixed = [of_mixes[name] for name in args.cases if name in of_mixes]
        held += [holds(Path(folder), args.scale, args.rounds) for holds in mixed]
    sys.exit(not all(held))


if __name__ == "__main__":
    main()
