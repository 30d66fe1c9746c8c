import re

import pytest

import feeds
from tests.jobs.running import RUN_NAME, run_job


@pytest.mark.slow
def test_classify_learns_from_batches_of_one_shape(ray_cluster, tmp_path):
    job = run_job("classify", "--epochs", 1, storage=tmp_path)
    assert "'text': (50, 9)" in job.output
    assert "'label': (50, 3)" in job.output
    assert job.metrics["valid_accuracy"] > 0.95
    assert "lovely" in feeds.Vocab.load(tmp_path / RUN_NAME / "vocab.json")


@pytest.mark.slow
def test_language_beats_the_unigram_loss_on_plain_text(ray_cluster, tmp_path):
    text = tmp_path / "rhyme.txt"
    text.write_text("one, two, buckle my shoe\x1b\n" * 900, encoding="utf-8-sig", newline="\r\n")
    job = run_job("language", "--data", text, "--epochs", 1, "--batch-size", 32, storage=tmp_path)
    assert job.metrics["valid_loss"] < job.metrics["valid_unigram_loss"] / 2
    sample = job.output.partition("A sample:\n")[2]
    assert len(re.findall("buckle my shoe \n", sample)) > 2
    assert not {"\r", "\ufeff"} & set(feeds.Vocab.load(tmp_path / RUN_NAME / "vocab.json"))
