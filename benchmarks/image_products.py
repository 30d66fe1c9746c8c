"""The contenders on `images`, in the form of a peer (see peers.py).

The work: decode, a random resized crop to 224, a flip, and uint8 batches of 128, channels first.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler

from benchmarks import conversions, glue, photos
from benchmarks.peers import Epoch
from benchmarks.photos import BATCH, SIDE

GROUPS_IN_A_SHUFFLE = 10  # about 64 MiB


def _tensors(table: pa.Table, opencv: bool = False) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(v) for name, v in photos.decoded(table, opencv).items()}


class _RowGroups(IterableDataset[pa.Table]):
    """Batches of rows that are still encoded, shuffled within row groups from all over the data."""

    def __init__(self, path: Path) -> None:
        counts = {file: pq.read_metadata(file).num_row_groups for file in glue.files(path)}
        self._groups = [(file, group) for file, count in counts.items() for group in range(count)]
        self._epoch = 0

    def __iter__(self) -> Iterator[pa.Table]:
        self._epoch += 1
        order = np.random.default_rng(self._epoch).permutation(len(self._groups))
        if worker := torch.utils.data.get_worker_info():
            order = order[worker.id :: worker.num_workers]
        rng, held = np.random.default_rng(), []
        for start in range(0, len(order), GROUPS_IN_A_SHUFFLE):
            for file, group in (self._groups[n] for n in order[start:][:GROUPS_IN_A_SHUFFLE]):
                held.append(pq.ParquetFile(file).read_row_group(group, use_threads=False))
            table = pa.concat_tables(held)
            table, whole = table.take(rng.permutation(len(table))), len(table) // BATCH * BATCH
            yield from (table.slice(at, BATCH) for at in range(0, whole, BATCH))
            held = [table.slice(whole)] if whole < len(table) else []
        yield from held


def torch_stream(workload: str, path: Path, cores: int, device: str, opencv: bool = False) -> Epoch:
    """A DataLoader on the Parquet files: each worker shuffles encoded rows, and then decodes."""
    loader = DataLoader(
        _RowGroups(path),
        batch_size=None,
        collate_fn=partial(_tensors, opencv=opencv),
        multiprocessing_context="fork",
        **glue.workers(cores, device),
    )
    return lambda: glue.on(device, loader)


def spdl_threads(workload: str, path: Path, cores: int, device: str, opencv: bool = False) -> Epoch:
    """The same reading and shuffle, with decoding on SPDL's threads."""
    from spdl.pipeline import PipelineBuilder

    groups = _RowGroups(path)

    def batches() -> Iterator[Any]:
        builder = PipelineBuilder().add_source(iter(groups))
        builder = builder.pipe(partial(photos.decoded, opencv=opencv), concurrency=cores)
        pipeline = builder.add_sink(4).build(num_threads=cores + 1)
        with pipeline.auto_stop():
            yield from pipeline.get_iterator(timeout=120)

    return lambda: glue.on(device, batches())


def hf(workload: str, path: Path, cores: int, device: str) -> Epoch:
    """Memory-mapped Arrow, indexed by a BatchSampler in DataLoader workers: a full shuffle."""
    data = conversions.hf_images(path).with_format("arrow")
    loader = DataLoader(
        data,
        sampler=BatchSampler(RandomSampler(data), BATCH, drop_last=False),
        batch_size=None,
        collate_fn=_tensors,
        **glue.workers(cores, device),
    )
    return lambda: glue.on(device, loader)


def ray_usual(workload: str, path: Path, cores: int, device: str) -> Epoch:
    """Ray Data as its guide advises: shuffle files and blocks, map_batches, iter_torch_batches."""
    import ray

    data: Any = ray.data.read_parquet(str(path), shuffle="files")
    data = data.shuffle_batches()
    data = data.map_batches(photos.decoded, batch_size=BATCH, batch_format="pyarrow")
    return lambda: iter(
        data.iter_torch_batches(batch_size=BATCH, device=device, prefetch_batches=2)
    )


def feeds_loader(
    workload: str, path: Path, cores: int, device: str, pillow: bool = False, local: bool = False
) -> Epoch:
    """Default settings, with `decode_image`, or with the Pillow code as a user's function."""
    import feeds

    rows = feeds.read_parquet(path).select(["id", "image.bytes", "label"]).shuffle()
    if pillow:
        rows = rows.random_map(photos.pillow_stage)
    else:
        rows = rows.rename({"image.bytes": "image"})
        rows = rows.decode_image("image", SIDE, crop="random", flip=True)
    loader = rows.batch(BATCH).loader(device=device, local=local)
    return lambda: iter(loader)
