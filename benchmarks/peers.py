"""What a skilled user would write today for each workload.

Each peer is a function (workload, path, cores) -> epoch, where epoch() yields shuffled batches as
dicts of torch tensors. These are our own code, on Ray Data or a DataLoader; see also products.py.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks import workloads as w

Arrays = dict[str, np.ndarray]
Batches = Iterator[dict[str, torch.Tensor]]
Epoch = Callable[[], Batches]
Part = str | tuple[str, int]
PAGE_STEP = 4_000


def parts(workload: str, path: Path) -> list[Part]:
    if workload != "pages":
        return [str(file) for file in sorted(path.glob("*.parquet"))]
    import tiledb

    with tiledb.open(str(path)) as array:
        return [(str(path), start) for start in range(0, array.shape[0], PAGE_STEP)]


def decode(part: Part) -> Any:
    if isinstance(part, str):
        return pq.ParquetFile(part).read(use_threads=False)
    import tiledb

    with tiledb.open(part[0]) as array:
        return array[part[1] : part[1] + PAGE_STEP]["features"]


def stack(table: pa.Table, names: list[str], dtype: type) -> np.ndarray:
    return np.stack([table[name].to_numpy() for name in names], axis=1, dtype=dtype)


def prepare(workload: str, data: Any) -> Arrays:
    """Turns one decoded part into model inputs. Windows that span two files are lost."""
    if workload == "pages":
        out, start = {"id": data[:, 0].astype(np.int64)}, 0
        for name, shape in w.PAGE_FEATURES.items():
            stop = start + int(np.prod(shape))
            out[name], start = data[:, start:stop].reshape(-1, *shape), stop
        return out
    ids = data["id"].to_numpy()
    if workload == "tabular":
        return {
            "id": ids,
            "numeric": stack(data, w.NUMERIC, np.float32),
            "categorical": stack(data, w.CATEGORICAL, np.int64),
            "label": data["label"].to_numpy().astype(np.int64),
        }
    if workload == "series":
        steps = stack(data, w.CHANNELS, np.float32)
        windows = np.lib.stride_tricks.sliding_window_view(steps, w.SERIES_WINDOW, axis=0)
        return {"id": ids[: len(windows)], "x": windows.transpose(0, 2, 1)}
    tokens = data["tokens"].combine_chunks()
    mask = np.arange(w.TEXT_MAX) < tokens.value_lengths().to_numpy()[:, None]
    padded = np.zeros(mask.shape, np.int32)
    padded[mask] = tokens.flatten().to_numpy()
    return {"id": ids, "tokens": padded, "tokens_mask": mask}


def _prepare_block(workload: str, block: Any) -> Arrays:
    return {k: np.ascontiguousarray(v) for k, v in prepare(workload, block).items()}


def _read_block(workload: str, found: list[Part], block: Arrays) -> Arrays:
    return _prepare_block(workload, decode(found[block["part"][0]]))


def _shuffled(block: Arrays) -> Arrays:
    order = np.random.default_rng().permutation(len(block["id"]))
    return {name: value.take(order, axis=0) for name, value in block.items()}


def cut(slabs: Iterable[Any], size: int, device: str) -> Batches:
    for slab in slabs:
        tensors = [torch.as_tensor(v).to(device, non_blocking=True) for v in slab.values()]
        for values in zip(*(tensor.split(size) for tensor in tensors), strict=False):
            yield dict(zip(slab, values, strict=False))


def _ray_dataset(workload: str, path: Path) -> Any:
    import ray

    found = parts(workload, path)
    if workload in ("pages", "series"):  # one task a part: read_parquet may cut or reorder a file
        items = [{"part": index} for index in range(len(found))]
        data = ray.data.from_items(items, override_num_blocks=len(items)).randomize_block_order()
        return data.map_batches(partial(_read_block, workload, found), batch_size=None)
    data = ray.data.read_parquet(str(path), shuffle="files")
    return data.map_batches(
        partial(_prepare_block, workload), batch_size=None, batch_format="pyarrow"
    )


def ray_usual(workload: str, path: Path, cores: int, device: str = "cpu") -> Epoch:
    """Ray Data as its guide advises: shuffle in the tasks, then iter_torch_batches."""
    data = _ray_dataset(workload, path).shuffle_batches()
    return lambda: iter(data.iter_torch_batches(batch_size=w.BATCH[workload], device=device))


def ray_tuned(workload: str, path: Path, cores: int, device: str = "cpu") -> Epoch:
    """Ray Data with its per-batch cost removed by hand: whole blocks, cut in the consumer."""
    data = _ray_dataset(workload, path).map_batches(_shuffled, batch_size=None)
    return lambda: cut(data.iter_batches(batch_size=None), w.BATCH[workload], device)


class _Slabs(torch.utils.data.IterableDataset[Arrays]):
    def __init__(self, workload: str, path: Path, rows: int) -> None:
        self.workload, self.parts, self.rows = workload, parts(workload, path), rows

    def __iter__(self) -> Iterator[Arrays]:
        worker, rng = torch.utils.data.get_worker_info(), np.random.default_rng()
        mine = self.parts[worker.id :: worker.num_workers] if worker else self.parts
        for index in rng.permutation(len(mine)):
            arrays = prepare(self.workload, decode(mine[index]))
            order = rng.permutation(len(arrays["id"]))
            for start in range(0, len(order), self.rows):
                yield {
                    name: value[order[start : start + self.rows]] for name, value in arrays.items()
                }


def torch_loader(
    workload: str, path: Path, cores: int, device: str = "cpu", slab: int = 1, inline: bool = False
) -> Epoch:
    """A vectorised IterableDataset that sends `slab` batches at a time, shuffled by file."""
    size = w.BATCH[workload]
    workers: dict[str, Any] = {
        "num_workers": cores,
        "persistent_workers": True,
        "multiprocessing_context": "spawn",
    }
    loader = torch.utils.data.DataLoader(
        _Slabs(workload, path, size * slab),
        batch_size=None,
        pin_memory=device != "cpu",
        **({} if inline else workers),
    )
    return lambda: cut(iter(loader), size, device)
