"""Runs a job as a user does, in a process of its own, on the Ray that the tests share.

def test_it_learns(ray_cluster, tmp_path):
    job = run_job("tabular", "--epochs", 1, storage=tmp_path)
    assert job.metrics["valid_loss"] < 0.6
"""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import ray

from tests.gpu import IS_ON_GPU

ROOT = Path(__file__).parents[2]
RUN_NAME = "test"


@dataclass(frozen=True)
class Finished:
    status: int
    output: str  # stdout and stderr
    storage: Path | None

    @property
    def checkpoint(self):
        """The folder of the latest checkpoint, for `feeds.train.load`."""
        return latest_checkpoint(self.storage / RUN_NAME)

    @property
    def metrics(self):
        """The latest reported: valid_loss, train_loss, step, epoch, rows_per_second and so on."""
        import feeds

        return feeds.train.load(self.checkpoint)


def latest_checkpoint(run):
    saved = json.loads((run / "checkpoint_manager_snapshot.json").read_text())
    return run / saved["latest_checkpoint_result"]["checkpoint_dir_name"]


def run_job(job, *args, storage=None, check=True, env=None, timeout=220):
    """`job` is a name from jobs/, or a script's path. A job that trains needs `storage`."""
    script = job if isinstance(job, Path) else ROOT / "jobs" / f"{job}.py"
    gpu = "--gpu" if IS_ON_GPU and "--workers" not in args else "--no-gpu"
    flags = ["--storage", storage, "--name", RUN_NAME, gpu] if storage else []
    shared = {
        "RAY_ADDRESS": ray.get_runtime_context().gcs_address,
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",  # a checkpoint waits for the next check
    }
    try:
        ended = subprocess.run(
            [sys.executable, *map(str, [script, *flags, *args])],
            env=os.environ | shared | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout,
        )
    except subprocess.TimeoutExpired as error:
        raise AssertionError(f"No end in {timeout} s:\n{(error.output or b'').decode()}") from None
    assert not (check and ended.returncode), ended.stdout
    return Finished(ended.returncode, ended.stdout, storage and Path(storage))
