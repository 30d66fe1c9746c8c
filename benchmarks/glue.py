"""What all products share on `tabular` and `text`, so that it is they that differ.

It moves whole blocks, shuffles one file's worth of rows, and pads or widens late.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import torch

from benchmarks import workloads as w
from benchmarks.peers import Arrays, Batches, cut, decode

T = TypeVar("T")
Narrow = dict[str, Any]  # numpy arrays, and tokens as an Arrow list

POOL = {"tabular": 100_000, "text": 20_000}  # rows shuffled together: one file
BLOCKS = 10  # places in the data that a pool is drawn from, where the product can seek
SLAB = {name: 16 * w.BATCH[name] for name in POOL}  # rows that stay in the CPU's cache
FEW_FILES = 10  # all that is given to products that work row by row, or sort everything in memory
MASKS = np.arange(w.TEXT_MAX) < np.arange(w.TEXT_MAX + 1)[:, None]


def files(path: Path) -> list[str]:
    return sorted(map(str, path.glob("*.parquet")))


def shuffled_files(path: Path) -> list[str]:
    return list(map(str, np.random.default_rng().permutation(files(path))))


def narrow(workload: str, table: pa.Table | pa.RecordBatch, shuffle: bool = True) -> Narrow:
    """Stacked, and by default permuted, but neither padded nor widened."""
    table = pa.table(table)
    order = np.random.default_rng().permutation(len(table)) if shuffle else None
    out = {"id": table["id"].to_numpy()}
    if workload == "text":
        out["tokens"] = table["tokens"].combine_chunks()
        return {name: value.take(order) for name, value in out.items()} if shuffle else out
    out["numeric"] = _matrix(table, "numeric", w.NUMERIC)
    out["categorical"] = _matrix(table, "categorical", w.CATEGORICAL)
    out["label"] = table["label"].to_numpy()
    return {name: value.take(order, axis=0) for name, value in out.items()} if shuffle else out


def read_pool(workload: str, file: str) -> Narrow:
    return narrow(workload, decode(file))


def pad(lengths: np.ndarray, tokens: np.ndarray) -> Arrays:
    mask = MASKS.take(lengths, axis=0)
    padded = np.zeros(mask.shape, np.int32)
    padded[mask] = tokens
    return {"tokens": padded, "tokens_mask": mask}


def wide(rows: Narrow) -> Arrays:
    if "tokens" in rows:
        lengths, tokens = rows["tokens"].value_lengths(), rows["tokens"].flatten()
        return {"id": rows["id"]} | pad(lengths.to_numpy(), tokens.to_numpy())
    return rows | {name: rows[name].astype(np.int64) for name in ("categorical", "label")}


def from_arrow(workload: str, table: pa.Table) -> Arrays:
    rows = wide(narrow(workload, table, shuffle=False))
    return {name: np.array(value) for name, value in rows.items()}


def batches(workload: str, pools: Iterable[Narrow], device: str) -> Batches:
    step = SLAB[workload]
    slabs = (
        wide({name: value[start : start + step] for name, value in pool.items()})
        for pool in pools
        for start in range(0, len(pool["id"]), step)
    )
    return cut(slabs, w.BATCH[workload], device)


def ahead(function: Callable[[Any], T], items: Iterable[Any], cores: int) -> Iterator[T]:
    """An ordered map on threads, with bounded read-ahead."""
    with ThreadPoolExecutor(cores) as threads:
        waiting: deque[Future[T]] = deque()
        for item in items:
            waiting.append(threads.submit(function, item))
            if len(waiting) > cores:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


def pools_of_ranges(workload: str, rows: int) -> list[list[tuple[int, int]]]:
    """All rows, as pools of BLOCKS random ranges."""
    step = POOL[workload] // BLOCKS
    starts = np.random.default_rng().permutation(np.arange(0, rows, step)).tolist()
    ranges = [(start, min(start + step, rows)) for start in starts]
    return [ranges[at : at + BLOCKS] for at in range(0, len(ranges), BLOCKS)]


def collate(samples: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    """Rows as conversions.samples stores them, to a batch."""
    if "tokens" in samples[0]:
        tokens = [sample["tokens"] for sample in samples]
        out: Arrays = {"id": np.array([sample["id"] for sample in samples], np.int64)}
        out |= pad(np.array([len(row) for row in tokens]), np.concatenate(tokens))
    else:
        integers = np.array([sample["integers"] for sample in samples], np.int64)
        out = {"id": integers[:, 0], "categorical": integers[:, 2:], "label": integers[:, 1]}
        out["numeric"] = np.array([sample["numeric"] for sample in samples])
    return {name: torch.from_numpy(np.ascontiguousarray(value)) for name, value in out.items()}


def workers(cores: int, device: str) -> dict[str, Any]:
    """A DataLoader's options."""
    return {
        "num_workers": cores,
        "persistent_workers": True,
        "prefetch_factor": 4,
        "pin_memory": device != "cpu",
    }


def on(device: str, batches: Iterable[dict[str, Any]]) -> Batches:
    for batch in batches:
        yield {k: torch.as_tensor(v).to(device, non_blocking=True) for k, v in batch.items()}


def _matrix(table: pa.Table, name: str, names: list[str]) -> Any:
    if name in table.column_names:
        return table[name].combine_chunks().flatten().to_numpy().reshape(len(table), -1)
    columns = [table[column].to_numpy() for column in names]
    out = np.empty((len(table), len(names)), columns[0].dtype)
    for start in range(0, len(out), 4096):
        np.stack([c[start : start + 4096] for c in columns], axis=1, out=out[start : start + 4096])
    return out
