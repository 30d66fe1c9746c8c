"""Jobs through a real `ray job submit`, to a head of their own."""

import json
import re
import urllib.error
import urllib.request
from pathlib import Path

import gcsfs
import numpy as np
import pandas as pd
import psutil
import pytest

from cluster import local, submit
from tests.cluster.submitting import fresh_token, start_submit

TOKEN = fresh_token()
AWKWARD = ["two words", "$(echo x); 'q' \"q\" *", "--address", "é"]


@pytest.fixture(scope="module")
def head(gcs):
    quick = {"RAY_metrics_report_interval_ms": "500", "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2"}
    with local.head(["--num-cpus=2"], env=TOKEN | gcs.env | quick) as running:
        yield running
        started = psutil.Process(running.process.pid).children(recursive=True)
    alive = psutil.wait_procs(started, timeout=2)[1]
    assert [one for one in alive if one.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.slow
def test_a_job_reads_from_gcs_and_keeps_its_checkpoints_there(head, gcs, tmp_path):
    (data := tmp_path / "data").mkdir()
    x = np.random.default_rng(0).normal(size=4000)
    pd.DataFrame({"x": x, "label": x > 0}).to_parquet(data / "rows.parquet", row_group_size=500)
    storage, log = f"{gcs.bucket()}/runs", tmp_path / "log"
    flags = ["--data", gcs.upload(data), "--storage", storage, "--name", "signs", "--workers", 2]
    flags += ["--epochs", 1, "--batch-size", 64, "--checkpoint-every", 20]
    assert start_submit(head, TOKEN, "tabular", *flags, log=log).wait() == 0, log.read_text()
    accuracy = re.search(r"Validation after epoch 1: .*accuracy ([\d.]+)", log.read_text())
    assert float(accuracy[1]) > 0.95
    kept = gcsfs.GCSFileSystem(**gcs.options).glob(f"{storage}/signs/*/checkpoint.json")
    assert len(kept) == 2


@pytest.fixture(scope="module")
def own_script(head, tmp_path_factory):
    log, script = tmp_path_factory.mktemp("job") / "log", Path(__file__).with_name("metrics_job.py")
    status = start_submit(head, TOKEN, script, head.metrics_port, *AWKWARD, log=log).wait()
    found = re.search("^FOUND (.*)", log.read_text(), re.MULTILINE)
    assert found, log.read_text()
    return json.loads(found[1]) | {"status": status}


def test_a_script_gets_the_shipped_library_and_its_arguments_and_gives_its_status(own_script):
    assert "working_dir_files" in own_script["library"]
    assert own_script["arguments"] == AWKWARD
    assert own_script["status"] == 3


def test_a_loaders_figures_are_ray_metrics(own_script):
    stats = own_script["stats"]
    assert own_script["exported"] == {
        "ray_feeds_rows_total": 1000,
        "ray_feeds_steps_total": 100,
        "ray_feeds_dropped_rows_total": 3,
        "ray_feeds_bytes_read_total": stats["bytes_read"],
        "ray_feeds_wait_seconds_total": pytest.approx(stats["wait_seconds"]),
    }


def test_the_head_wants_its_token(head, tmp_path):
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(f"{head.jobs_address}/api/jobs/")
    assert start_submit(head, fresh_token(), "tabular", log=tmp_path / "log").wait() == 1
    said = (tmp_path / "log").read_text()
    assert "RAY_AUTH_TOKEN" in said
    assert "Traceback" not in said
    assert TOKEN["RAY_AUTH_TOKEN"] not in said


def test_the_head_listens_on_loopback_only(head):
    processes = psutil.Process(head.process.pid).children(recursive=True)
    sockets = [one for process in processes for one in listening(process)]
    assert len(sockets) > 3
    assert [one for one in sockets if not one[1].endswith(("127.0.0.1", "::1"))] == []


def listening(process):
    try:
        sockets = process.net_connections("tcp")
        return [(process.name(), *one.laddr) for one in sockets if one.status == "LISTEN"]
    except psutil.NoSuchProcess:
        return []


def test_the_dependencies_are_declared_at_their_tested_versions():
    declared = submit.requirements()
    assert any(line.startswith("torch==") for line in declared)
    assert any(line.startswith("safetensors") for line in declared)
    assert not any(line.startswith("ray") for line in declared)


def test_an_unknown_job_is_refused_with_the_known_ones():
    with pytest.raises(LookupError, match=r"no job 'common'.*tabular"):
        submit.find_job("common")
