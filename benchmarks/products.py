"""Other people's products on `tabular` and `text`, in the form of a peer (see peers.py).

A plain name is the product's documented fast path. `*_tuned` is the most that we could get out of
it by hand. Each imports its product when it is called, so that the import is timed.
"""

import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from benchmarks import conversions, glue
from benchmarks import workloads as w
from benchmarks.glue import BLOCKS, POOL, SLAB, Narrow, ahead, batches, narrow
from benchmarks.peers import Arrays, Batches, Epoch, cut


def _hf_dataset(path: Path) -> Any:
    import datasets

    file = conversions.folder("hf", path) / "data.arrow"
    return datasets.Dataset.from_file(str(file)).with_format("arrow")


def _hf_collate(workload: str, table: pa.Table) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(v) for name, v in glue.from_arrow(workload, table).items()}


def hf(workload: str, path: Path, cores: int, device: str) -> Epoch:
    """Memory-mapped Arrow, indexed by a BatchSampler: a full shuffle. Eight batches a request."""
    data, size = _hf_dataset(path), w.BATCH[workload]
    loader = DataLoader(
        data,
        sampler=BatchSampler(RandomSampler(data), 8 * size, drop_last=False),
        batch_size=None,
        collate_fn=partial(_hf_collate, workload),
        **glue.workers(cores, device),
    )
    return lambda: cut(loader, size, device)


def hf_tuned(workload: str, path: Path, cores: int, device: str) -> Epoch:
    """The same file, read as contiguous slices, which its guide says are far faster."""
    data = _hf_dataset(path)

    def pool(ranges: list[tuple[int, int]]) -> Narrow:
        return narrow(workload, pa.concat_tables(data[start:stop] for start, stop in ranges))

    def epoch() -> Batches:
        pools = glue.pools_of_ranges(workload, len(data))
        return batches(workload, ahead(pool, pools, cores), device)

    return epoch


def _lance_dataset(path: Path) -> Any:
    import lance

    return lance.dataset(str(conversions.folder("lance", path) / "data.lance"))


def lance_take(workload: str, path: Path, cores: int, device: str) -> Epoch:
    """Random access with `take`, 16 batches a call, on threads: a full shuffle."""
    data, step = _lance_dataset(path), SLAB[workload]

    def pool(indices: np.ndarray) -> Narrow:
        return narrow(workload, data.take(pa.array(indices)), shuffle=False)

    def epoch() -> Batches:
        order = np.random.default_rng().permutation(data.count_rows())
        requests = np.split(order, range(step, len(order), step))
        return batches(workload, ahead(pool, requests, cores), device)

    return epoch


