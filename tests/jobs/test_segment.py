import importlib
import os
import signal
import subprocess
import sys
from itertools import takewhile

import matplotlib.image
import numpy as np
import pytest
import ray
import tiledb
import torch

import feeds
from tests.jobs.running import ROOT, RUN_NAME, run_job
from tests.windows.plain import read_raster, write_raster

pytestmark = pytest.mark.slow


def stopped(flags, storage, at):
    """The status and the output of a job that gets Ctrl-C once it has printed `at`."""
    place = ["--storage", storage, "--name", RUN_NAME, "--no-gpu"]
    command = map(str, [sys.executable, ROOT / "jobs" / "segment.py", *place, *flags])
    env = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=env, **options) as job:
        output = "".join(takewhile(lambda line: at not in line, job.stdout))
        job.send_signal(signal.SIGINT)
        output += job.stdout.read()
    return job.returncode, output


def test_it_learns_goes_on_after_ctrl_c_and_stitches_as_in_memory(
    ray_cluster, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(ROOT / "jobs")
    segment = importlib.import_module("segment")
    segment.write_discs(500, str(tmp_path / "discs"))
    with tiledb.open(str(tmp_path / "discs")) as array:
        image, mask = array[:]["image"][..., None].repeat(2, axis=2), array[:]["mask"]
    data = write_raster(tmp_path / "image", (64, 64, 2), (100, 7, 0), image=image)
    masks = write_raster(tmp_path / "mask", (100, 100), (100, 7), classes=mask)
    flags = ("--data", data, "--mask-data", masks, "--window", 32, "--batch-size", 4)
    flags += ("--epochs", 1, "--workers", 2)

    status, output = stopped(flags, tmp_path, at="Predicting")
    assert status == 130, output
    assert "Run the same command again to go on with the windows that are left" in output
    job = run_job("segment", *flags, storage=tmp_path)
    assert "961 windows to predict" not in job.output
    with tiledb.open(str(tmp_path / RUN_NAME / "prediction")) as array:
        assert array.nonempty_domain() == ((0, 1), (100, 599), (7, 506))
    prediction = read_raster(tmp_path / RUN_NAME / "prediction")
    found = prediction.argmax(0)
    assert (found & mask).sum() / (found | mask).sum() > 0.7

    net = segment.Net(2, 2).eval()
    feeds.train.load(job.checkpoint, model=net)
    window = feeds.SlidingWindow((-1, 32, 32, -1), 16, edge="mirror")
    sliced = feeds.Sliced(lambda x: net(x).softmax(1), window, blend="gaussian", pieces_per_call=64)
    with torch.no_grad():
        np.testing.assert_allclose(prediction, sliced(torch.from_numpy(image)[None])[0], atol=1e-5)
    assert matplotlib.image.imread(tmp_path / RUN_NAME / "prediction.png").shape[:2] == (660, 1320)


def test_an_empty_test_side_stops_it_before_training(ray_cluster, tmp_path):
    job = run_job("segment", "--side", 130, storage=tmp_path, check=False)
    assert job.status == 1
    assert "leaves 0 of 4 crops to test on" in job.output
    assert not (tmp_path / RUN_NAME).exists()
