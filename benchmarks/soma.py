"""TileDB-SOMA-ML's side of the arrays benchmark, which runs this in a Python that has it.

It needs an older pandas than feeds is tested with, so it imports nothing of feeds.
"""

import sys
import time

import numpy as np
import pyarrow as pa
import tiledbsoma as soma  # type: ignore[import-not-found]
from tiledbsoma_ml import ExperimentDataset, experiment_dataloader  # type: ignore[import-not-found]

WRITE_CELLS = 16_384


def write(uri: str, cells: int, genes: int) -> None:
    """With SOMA's own tiles and filters. A cell has one count in each run of a hundred genes."""
    random = np.random.default_rng(0)
    with soma.Experiment.create(uri) as experiment:
        rna = experiment.add_new_collection("ms").add_new_collection("RNA", soma.Measurement)
        for parent, name, rows in ((experiment, "obs", cells), (rna, "var", genes)):
            table = pa.table({"soma_joinid": np.arange(rows), "label": np.arange(rows) % 10})
            frame = parent.add_new_dataframe(name, schema=table.schema, domain=[(0, rows - 1)])
            frame.write(table)
        layers = rna.add_new_collection("X")
        matrix = layers.add_new_sparse_ndarray("raw", type=pa.float32(), shape=(cells, genes))
        for start in range(0, cells, WRITE_CELLS):
            rows_here, runs = np.arange(start, min(start + WRITE_CELLS, cells)), genes // 100
            places = np.arange(runs) * 100 + random.integers(100, size=(len(rows_here), runs))
            columns = {
                "soma_dim_0": np.repeat(rows_here, runs),
                "soma_dim_1": places.ravel(),
                "soma_data": random.integers(1, 10, places.size).astype(np.float32),
            }
            matrix.write(pa.table(columns))


def rate(uri: str, batch: int, workers: int, rounds: int) -> None:
    """Prints the cells a second of each shuffled epoch of dense batches with labels."""
    with soma.Experiment.open(uri) as experiment, experiment.axis_query("RNA") as query:
        dataset = ExperimentDataset(query, "raw", obs_column_names=["label"], batch_size=batch)
    loader = experiment_dataloader(dataset, num_workers=workers, persistent_workers=workers > 0)
    next(iter(loader))  # so that neither its first batch's set-up nor starting workers is timed
    for _ in range(rounds):
        began = time.perf_counter()
        seen = sum(len(counts) for counts, _ in loader)
        print(seen / (time.perf_counter() - began))


if __name__ == "__main__":
    action, uri, *numbers = sys.argv[1:]
    (write if action == "write" else rate)(uri, *map(int, numbers))
