"""A job on a Ray of its own, whose GPU node gets SIGTERM, as a spot machine's pod does."""

import contextlib
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

import feeds
from cluster import local
from tests.cluster.submitting import fresh_token
from tests.jobs.running import latest_checkpoint

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


@contextlib.contextmanager
def started(command, env, log):
    with log.open("ab") as file:
        process = subprocess.Popen(
            list(map(str, command)), env=env, stdout=file, stderr=file, start_new_session=True
        )
    try:
        yield process
    finally:
        local._end(process)


def test_a_job_saves_when_its_node_is_drained_and_goes_on_from_there(tmp_path):
    token, log, run = fresh_token(), tmp_path / "job.log", tmp_path / "run"
    quick = {
        "RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S": "1",
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
        "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "15",
    }
    (tmp_path / "slow").touch()
    with local.head(["--num-cpus=0"], env=token) as head:
        env = os.environ | token | quick | {"RAY_ADDRESS": head.address, "RAY_AUTH_MODE": "token"}
        env |= {"RAY_TMPDIR": str(head.folder), "RAY_worker_niceness": "0", "PYTHONUNBUFFERED": "1"}
        node = [*local.RAY, "start", "--block", f"--address={head.address}"]
        node += [f"--node-ip-address={local.LOOPBACK}", "--num-cpus=3", "--num-gpus=2"]
        node += ["--labels=feeds/simulated=true", f"--object-store-memory={100 << 20}"]
        node += ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
        job = [sys.executable, Path(__file__).with_name("waiting_job.py"), "--gpu", "--workers", 2]
        job += ["--storage", tmp_path, "--name", run.name]

        def wait_until(is_so, running):
            while not is_so():
                assert running.poll() is None, log.read_text()
                time.sleep(0.1)

        with started(node, env, log) as spot:
            wait_until(lambda: "Ray runtime started" in log.read_text(), spot)
            with started(job, env, log) as training:
                wait_until((tmp_path / "training").exists, training)
                assert not list(run.glob("checkpoint_2*"))
                spot.terminate()
                wait_until(lambda: spot.poll() is not None, training)
                saved = feeds.train.load(latest_checkpoint(run))["step"]
                (tmp_path / "slow").unlink()
                with started(node, env, log):
                    assert training.wait() == 0, log.read_text()

    said = log.read_text()
    assert re.findall(r"preempted. Saving a checkpoint after step (\d+)", said) == [str(saved)]
    assert f"Resuming after step {saved} on 2" in said
    metrics = feeds.train.load(latest_checkpoint(run))
    assert (metrics["step"], metrics["train_id"]) == (600, 599.5)  # the mean of every id, once
