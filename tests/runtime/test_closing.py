"""However a loader ends, the tasks that it had running leave nothing in the object store."""

import subprocess
import sys
import time
import uuid

import numpy as np
import pytest
import ray

import feeds
from tests.runtime.watching import MB, dealers, eventually, store, unreclaimable_bytes

POOL_ROWS = 256_000  # 2 MB, which travel as a task's argument


@pytest.fixture(autouse=True)
def nothing_stays(ray_cluster):
    yield
    assert eventually(lambda: not dealers())
    assert eventually(lambda: ray.available_resources().get("CPU") == 4)
    assert eventually(lambda: unreclaimable_bytes() < MB), store()


def sticking(log):
    """The task of each second pool leaves a file in `log`, and then outlasts Ray's interrupt."""

    def stick(columns):
        if columns["id"][0] == POOL_ROWS:
            (log / uuid.uuid4().hex).touch()
            time.sleep(600)
        return columns

    return feeds.from_columns({"id": np.arange(16 * POOL_ROWS)}).map(stick).batch(100)


def start(loader, log, stuck=1):
    assert next(iter(loader))["id"][0] < 2
    assert eventually(lambda: len(list(log.iterdir())) == stuck)


@pytest.mark.parametrize("ranks", [1, 2])
def test_closed_by_its_last_rank(tmp_path, ranks):
    loaders = sticking(tmp_path).shards(ranks)
    for loader in loaders:
        start(loader, tmp_path)
    for loader in loaders:
        loader.close()


def test_closed_while_a_task_from_before_a_jump_still_runs(tmp_path):
    with sticking(tmp_path).loader() as loader:
        start(loader, tmp_path)
        loader.set_epoch(5)
        start(loader, tmp_path, stuck=2)


def test_open_when_its_program_ends(tmp_path):
    program = """
import pathlib, sys, ray
from tests.runtime.test_closing import start, sticking
ray.init(address=sys.argv[1])
log = pathlib.Path(sys.argv[2])
loader = sticking(log).loader()
start(loader, log)
"""
    address = ray.get_runtime_context().gcs_address
    ended = subprocess.run(
        [sys.executable, "-c", program, address, tmp_path], capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    assert "Traceback" not in ended.stderr
