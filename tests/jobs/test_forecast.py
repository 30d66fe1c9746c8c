import numpy as np
import pandas as pd
import pytest

from tests.jobs.running import RUN_NAME, run_job

pytestmark = pytest.mark.slow


def test_forecast_beats_the_last_value_in_the_sensors_own_units(ray_cluster, tmp_path):
    job = run_job("forecast", "--epochs", 1, "--test-from", "2024-02-03", storage=tmp_path)
    assert job.metrics["valid_loss"] < job.metrics["valid_last_value_loss"] / 2
    assert "Predicting: 100%" in job.output
    assert (tmp_path / RUN_NAME / "forecast.png").stat().st_size > 10_000
    found = pd.read_parquet(tmp_path / RUN_NAME / "forecast.parquet")
    found["time"] += pd.Timedelta(hours=48)
    assert found.time.min() == pd.Timestamp("2024-02-03")
    found = found.merge(pd.read_parquet(tmp_path / "data" / "daily-readings"))
    assert len(found) == 6 * (9 * 24 - 11)
    assert np.abs(np.stack(found.load_forecast)[:, 0] / found.load - 1).mean() < 0.1


def test_an_empty_test_side_is_told_before_training(ray_cluster, tmp_path):
    job = run_job("forecast", "--test-from", "2030-01-01", storage=tmp_path, check=False)
    assert job.status == 1
    assert "and 0 for testing. Move the cut" in job.output
    assert not (tmp_path / RUN_NAME).exists()
