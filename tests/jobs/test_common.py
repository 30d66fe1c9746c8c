import importlib

import pytest
import torch

from tests.jobs.running import ROOT, RUN_NAME, run_job


@pytest.fixture
def common(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "jobs")
    return importlib.import_module("common")


def parsed(common, *flags):
    return common.parser("A job.").parse_args(flags)


@pytest.mark.parametrize(("text", "sizes"), [("2", (2, 2)), ("1:8", (1, 8))])
def test_workers_are_a_number_or_a_range(common, text, sizes):
    assert parsed(common, "--workers", text).workers == sizes


@pytest.mark.parametrize(
    "flag",
    [
        *(f"--workers={text}" for text in ("0", "3:2", "1:", "two", "1:2:3")),
        *("--epochs=-1", "--learning-rate=nan", "--seed=1.5", "--name=../up"),
    ],
)
def test_a_bad_flag_is_refused_by_name(common, capsys, flag):
    with pytest.raises(SystemExit):
        parsed(common, flag)
    assert f"argument {flag.partition('=')[0]}: '" in capsys.readouterr().err


def test_a_run_keeps_its_name_unless_what_it_learns_changes(common):
    name = common.run_name(parsed(common))
    assert common.run_name(parsed(common, "--workers=1:4", "--epochs=9", "--gpu")) == name
    assert common.run_name(parsed(common, "--seed=1")) != name


@pytest.mark.parametrize("cpus", [1, 2, 3, 8])
@pytest.mark.parametrize("workers", [1, 2, 3, 7, 8])
def test_workers_leave_a_cpu_for_data(common, workers, cpus):
    asked = common.worker_resources(workers, cpus)
    assert cpus - workers * asked["CPU"] >= 1
    assert any(asked.values())
    assert asked["CPU"] == 1 or cpus <= workers


def test_generated_data_is_written_once_and_again_if_that_was_cut_short(common, tmp_path):
    args = parsed(common, "--storage", str(tmp_path))
    (place := tmp_path / "data" / "rows").mkdir(parents=True)
    (place / "half").touch()
    assert common.generated(args, "rows", lambda _: place.mkdir()) == str(place)
    assert list(place.iterdir()) == []
    common.generated(args, "rows", lambda _: pytest.fail("written twice"))


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_the_gradient_is_the_global_means_when_ranks_differ_by_a_row(common, ranks):
    weight = torch.tensor(1.0, requires_grad=True)
    rows = torch.tensor([1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 77.0])
    shares = [
        common.training.share_of_mean(weight * rows[r::ranks], 7, ranks) for r in range(ranks)
    ]
    averaged_by_ddp = sum(torch.autograd.grad(share, weight)[0] for share in shares) / ranks
    assert averaged_by_ddp.item() == pytest.approx(20)


@pytest.mark.slow
def test_a_job_that_calls_fit_trains_with_every_flag(ray_cluster, tmp_path):
    flags = "--workers 1:1 --no-gpu --epochs 2 --batch-size 20 --learning-rate 0.2 --seed 3"
    more = "--checkpoint-every 30 --max-failures 0"
    script = ROOT / "tests" / "jobs" / "copied_job.py"
    job = run_job(script, *flags.split(), *more.split(), storage=tmp_path)
    assert "y = 3.0 x + 1.0" in job.output
    assert f"It is in {tmp_path}/{RUN_NAME}" in job.output
    assert [job.metrics[name] for name in ("step", "epoch", "feed_rows")] == [36, 2, 720]


@pytest.mark.parametrize("uri", ["gs://b/x", "gcs:/b/x", "file:/a%20b", "s3://b/x"])
def test_a_uri_is_not_taken_for_a_relative_path(common, uri):
    assert common.location(f"{uri}/") == uri
