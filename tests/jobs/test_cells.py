import tarfile

import matplotlib.image
import pandas as pd
import pytest

from tests.jobs.running import RUN_NAME, run_job

pytestmark = pytest.mark.slow


def test_it_learns_the_types_in_one_tissue(ray_cluster, tmp_path):
    flags = ("--cells", 4500, "--where", "tissue=lung", "--batch-size", 32, "--epochs", 3)
    job = run_job("cells", *flags, storage=tmp_path)
    assert "1,200 cells to train on, and 300 to test on" in job.output
    assert "Predicting" in job.output
    obs = pd.read_parquet(tmp_path / "data" / "cells-4500" / "obs.parquet")
    found = pd.read_parquet(tmp_path / RUN_NAME / "predictions.parquet").merge(obs, on="cell")
    assert found["tissue"].tolist() == ["lung"] * 300
    right = (found["predicted"] == found["cell_type"]).mean()
    assert right == pytest.approx(job.metrics["valid_accuracy"], abs=0.01)
    assert right > 0.65  # the most frequent type is 35%
    assert matplotlib.image.imread(tmp_path / RUN_NAME / "confusion.png").shape[:2] == (770, 880)


def test_real_counts_with_an_empty_test_side_stop_before_training(
    ray_cluster, shared_data, tmp_path
):
    with tarfile.open(shared_data / "tiledb" / "tiledb-arrays.tar.gz") as packed:
        packed.extractall(tmp_path, filter="data")
    counts, obs = (tmp_path / "tiledb-arrays" / f"pbmc-small-{n}-v22" for n in ("counts", "obs"))
    flags = ("--counts", counts, "--obs", obs, "--label", "letter.idents", "--test-size", 0.001)
    job = run_job("cells", *flags, storage=tmp_path, check=False)
    assert job.status == 1
    assert "leaves 0 of 80 cells to test on" in job.output
    assert not (tmp_path / RUN_NAME).exists()
