"""The four benchmark data sets.

Scale 1 suits two cores. Every data set has an int64 `id`, so that lost rows can be found.
"""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

NUMERIC = [f"n{i}" for i in range(13)]
CATEGORICAL = [f"c{i}" for i in range(26)]
CHANNELS = [f"s{i}" for i in range(8)]
PAGE_FEATURES = {
    "input_ids": (512,),
    "attention_mask": (512,),
    "raw_box": (10, 10),
    "box": (10, 10),
    "image": (3, 3, 224),
}
PAGE_WIDTH = sum(int(np.prod(shape)) for shape in PAGE_FEATURES.values())
BATCH = {"tabular": 512, "text": 64, "series": 256, "pages": 64}
SERIES_WINDOW = 96
TEXT_MAX = 512


def tabular(path: Path, scale: int) -> None:
    """Click-log rows: 13 floats, 26 skewed categories and a label, 100,000 rows a file."""
    rows = 100_000
    for file in range(80 * scale):
        rng = np.random.default_rng(file)
        columns: dict[str, np.ndarray] = {"id": np.arange(file * rows, (file + 1) * rows)}
        columns |= {name: rng.standard_normal(rows, dtype=np.float32) for name in NUMERIC}
        for i, name in enumerate(CATEGORICAL):
            columns[name] = (rng.random(rows) ** 3 * 10 ** (1 + i % 6)).astype(np.int32)
        columns["label"] = rng.integers(0, 2, rows, dtype=np.int8)
        pq.write_table(pa.table(columns), path / f"part-{file:05}.parquet")


def text(path: Path, scale: int) -> None:
    """Tokenised sentences of log-normal length, at most 512 tokens, 20,000 a file."""
    rows = 20_000
    for file in range(50 * scale):
        rng = np.random.default_rng(file)
        lengths = np.clip(rng.lognormal(4.3, 0.8, rows), 1, TEXT_MAX).astype(np.int32)
        offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
        tokens = (1 + rng.random(offsets[-1]) ** 3 * 50_000).astype(np.int32)
        table = pa.table(
            {
                "id": np.arange(file * rows, (file + 1) * rows),
                "tokens": pa.ListArray.from_arrays(offsets, tokens),
            }
        )
        pq.write_table(table, path / f"part-{file:05}.parquet")


def series(path: Path, scale: int) -> None:
    """One long 8-channel time series, a row per time step, 50,000 rows a file."""
    rows = 50_000
    for file in range(80 * scale):
        rng = np.random.default_rng(file)
        columns: dict[str, np.ndarray] = {"id": np.arange(file * rows, (file + 1) * rows)}
        columns |= {name: rng.standard_normal(rows, dtype=np.float32) for name in CHANNELS}
        pq.write_table(pa.table(columns), path / f"part-{file:05}.parquet")


def pages(path: Path, scale: int) -> None:
    """Document pages as one flat float32 row each in a dense TileDB array; cell 0 is the id."""
    import tiledb

    rows, step = 160_000 * scale, 16_000
    domain = tiledb.Domain(
        tiledb.Dim("page", (0, rows - 1), tile=64, dtype=np.int64),
        tiledb.Dim("feature", (0, PAGE_WIDTH - 1), tile=PAGE_WIDTH, dtype=np.int64),
    )
    attr = tiledb.Attr("features", dtype=np.float32, filters=[tiledb.ZstdFilter(1)])
    tiledb.Array.create(str(path), tiledb.ArraySchema(domain=domain, attrs=[attr]))
    block = np.random.default_rng(0).integers(0, 256, (step, PAGE_WIDTH)).astype(np.float32)
    for start in range(0, rows, step):
        block[:, 0] = np.arange(start, start + step)
        with tiledb.open(str(path), "w") as array:
            array[start : start + step, :] = block


def write(root: Path, name: str, scale: int = 1) -> Path:
    """Writes one data set unless it is already there, and returns its folder."""
    path = root / f"{name}-x{scale}"
    if not path.exists():
        partial = path.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        globals()[name](partial, scale)
        partial.rename(path)
    return path
