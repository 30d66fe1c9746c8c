"""One-off conversions of the Parquet files to a product's own format, with model-ready columns."""

import json
import shutil
import sys
import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import numpy as np
import pyarrow as pa

from benchmarks import glue
from benchmarks.peers import decode


def folder(form: str, path: Path) -> Path:
    return Path(f"{path}.{form}")


def convert(form: str, workload: str, path: Path, cores: int) -> None:
    """Writes the copy, and then a record of what that cost."""
    out = folder(form, path)
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    began = time.perf_counter()
    WRITERS[form](workload, path, out, cores)
    nbytes = sum(file.stat().st_size for file in out.rglob("*") if file.is_file())
    cost = {"seconds": time.perf_counter() - began, "bytes": nbytes}
    Path(f"{out}.json").write_text(json.dumps(cost))


def samples(workload: str, file: str) -> Iterator[dict[str, Any]]:
    """One file, row by row. A row's integers share an array, which halves the fields to decode."""
    rows = glue.narrow(workload, decode(file), shuffle=False)
    if workload == "text":
        lists = rows["tokens"]
        tokens = np.split(lists.flatten().to_numpy(), lists.offsets.to_numpy()[1:-1])
        for id_, row in zip(rows["id"].tolist(), tokens, strict=True):
            yield {"id": id_, "tokens": row}
        return
    integers = np.column_stack([rows["id"], rows["label"], rows["categorical"]]).astype(np.int32)
    for some, numeric in zip(integers, rows["numeric"], strict=True):
        yield {"integers": some, "numeric": numeric}


def import_mosaic() -> Any:
    """Leaves out the parts of `streaming` that import torchvision or transformers."""
    for name in ("vision", "text", "multimodal", "base.dataloader"):
        sys.modules.setdefault(f"streaming.{name}", MagicMock())
    import streaming

    return streaming


def hf_images(path: Path) -> Any:
    """Converts on the first call, and maps that copy on later ones."""
    import datasets

    return datasets.Dataset.from_parquet(glue.files(path), cache_dir=str(folder("hf", path)))


def _stacked(workload: str, file: str) -> pa.Table:
    return pa.table(
        {
            name: pa.FixedSizeListArray.from_arrays(value.ravel(), value.shape[1])
            if getattr(value, "ndim", 1) > 1
            else value
            for name, value in glue.narrow(workload, decode(file), shuffle=False).items()
        }
    )


def _write_hf(workload: str, path: Path, out: Path, cores: int) -> None:
    from datasets.arrow_writer import ArrowWriter

    if workload == "images":
        hf_images(path)
        return
    with ArrowWriter(path=str(out / "data.arrow")) as writer:
        for file in glue.files(path):
            writer.write_table(_stacked(workload, file), writer_batch_size=glue.POOL[workload])
        writer.finalize()


def _write_lance(workload: str, path: Path, out: Path, cores: int) -> None:
    import lance

    files = glue.files(path)
    batches = (batch for file in files for batch in _stacked(workload, file).to_batches())
    lance.write_dataset(batches, out / "data.lance", schema=_stacked(workload, files[0]).schema)


def _write_litdata(workload: str, path: Path, out: Path, cores: int) -> None:
    import litdata

    files, rows = glue.files(path)[: glue.FEW_FILES], partial(samples, workload)
    litdata.optimize(rows, files, str(out), chunk_bytes="64MB", num_workers=cores, verbose=False)


def _write_mosaic(workload: str, path: Path, out: Path, cores: int) -> None:
    columns = {"integers": "ndarray:int32:28", "numeric": "ndarray:float32:13"}
    if workload == "text":
        columns = {"id": "int", "tokens": "ndarray:int32"}
    with import_mosaic().MDSWriter(out=str(out), columns=columns) as writer:
        for file in glue.files(path)[: glue.FEW_FILES]:
            for sample in samples(workload, file):
                writer.write(sample)


def _fill_cache(workload: str, path: Path, out: Path, cores: int) -> None:
    from benchmarks import product

    with product.feed(workload, path, cache_folder=out).loader(local=True) as loader:
        deque(loader, maxlen=0)


WRITERS = {
    "feeds": _fill_cache,
    "hf": _write_hf,
    "lance": _write_lance,
    "litdata": _write_litdata,
    "mosaic": _write_mosaic,
}

if __name__ == "__main__":
    convert(sys.argv[1], sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]))
