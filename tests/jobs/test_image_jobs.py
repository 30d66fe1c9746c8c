import importlib
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import ray
import torch

import feeds
from tests.gpu import IS_ON_GPU
from tests.jobs.running import ROOT, run_job


@pytest.mark.slow
def test_the_classifier_learns_the_shapes(ray_cluster, tmp_path):
    job = run_job("images", "--epochs", 2, storage=tmp_path)
    assert job.metrics["valid_accuracy"] > 0.6


@pytest.mark.slow
def test_embedding_goes_on_after_ctrl_c(ray_cluster, tmp_path, monkeypatch):
    import transformers

    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    (model := transformers.ResNetModel(config).eval()).save_pretrained(tmp_path / "model")
    monkeypatch.syspath_prepend(ROOT / "jobs")
    importlib.import_module("shapes").write_shapes(str(tmp_path / "data"), 2400)
    target = tmp_path / "out"
    flags = ["--data", tmp_path / "data", "--target", target, "--model", tmp_path / "model"]
    flags += ["--side", "32"] if IS_ON_GPU else ["--side", "32", "--no-gpu"]
    env = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    with subprocess.Popen([sys.executable, ROOT / "jobs/embed.py", *flags], env=env) as first:
        while first.poll() is None and len(list(target.glob("*.parquet"))) < 2:
            time.sleep(0.01)
        first.send_signal(signal.SIGINT)
    assert first.returncode == 130
    done = {part: part.stat().st_mtime_ns for part in target.glob("*.parquet")}

    assert "2,400 embeddings are there" in run_job("embed", *flags).output
    assert any(part.stat().st_mtime_ns == time for part, time in done.items())
    embed = importlib.import_module("embed")
    images = feeds.read_files(tmp_path / "data").decode_image("bytes", 32, crop="center")
    expected = images.normalize("bytes", embed.MEAN, embed.STD).batch(2400).peek()
    found = feeds.read_parquet(target).batch(9999).peek()
    assert found["path"] == expected["path"]
    with torch.no_grad():
        pooled = torch.nn.functional.normalize(model(expected["bytes"]).pooler_output.flatten(1))
    np.testing.assert_allclose(found["embedding"], pooled, atol=1e-4)
