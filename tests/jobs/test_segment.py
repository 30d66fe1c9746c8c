import importlib

import matplotlib.image
import numpy as np
import pytest
import tiledb
import torch

import feeds
from tests.jobs.running import ROOT, RUN_NAME, run_job
from tests.windows.plain import read_raster


@pytest.mark.slow
def test_it_learns_and_its_stitch_equals_the_one_in_memory(ray_cluster, tmp_path, monkeypatch):
    flags = ("--side", 500, "--window", 32, "--batch-size", 4, "--epochs", 1, "--workers", 2)
    job = run_job("segment", *flags, storage=tmp_path)
    prediction = read_raster(tmp_path / RUN_NAME / "prediction")
    with tiledb.open(str(tmp_path / "data" / "discs-500")) as array:
        image, mask = array[:]["image"], array[:]["mask"] > 0
    found = prediction > 0.5
    assert (found & mask).sum() / (found | mask).sum() > 0.7

    monkeypatch.syspath_prepend(ROOT / "jobs")
    net = importlib.import_module("segment").Net(1).eval()
    feeds.train.load(job.checkpoint, model=net)
    window = feeds.SlidingWindow((32, 32), 16, edge="mirror")
    with torch.no_grad():
        pieces = net(torch.from_numpy(np.stack(window.slice(image)))).sigmoid()
    expected = window.unslice(pieces, image.shape, blend="gaussian")
    np.testing.assert_allclose(prediction, expected, atol=1e-5)
    assert matplotlib.image.imread(tmp_path / RUN_NAME / "prediction.png").shape[:2] == (660, 1320)
