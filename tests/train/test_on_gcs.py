"""Checkpoints on the GCS emulator, with a fault at each request in turn.

A worker uploads its files. Ray Train's controller then rewrites the run's list of checkpoints, and
deletes old ones. `Run` drives Ray's own classes for both, which spares a cluster for each fault.
"""

import asyncio
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import gcsfs.core
import pyarrow.fs
import pytest
import ray.train
import torch
from ray.train.torch import TorchTrainer
from ray.train.v2._internal.exceptions import CheckpointManagerInitializationError
from ray.train.v2._internal.execution.checkpoint.checkpoint_manager import CheckpointManager
from ray.train.v2._internal.execution.storage import StorageContext
from ray.train.v2._internal.execution.training_report import _TrainingReport

import feeds
from feeds.core.errors import StorageError
from tests.parquet_files import parquet_bytes


def through_gcsfs(gcs):
    """As the example jobs do."""
    files = gcsfs.core.GCSFileSystem(**gcs.options, use_listings_cache=False)
    return pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(files))


def through_pyarrow(gcs):
    """As RunConfig(storage_path="gs://...") does."""
    host = gcs.endpoint.removeprefix("http://")
    return pyarrow.fs.GcsFileSystem(anonymous=True, scheme="http", endpoint_override=host)


def model_at(step):
    torch.manual_seed(step)
    return torch.nn.Linear(3, 2)


class Run:
    """One start of a training run, which keeps a single checkpoint."""

    names = itertools.count()

    def __init__(self, patch, bucket, files):
        self._storage = StorageContext(bucket.removeprefix("gs://"), "run", files)
        self._manager = CheckpointManager(ray.train.CheckpointConfig(num_to_keep=1), self._storage)
        self._manager._notify = lambda: None  # it wakes the controller's other coroutines
        context = SimpleNamespace(get_world_rank=lambda: 0, get_world_size=lambda: 1)
        context.get_storage = lambda: self._storage
        latest = self._manager.before_init_train_context([None])["checkpoint"][0]
        patch.setattr(ray.train, "get_context", lambda: context)
        patch.setattr(ray.train, "get_checkpoint", lambda: latest)
        patch.setattr(ray.train, "report", self._report)

    def _report(self, metrics, checkpoint, checkpoint_upload_fn):
        uploaded = checkpoint_upload_fn(checkpoint, f"checkpoint_{next(self.names)}")
        self._manager.after_report(_TrainingReport(uploaded, metrics, False), [metrics])

    def save(self, step):
        feeds.train.checkpoint({"step": step}, model=model_at(step))

    def restored_step(self):
        if (metrics := feeds.train.restore(model=(model := model_at(99)))) is None:
            return None
        assert torch.equal(model.weight, model_at(metrics["step"]).weight)
        return metrics["step"]


@pytest.fixture
def quick_and_in_order(monkeypatch):
    monkeypatch.setattr("feeds.train.upload.ThreadPoolExecutor", lambda: ThreadPoolExecutor(1))
    sleep = asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: sleep(0))


FAULTS = {
    "refused": {"failures": ("403",)},
    "unanswered": {"failures": ("lost",)},
    "unanswered, and the link is gone": {"failures": ("lost", "403"), "lasting": True},
}
QUICK = [(through_pyarrow, "refused", 1), (through_gcsfs, "unanswered, and the link is gone", 1)]


@pytest.mark.usefixtures("quick_and_in_order")
@pytest.mark.parametrize(
    ("files", "fault", "old"),
    [
        pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow)
        for case in itertools.product([through_gcsfs, through_pyarrow], FAULTS, [None, 1])
    ],
)
def test_a_fault_at_any_request_leaves_the_old_checkpoint_or_the_new(
    gcs, monkeypatch, files, fault, old
):
    outcomes = []
    for request in itertools.count(1):
        place = (monkeypatch, gcs.bucket(), files(gcs))
        run = Run(*place)
        if old:
            run.save(old)
        gcs.traffic()
        with gcs.faults(fail_at=request, **FAULTS[fault]):
            try:
                run.save(2)
                allowed = [2]
            except (OSError, RuntimeError, StorageError):
                allowed = [old, 2]
        if not gcs.traffic().failures:
            break
        outcomes.append((rerun := Run(*place)).restored_step())
        assert outcomes[-1] in allowed
        rerun.save(3)
        assert Run(*place).restored_step() == 3
    assert allowed == [2]
    assert len(outcomes) > 5


@pytest.mark.slow
@pytest.mark.parametrize("files", [through_gcsfs, through_pyarrow])
def test_a_refusal_while_resuming_never_starts_the_run_afresh(gcs, monkeypatch, files):
    place = (monkeypatch, gcs.bucket(), files(gcs))
    Run(*place).save(1)
    for request in itertools.count(1):
        gcs.traffic()
        with gcs.faults(fail_at=request, failures=("403",)):
            try:
                assert Run(*place).restored_step() == 1
            except (OSError, RuntimeError, CheckpointManagerInitializationError):
                continue
        if not gcs.traffic().failures:
            break
    assert request > 5


@pytest.mark.slow
def test_ray_train_restarts_after_a_refused_upload_and_after_an_outage(
    gcs, ray_cluster, monkeypatch, tmp_path
):
    monkeypatch.setenv("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.2")
    monkeypatch.setenv("FEEDS_GCS_DEADLINE", "2")
    bucket, log = gcs.bucket(), tmp_path / "log"
    gcs.put(f"{bucket}/a.parquet", parquet_bytes({"id": range(6)}))
    feed = feeds.read_parquet(f"{bucket}/a.parquet", storage_options=gcs.options).batch(2)

    def train():
        def note(text):
            with log.open("a") as file:
                print(text, file=file)

        try:
            with feed.loader() as loader:
                feeds.train.restore(loader=loader)
                for batch in loader:
                    note(batch["id"].tolist())
                    feeds.train.checkpoint({}, loader=loader)
        except feeds.FeedError as error:
            note(f"{type(error).__name__}: {str(error)[:7]}")
            raise

    config = ray.train.RunConfig(
        name="run",
        storage_path=bucket.removeprefix("gs://"),
        storage_filesystem=through_gcsfs(gcs),
        checkpoint_config=ray.train.CheckpointConfig(num_to_keep=1),
        failure_config=ray.train.FailureConfig(max_failures=2),
    )
    with ThreadPoolExecutor() as thread:
        with gcs.faults(fail_every=1, failures=("503",), only="a.parquet"):
            fitting = thread.submit(TorchTrainer(train, run_config=config).fit)
            while not (log.exists() or fitting.done()):
                time.sleep(0.05)
        # The request that ends an upload names it, as "bucket:name:time".
        with gcs.faults(fail_at=2, failures=("403",), only="checkpoint.json:"):
            fitting.result()
    assert log.read_text().splitlines() == [
        "StorageError: Gave up",
        "[0, 1]",
        "[2, 3]",
        "StorageError: Cannot ",
        "[2, 3]",
        "[4, 5]",
    ]
