"""The launcher file and the manifests, checked by the Ray code that will read them."""

import copy
import re
import shlex

import pytest
import ray
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.autoscaler._private.util import prepare_config, validate_config

from cluster.local import ROOT, autoscaling_config
from feeds.runtime.ray.cluster import ROLE_LABEL

FOLDER = ROOT / "cluster"
GCP = yaml.safe_load((FOLDER / "gcp.yaml").read_text())
KUSTOMIZATION = yaml.safe_load((FOLDER / "kuberay" / "kustomization.yaml").read_text())
MANIFESTS = [
    manifest
    for name in KUSTOMIZATION["resources"]
    for manifest in yaml.safe_load_all((FOLDER / "kuberay" / name).read_text())
]
(RAY_JOB,) = (one["spec"] for one in MANIFESTS if one["kind"] == "RayJob")
SPEC = RAY_JOB["rayClusterSpec"]
PODS = [group["template"]["spec"] for group in [SPEC["headGroupSpec"], *SPEC["workerGroupSpecs"]]]
TEXTS = [FOLDER / "gcp.yaml", FOLDER / "Dockerfile", *(FOLDER / "kuberay").iterdir()]


def config(name):
    if name == "kuberay":
        resource = {"metadata": {"name": "job", "namespace": "feeds"}, "spec": copy.deepcopy(SPEC)}
        return _derive_autoscaling_config_from_ray_cr(resource)
    if name == "local":
        return autoscaling_config("127.0.0.1:1", data_nodes=2, gpu_nodes=2, idle_seconds=30)
    return prepare_config(copy.deepcopy(GCP))


@pytest.mark.parametrize("name", ["gcp", "kuberay", "local"])
def test_it_passes_rays_schema_and_has_the_one_shape(name):
    validate_config(cluster := config(name))
    kinds = cluster["available_node_types"]
    head, data, gpu = kinds[cluster["head_node_type"]], kinds["data"], kinds["gpu"]
    assert len(kinds) == 3
    assert [kind["labels"][ROLE_LABEL] for kind in (head, data, gpu)] == ["head", "data", "train"]
    assert head["resources"]["CPU"] == 0
    assert (data["resources"].get("GPU", 0), gpu["resources"]["GPU"]) == (0, 1)
    assert data["min_workers"] == gpu["min_workers"] == 0
    assert cluster["max_workers"] >= data["max_workers"] + gpu["max_workers"]
    assert all(kind["resources"]["memory"] > 0 for kind in (head, data, gpu))


def test_every_file_has_the_ray_version_of_the_constraints():
    pinned = re.search(r"^ray==(.+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1]
    texts = [path.read_text() for path in [*TEXTS, ROOT / "docs" / "cluster.md"]]
    named = re.findall(r'(?:/ray:|/feeds:|rayVersion: ")([\d.]+)', "".join(texts))
    assert len(named) >= 6
    assert set(named) == {pinned} == {ray.__version__}


def test_the_launcher_installs_nothing_over_the_image():
    merged = config("gcp")
    assert merged["head_setup_commands"] == merged["worker_setup_commands"] == []


def test_data_nodes_are_spot_and_the_head_is_not():
    machines = {name: kind["node_config"] for name, kind in GCP["available_node_types"].items()}
    assert machines["data"]["scheduling"]["provisioningModel"] == "SPOT"
    assert "scheduling" not in machines["head"]
    assert ["cloud.google.com/gke-spot" in pod["nodeSelector"] for pod in PODS[:2]] == [False, True]


def test_tokens_are_on_but_not_committed_and_the_dashboard_is_private():
    assert GCP["auth_mode"] == SPEC["authOptions"]["mode"] == "token"
    assert not any(re.search("RAY_AUTH_|kind: Secret", path.read_text()) for path in TEXTS)
    assert "--dashboard-host=127.0.0.1" in GCP["head_start_ray_commands"][-1]
    assert SPEC["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert {one["kind"] for one in MANIFESTS}.isdisjoint({"Ingress", "Service"})


def test_workers_do_not_have_the_heads_account():
    machines = [kind["node_config"] for kind in GCP["available_node_types"].values()]
    emails = [machine["serviceAccounts"][0]["email"].partition("@")[0] for machine in machines]
    names = [pod["serviceAccountName"] for pod in PODS]
    assert emails == names == ["feeds-head", "feeds-worker", "feeds-worker"]
    assert set(names) == {m["metadata"]["name"] for m in MANIFESTS if m["kind"] == "ServiceAccount"}


def test_every_pod_has_a_disk_to_spill_to():
    for pod in PODS:
        (mount,) = pod["containers"][0]["volumeMounts"]
        assert mount["mountPath"] == "/tmp/ray"
        assert pod["volumes"] == [{"name": mount["name"], "emptyDir": {}}]


def test_the_ray_job_runs_a_job_that_fits_its_cluster(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "jobs")
    import common

    _, script, *flags = shlex.split(RAY_JOB["entrypoint"])
    assert (ROOT / script.removeprefix("/home/ray/app/")).is_file()
    # Ray Train asks for its maximum all at once, and gets nothing if that passes the cap.
    most = common.parser(None).parse_args(flags).workers[1]
    assert most <= config("kuberay")["available_node_types"]["gpu"]["max_workers"]
