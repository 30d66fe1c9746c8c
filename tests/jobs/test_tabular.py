import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from tests.jobs.running import RUN_NAME, run_job

# 18,000 rows to train on are 71 steps. The batch is odd, so the two ranks differ by a row.
FLAGS = ("--rows", 20_000, "--batch-size", 255, "--checkpoint-every", 30)


@pytest.fixture(scope="module")
def undisturbed(ray_cluster, tmp_path_factory):
    storage = tmp_path_factory.mktemp("undisturbed")
    return run_job("tabular", *FLAGS, "--workers", 2, "--epochs", 1, storage=storage)


def tensors(job):
    return load_file(job.checkpoint / "checkpoint.safetensors")


def test_it_learns_generated_clicks_and_reports_the_feed(undisturbed):
    metrics = undisturbed.metrics
    assert metrics["valid_loss"] < metrics["valid_constant_loss"] - 0.05
    assert (metrics["step"], metrics["feed_rows"], metrics["workers"]) == (71, 18_000, 2)
    assert metrics["feed_bytes_read"] > 18_000 * 13 * 4
    assert "71/71" in undisturbed.output
    assert f"Validation after epoch 1: loss {metrics['valid_loss']:.4f}" in undisturbed.output
    assert re.search(r"[\d,]+ rows a second.*% of the time spent waiting", undisturbed.output)


@pytest.mark.slow
def test_a_worker_killed_in_mid_epoch_changes_no_weight(undisturbed, tmp_path):
    env = {"DIE_AT_STEP": "45", "DIED_FILE": str(tmp_path / "died")}
    script = Path(__file__).with_name("dying_tabular.py")
    job = run_job(script, *FLAGS, "--workers", 2, "--epochs", 1, storage=tmp_path, env=env)
    assert (tmp_path / "died").exists()
    assert "Resuming after step 30 on 2 worker(s)" in job.output
    assert "model/layers.0.weight" in tensors(job)
    torch.testing.assert_close(tensors(job), tensors(undisturbed), rtol=0, atol=0)
    for name in ("step", "train_loss", "valid_loss"):
        assert job.metrics[name] == undisturbed.metrics[name]


@pytest.mark.slow
def test_run_again_it_resumes_on_another_number_of_workers(undisturbed, tmp_path):
    shutil.copytree(undisturbed.storage, tmp_path, dirs_exist_ok=True)
    job = run_job("tabular", *FLAGS, "--workers", 1, "--epochs", 2, storage=tmp_path)
    assert "Resuming after step 71 on 1 worker(s)" in job.output
    assert (job.metrics["step"], job.metrics["feed_rows"]) == (142, 18_000)
    assert job.metrics["valid_loss"] < undisturbed.metrics["valid_loss"]


@pytest.mark.slow
def test_other_data_under_the_same_name_is_one_clear_error(undisturbed, tmp_path):
    shutil.copytree(undisturbed.storage / RUN_NAME, tmp_path / RUN_NAME)
    towns = pd.DataFrame({"numeric": ["Oslo", "Lima", None] * 20, "late": ["yes", "no"] * 30})
    towns.to_parquet(data := tmp_path / "towns.parquet")
    job = run_job("tabular", "--data", data, "--label", "late", storage=tmp_path, check=False)
    assert job.status == 1
    assert job.output.count("StateError: 'model' does not fit the checkpoint") == 1
    # Ray Train's housekeeping actors sometimes log their own end, when a run stops abruptly.
    ours = re.sub(r".*\((PlacementGroupCleaner|PreemptionWatcher) pid=.*", "", job.output)
    assert "Traceback" not in ours
    assert not re.search(r"Worker \d+ failed", ours)  # it was not tried again