def lance_tuned(workload: str, path: Path, cores: int, device: str) -> Epoch:
    """Its ShardedBatchSampler reads ranges in random order; we pool and permute them."""
    from lance.sampler import ShardedBatchSampler

    data, seeds = _lance_dataset(path), itertools.count()

    def epoch() -> Batches:
        sampler = ShardedBatchSampler(0, 1, randomize=True, seed=next(seeds))
        blocks = iter(sampler(data, batch_size=POOL[workload] // BLOCKS))
        groups = iter(lambda: list(itertools.islice(blocks, BLOCKS)), [])
        tables = map(pa.Table.from_batches, groups)
        return batches(workload, ahead(partial(narrow, workload), tables, cores), device)

    return epoch


def lancedb_stream(workload: str, path: Path, cores: int, device: str) -> Epoch:
    """LanceDB's elastic, resumable StreamingDataset, with large reads: a full shuffle."""
    import lancedb
    from lancedb.streaming import StreamingDataset

    table = lancedb.connect(str(conversions.folder("lance", path))).open_table("data")
    size, epochs = w.BATCH[workload], itertools.count()

    def rows(batch: pa.RecordBatch) -> list[tuple[Arrays, int]]:  # it wants one item a row
        block = glue.from_arrow(workload, batch)
        return list(zip(itertools.repeat(block), range(len(batch))))

    def collate(items: list[tuple[Arrays, int]]) -> Arrays:
        runs = (list(run) for _, run in itertools.groupby(items, lambda item: id(item[0])))
        picks = [(run[0][0], [at for _, at in run]) for run in runs]
        return {k: np.concatenate([block[k][at] for block, at in picks]) for k in items[0][0]}

    def epoch() -> Batches:
        options = {"read_batch_size": SLAB[workload], "transform_queue_depth": 4, "transform": rows}
        data = StreamingDataset(table, shuffle_seed=0, epoch=next(epochs), **options)
        return glue.on(device, DataLoader(data, batch_size=size, collate_fn=collate))

    return epoch


def litdata_stream(
    workload: str, path: Path, cores: int, device: str, inline: bool = False
) -> Epoch:
    """`optimize` to 64 MB chunks, then StreamingDataLoader, 16 batches a request."""
    import litdata

    # With workers, the default batch_decode="auto" costs some 300 µs a row, against 12 without.
    folder = str(conversions.folder("litdata", path))
    data = litdata.StreamingDataset(folder, shuffle=True, batch_decode="auto" if inline else 0)
    workers = {} if inline else glue.workers(cores, device)
    loader = litdata.StreamingDataLoader(
        data, batch_size=SLAB[workload], collate_fn=glue.collate, **workers
    )
    return lambda: cut(loader, w.BATCH[workload], device)


def mosaic(workload: str, path: Path, cores: int, device: str, inline: bool = False) -> Epoch:
    """Uncompressed local MDS shards, with the default shuffle, 16 batches a request."""
    local, size = str(conversions.folder("mosaic", path)), SLAB[workload]
    data = conversions.import_mosaic().StreamingDataset(local=local, shuffle=True, batch_size=size)
    workers = {} if inline else glue.workers(cores, device)
    loader = DataLoader(data, batch_size=size, collate_fn=glue.collate, **workers)
    return lambda: cut(loader, w.BATCH[workload], device)


def polars_stream(workload: str, path: Path, cores: int, device: str) -> Epoch:
    """The streaming engine over shuffled files. It has no windowed shuffle: we permute chunks."""
    import polars as pl

    def epoch() -> Batches:
        scan = pl.scan_parquet(glue.shuffled_files(path))
        frames = scan.collect_batches(chunk_size=POOL[workload])
        pools = ahead(lambda frame: narrow(workload, frame.to_arrow()), frames, cores)
        return batches(workload, pools, device)

    return epoch


def daft_shuffle(workload: str, path: Path, cores: int, device: str) -> Epoch:
    """`shuffle()`, as its guide says: a sort of all rows in memory, so it gets FEW_FILES."""
    import daft

    def epoch() -> Batches:
        frame = daft.read_parquet(glue.files(path)[: glue.FEW_FILES]).shuffle()
        blocks = frame.into_batches(POOL[workload]).to_arrow_iter()
        return batches(workload, (narrow(workload, b, shuffle=False) for b in blocks), device)

    return epoch


def daft_tuned(workload: str, path: Path, cores: int, device: str) -> Epoch:
    """A streaming scan over shuffled files; we permute each chunk."""
    import daft

    def epoch() -> Batches:
        frame = daft.read_parquet(glue.shuffled_files(path))
        blocks = frame.into_batches(POOL[workload]).to_arrow_iter()
        return batches(workload, ahead(partial(narrow, workload), blocks, cores), device)

    return epoch


def _grain_collate(rows: list[dict[str, Any]]) -> Arrays:
    ids = np.array([row["id"] for row in rows])
    if "tokens" in rows[0]:
        tokens = [row["tokens"] for row in rows]
        lengths = np.array([len(row) for row in tokens])
        return {"id": ids} | glue.pad(lengths, np.concatenate(tokens))
    return {
        "id": ids,
        "numeric": np.array([[row[name] for name in w.NUMERIC] for row in rows], np.float32),
        "categorical": np.array([[row[name] for name in w.CATEGORICAL] for row in rows], np.int64),
        "label": np.array([row["label"] for row in rows], np.int64),
    }


def grain_rows(workload: str, path: Path, cores: int, device: str) -> Epoch:
    """Its Parquet tutorial: interleave files, a window shuffle, batch, and worker processes."""
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    more, seeds = grain.experimental, itertools.count()

    def epoch() -> Batches:
        files = grain.MapDataset.source(glue.files(path)).shuffle(next(seeds))
        rows = more.InterleaveIterDataset(files.map(more.ParquetIterDataset), cycle_length=2)
        rows = more.WindowShuffleIterDataset(rows, window_size=10_000, seed=next(seeds))
        options = grain.MultiprocessingOptions(num_workers=cores, per_worker_buffer_size=8)
        data = rows.batch(w.BATCH[workload], batch_fn=_grain_collate).mp_prefetch(options)
        return glue.on(device, ({k: np.array(v) for k, v in batch.items()} for batch in data))

    return epoch


def grain_tuned(workload: str, path: Path, cores: int, device: str) -> Epoch:
    """A whole file as one element, read on Grain's threads."""
    import grain

    files, seeds = grain.MapDataset.source(glue.files(path)), itertools.count()

    def epoch() -> Batches:
        pools = files.shuffle(next(seeds)).map(partial(glue.read_pool, workload))
        return batches(workload, pools.to_iter_dataset(grain.ReadOptions(cores, cores + 1)), device)

    return epoch


def spdl_threads(workload: str, path: Path, cores: int, device: str) -> Epoch:
    """A thread pipeline. SPDL has no Parquet reader or shuffle: the stage is pyarrow and NumPy."""
    from spdl.pipeline import PipelineBuilder

    def pools() -> Iterator[Narrow]:
        builder = PipelineBuilder().add_source(glue.shuffled_files(path))
        builder = builder.pipe(partial(glue.read_pool, workload), concurrency=cores)
        pipeline = builder.add_sink(2).build(num_threads=cores)
        with pipeline.auto_stop():
            yield from pipeline.get_iterator(timeout=120)

    return lambda: batches(workload, pools(), device)


def pyarrow_threads(workload: str, path: Path, cores: int, device: str) -> Epoch:
    """The control: the glue and a thread pool, with no product at all."""
    read = partial(glue.read_pool, workload)
    return lambda: batches(workload, ahead(read, glue.shuffled_files(path), cores), device)
