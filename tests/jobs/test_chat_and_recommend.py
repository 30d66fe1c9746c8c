import math

import pytest

from tests.jobs.running import run_job

pytestmark = pytest.mark.slow


def test_chat_learns_to_answer_and_to_end_its_turn(ray_cluster, tmp_path):
    job = run_job("chat", storage=tmp_path)
    assert job.metrics["valid_accuracy"] > 0.97
    assert "it says: The snow is white.\n" in job.output


def test_recommend_beats_the_click_rate_and_is_calibrated(ray_cluster, tmp_path):
    metrics = run_job("recommend", storage=tmp_path).metrics
    rate = metrics["valid_click_rate"]
    assert metrics["valid_loss"] < 0.85 * -(rate * math.log(rate) + (1 - rate) * math.log(1 - rate))
    assert metrics["train_click_rate"] > 3 * rate
    assert metrics["valid_predicted_rate"] == pytest.approx(rate, rel=0.3)
