"""Ray's real autoscaler on simulated nodes, with things killed in mid-epoch."""

import json
import re
import time
import urllib.request
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from cluster import local
from tests.cluster.submitting import fresh_token, start_submit
from tests.jobs.running import latest_checkpoint

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1200)]

HERE = Path(__file__).parent
TOKEN = fresh_token()
ROWS, STEPS = 24_000, 238
BEGAN = time.monotonic()


def say(text):
    print(f"\n[{time.monotonic() - BEGAN:4.0f} s] {text}", end="", flush=True)


@pytest.fixture(scope="module")
def head():
    # After a node dies, Ray Train may first wait this long for the workers that it had.
    env = TOKEN | {"RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "20"}
    with local.autoscaling_cluster(data_nodes=2, gpu_nodes=4, idle_seconds=45, env=env) as running:
        yield running


def listed(head, what):
    request = urllib.request.Request(
        f"{head.jobs_address}/api/v0/{what}?detail=1&limit=1000&timeout=120",
        headers={"Authorization": f"Bearer {TOKEN['RAY_AUTH_TOKEN']}"},
    )
    found = json.load(urllib.request.urlopen(request))["data"]["result"]["result"]
    return [one for one in found if one["state"] == "ALIVE"]


def workers(head):
    roles = Counter(node["labels"]["feeds/role"] for node in listed(head, "nodes"))
    return {"data": roles["data"], "train": roles["train"]}


def wait_for(is_done, problem, timeout=300):
    deadline = time.monotonic() + timeout
    while not (found := is_done()):
        assert time.monotonic() < deadline, problem()
        time.sleep(0.3)
    return found


def kill_node_of(pid):
    """Without notice: the node's raylet and all its workers."""
    raylet = next(one for one in psutil.Process(pid).parents() if one.name() == "raylet")
    for process in [raylet, *raylet.children(recursive=True)]:
        if process.is_running():
            process.kill()


class Run:
    """ids_job.py, submitted, and held before each step that it has not been allowed."""

    def __init__(self, head, folder, workers):
        self.folder, self.log = folder, folder / "log"
        pq.write_table(pa.table({"id": range(ROWS)}), folder / "ids.parquet", row_group_size=100)
        self.allow(0)
        flags = ["--data", folder / "ids.parquet", "--control", folder, "--storage", folder]
        flags += ["--name", "run", "--gpu", "--workers", workers, "--checkpoint-every", 20]
        self.process = start_submit(head, TOKEN, HERE / "ids_job.py", *flags, log=self.log)

    def allow(self, steps):
        (self.folder / "draft").write_text(str(steps))
        (self.folder / "draft").rename(self.folder / "limit")

    def told(self, name):
        assert self.process.poll() is None, self.log.read_text()
        return json.loads(path.read_text()) if (path := self.folder / name).exists() else {}

    def reach(self, step, ranks):
        def is_there():
            told = [self.told(f"rank-{rank}") for rank in range(ranks)]
            return all((one.get("step"), one.get("ranks")) == (step, ranks) for one in told)

        self.allow(step)
        wait_for(is_there, self.log.read_text)

    def kill_in_a_read(self, kill, step):
        (self.folder / "held").unlink(missing_ok=True)
        (self.folder / "hold").touch()
        self.allow(step)
        kill(wait_for(lambda: self.told("held"), self.log.read_text)["pid"])
        (self.folder / "hold").unlink()

    def committed(self):
        """The model of the latest checkpoint."""
        tensors = load_file(latest_checkpoint(self.folder / "run") / "checkpoint.safetensors")
        return {name.removeprefix("model/"): tensor.clone() for name, tensor in tensors.items()}

    def has_committed(self, steps):
        try:
            return bool(self.committed()["ranks_of_step"][steps - 1])
        except (FileNotFoundError, json.JSONDecodeError):  # Ray Train is still recording it
            return False

    def finish(self):
        self.allow(STEPS)
        assert self.process.wait() == 0, self.log.read_text()
        return self.committed()


@pytest.fixture(scope="module")
def undisturbed(head, tmp_path_factory):
    facts = {"before": workers(head)}
    say(f"before the job: {facts['before']}")
    run = Run(head, tmp_path_factory.mktemp("undisturbed"), workers=2)
    run.reach(100, ranks=2)
    facts["during"] = workers(head)
    say(f"at step 100: {facts['during']}")
    role = {node["node_id"]: node["labels"]["feeds/role"] for node in listed(head, "nodes")}
    facts["actors"] = {(one["class_name"], role[one["node_id"]]) for one in listed(head, "actors")}
    facts["model"] = run.finish()
    facts["readers"] = {path.name for path in run.folder.glob("read-on-*")}
    return facts


def test_reads_run_on_data_nodes_and_dealers_on_the_head(undisturbed):
    assert undisturbed["readers"] == {"read-on-data"}
    assert {role for name, role in undisturbed["actors"] if name == "Dealer"} == {"head"}
    assert [name for name, role in undisturbed["actors"] if role == "data"] == []


def test_nothing_that_is_killed_changes_the_committed_steps(head, undisturbed, tmp_path, request):
    wanted = undisturbed["model"]
    run = Run(head, tmp_path, workers="1:2")
    request.addfinalizer(lambda: run.allow(STEPS))  # or a failure would leave it holding its nodes

    def check(event, step, ranks):
        run.reach(step, ranks)
        steps = step - step % 20
        wait_for(lambda: run.has_committed(steps), run.log.read_text)
        got, is_due = run.committed(), wanted["step_of_id"] < steps
        assert torch.equal(got["times_seen"], is_due.long())
        assert torch.equal(got["step_of_id"][is_due], wanted["step_of_id"][is_due])
        say(f"{event}: on {ranks} rank(s), the {steps} committed steps hold the undisturbed ids")

    run.reach(0, ranks=2)
    check("started", 25, ranks=2)
    trainers = [run.told(f"rank-{rank}")["pid"] for rank in range(2)]
    run.kill_in_a_read(lambda pid: psutil.Process(pid).kill(), 65)
    check("read worker killed", 65, ranks=2)
    run.kill_in_a_read(kill_node_of, 105)
    check("data node killed", 105, ranks=2)

    dealers = [one["pid"] for one in listed(head, "actors") if one["class_name"] == "Dealer"]
    assert len(dealers) == 2  # of the training feed and the validation feed
    for pid in dealers:
        psutil.Process(pid).kill()
    check("dealers killed", 145, ranks=2)
    assert [run.told(f"rank-{rank}")["pid"] for rank in range(2)] == trainers  # none started again

    started = psutil.Process(head.process.pid).children()
    (autoscaler,) = (one for one in started if "--autoscaling-config" in " ".join(one.cmdline()))
    autoscaler.suspend()  # the cloud has no GPU to spare for a while
    try:
        kill_node_of(run.told("rank-1")["pid"])
        check("trainer node killed", 185, ranks=1)
    finally:
        autoscaler.resume()
    run.reach(185, ranks=2)
    check("trainer node replaced", 225, ranks=2)

    got = run.finish()
    assert got["ranks_of_step"][:STEPS].unique_consecutive().tolist() == [2, 1, 2]
    for name in ("times_seen", "step_of_id"):
        assert torch.equal(got[name], wanted[name])
    for name in ("weight", "bias"):
        torch.testing.assert_close(got[name], wanted[name], rtol=1e-5, atol=1e-6)
    gap = (got["weight"] - wanted["weight"]).abs().max()
    say(f"finished at sizes 2, 1, 2: all {STEPS} steps are equal; the weights differ by {gap:.1e}")


def test_a_node_pulls_at_most_twice_its_ranks_share(head, tmp_path):
    columns = np.random.default_rng(0).random((16, 800_000), np.float32)
    table = pa.table({f"x{index}": column for index, column in enumerate(columns)})
    pq.write_table(table, data := tmp_path / "wide.parquet", row_group_size=10_000)
    log = tmp_path / "log"
    assert start_submit(head, TOKEN, HERE / "pulls_job.py", data, log=log).wait() == 0, (
        log.read_text()
    )
    nodes = json.loads(re.search("^FOUND (.*)", log.read_text(), re.MULTILINE)[1])
    say(f"pulled over used, on 4 nodes: {[round(n['pulled'] / n['used'], 2) for n in nodes]}")
    assert sum(node["used"] for node in nodes) == columns.nbytes
    assert all(node["used"] / 2 < node["pulled"] <= 2 * node["used"] for node in nodes)


def test_the_cluster_grows_from_zero_for_a_job_and_shrinks_back(head, undisturbed):
    assert undisturbed["before"] == {"data": 0, "train": 0}
    assert undisturbed["during"] == {"data": 2, "train": 2}
    assert undisturbed["model"]["times_seen"].tolist() == [1] * ROWS
    say(f"the jobs have ended: {workers(head)}")
    wait_for(lambda: workers(head) == {"data": 0, "train": 0}, lambda: listed(head, "actors"))
    say(f"later: {workers(head)}")


def test_declared_dependencies_are_set_up_for_a_job(head, tmp_path):
    (script := tmp_path / "where.py").write_text("import sys, torch; print('PREFIX', sys.prefix)")
    log = tmp_path / "log"
    assert start_submit(head, TOKEN, script, log=log, flags=()).wait() == 0, log.read_text()
    assert re.search("PREFIX .*runtime_resources/pip", log.read_text())
