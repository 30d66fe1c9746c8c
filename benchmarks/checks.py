"""Whether a contender gave the right rows, judged by a plain read of the source."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import glue, peers, photos
from benchmarks import workloads as w
from benchmarks.contenders import Contender
from benchmarks.peers import Arrays

PARTS_COMPARED = 8  # for each batch


class Source:
    """A workload's data, as equal parts of consecutive ids: files, or ranges of the array."""

    def __init__(self, workload: str, path: Path) -> None:
        self._workload, self._parts = workload, peers.parts(workload, path)
        is_array = workload == "pages"
        self._rows = peers.PAGE_STEP if is_array else pq.read_metadata(self._parts[0]).num_rows

    def check_batch(self, batch: Arrays) -> None:
        """Names, dtypes, shapes and values."""
        ids = batch["id"]
        _require((np.diff(ids) != 1).any(), "The batch is not shuffled.")
        if self._workload == "images":
            return self._check_images(batch)
        _require(len(ids) == w.BATCH[self._workload], f"A batch has {len(ids)} rows.")
        parts = np.random.default_rng().permutation(np.unique(ids // self._rows))
        for part in parts[:PARTS_COMPARED]:
            expected, own = self._expected(part), ids // self._rows == part
            _require(set(batch) == set(expected), f"The columns are {list(batch)}.")
            for name, values in expected.items():
                same = np.array_equal(batch[name][own], values[ids[own] % self._rows])
                _require(same and batch[name].dtype == values.dtype, f"{name} is not the source's.")

    def check_ids(self, ids: np.ndarray, contender: Contender, is_whole: bool) -> None:
        """No id came twice in an epoch, and a whole one has them all."""
        ids = np.sort(ids)
        _require((np.diff(ids) > 0).all(), "An id came twice in one epoch.")
        expected = np.arange(self._rows * len(self._parts))
        if contender.few_files:
            expected = expected[: self._rows * glue.FEW_FILES]
        if self._workload == "series":
            expected = expected[: 1 - w.SERIES_WINDOW]
            if contender.kind != "feeds":  # the peers lose the windows that span two files
                expected = expected[expected % self._rows <= self._rows - w.SERIES_WINDOW]
        _require(not is_whole or np.array_equal(ids, expected), "Rows are missing.")

    def mix(self, ids: np.ndarray) -> int:
        """How many parts a batch draws on; for images, how many labels."""
        return len(
            np.unique(self._labels(ids) if self._workload == "images" else ids // self._rows)
        )

    def _expected(self, part: int) -> Arrays:
        if self._workload == "series":
            data = pa.concat_tables(map(peers.decode, self._parts[part : part + 2]))
            return peers.prepare("series", data)
        return peers.prepare(self._workload, peers.decode(self._parts[part]))

    def _labels(self, ids: np.ndarray) -> np.ndarray:
        labels: np.ndarray = ids * photos.LABELS // (self._rows * len(self._parts))
        return labels

    def _check_images(self, batch: Arrays) -> None:
        """The crops are random, so pixels can only be checked for being there."""
        _require(set(batch) == {"id", "label", "image"}, f"The columns are {list(batch)}.")
        images, shape = batch["image"], (photos.BATCH, 3, photos.SIDE, photos.SIDE)
        _require(
            images.shape == shape and images.dtype == np.uint8, "The images have another form."
        )
        _require(np.array_equal(batch["label"], self._labels(batch["id"])), "A label is wrong.")
        _require(images[:, :, ::8, ::8].std(axis=(1, 2, 3)).min() > 0.5, "An image is blank.")


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise SystemExit(fault)
