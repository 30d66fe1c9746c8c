"""The tabular job, with its data on a bucket that goes wrong after the first checkpoints."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import ray

from tests.jobs.running import RUN_NAME, run_job

pytestmark = pytest.mark.slow


def wait_until(is_so, running):
    while not is_so():
        assert not running.done(), running.result().output
        time.sleep(0.1)


@pytest.fixture
def training(ray_cluster, gcs, tmp_path):
    """A job that has just finished the first of its epochs, of 9 steps each."""
    x = np.random.default_rng(0).normal(size=1000)
    pd.DataFrame({"x": x, "label": x > 0}).to_parquet(tmp_path / "part.parquet")
    gcs.put(url := f"{gcs.bucket()}/part.parquet", (tmp_path / "part.parquet").read_bytes())
    flags = ("--data", url, "--epochs", 30, "--batch-size", 100)
    env = gcs.env | {"FEEDS_GCS_DEADLINE": "1"}
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run_job, "tabular", *flags, storage=tmp_path, env=env, check=False)
        wait_until(lambda: any((tmp_path / RUN_NAME).glob("checkpoint_2*")), running)
        yield running, url


def test_an_outage_past_the_deadline_restarts_the_job_from_its_checkpoint(training, gcs):
    running, _ = training
    before = train_workers()
    with gcs.faults(fail_every=1, failures=("503",)):
        wait_until(lambda: train_workers() - before, running)
    job = running.result()
    assert job.status == 0, job.output
    assert "Worker 0 failed. StorageError" in job.output
    assert int(re.search(r"Resuming after step (\d+)", job.output)[1]) % 9 == 0
    assert (job.metrics["epoch"], job.metrics["step"]) == (30, 270)


def test_data_that_is_gone_ends_the_job_at_once(training, gcs):
    running, url = training
    gcs.delete(url)
    job = running.result()
    assert job.status == 1
    assert re.search(r"^\w+Error: .*part\.parquet", job.output, re.MULTILINE), job.output
    assert not re.search(r"Worker \d+ failed|Resuming", job.output)


def train_workers():
    actors = ray._private.state.actors()
    return {id for id, actor in actors.items() if actor["ActorClassName"] == "RayTrainWorker"}
