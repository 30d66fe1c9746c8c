"""Runs Ray's real autoscaler on this machine, with simulated data and GPU nodes.

The nodes have the roles of cluster/gcp.yaml, at one CPU each. It runs until Ctrl-C.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import yaml
from ray.autoscaler._private.fake_multi_node.node_provider import (
    FAKE_HEAD_NODE_ID,
    FAKE_HEAD_NODE_TYPE,
)

ROOT = Path(__file__).resolve().parents[1]
RAY = [sys.executable, "-m", "ray.scripts.scripts"]
LOOPBACK = "127.0.0.1"
SIMULATED = {"feeds/simulated": "true"}  # tells the jobs that the GPUs are not real
OBJECT_STORE_BYTES = 300 << 20
START_TIMEOUT_S = 180


class StartError(Exception):
    pass


@dataclass(frozen=True)
class Head:
    jobs_address: str  # for `ray job submit`, and the dashboard
    address: str  # for ray.init
    metrics_port: int
    folder: Path
    process: "subprocess.Popen[bytes]"


def autoscaling_config(
    address: str, *, data_nodes: int, gpu_nodes: int, idle_seconds: float
) -> dict[str, Any]:
    real = yaml.safe_load((ROOT / "cluster" / "gcp.yaml").read_text())["available_node_types"]

    def simulated(name: str, most: int) -> dict[str, Any]:
        units = {unit: min(real[name]["resources"].get(unit, 0), 1) for unit in ("CPU", "GPU")}
        return {
            "resources": {**units, "memory": 2**30, "object_store_memory": OBJECT_STORE_BYTES},
            "labels": real[name]["labels"] | SIMULATED,
            "node_config": {},
            "min_workers": 0,
            "max_workers": most,
        }

    return {
        "cluster_name": "feeds-local",
        "max_workers": data_nodes + gpu_nodes,
        "idle_timeout_minutes": idle_seconds / 60,
        "provider": {
            "type": "external",
            "module": "cluster.provider.SimulatedNodes",
            "gcs_address": address,
            "head_node_id": FAKE_HEAD_NODE_ID,
            "launch_multiple": True,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "head_node_type": FAKE_HEAD_NODE_TYPE,
        "available_node_types": {
            FAKE_HEAD_NODE_TYPE: simulated("head", 0),
            "data": simulated("data", data_nodes),
            "gpu": simulated("gpu", gpu_nodes),
        },
        "auth": {},
        "docker": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        "initialization_commands": [],
        "setup_commands": [],
        "head_setup_commands": [],
        "worker_setup_commands": [],
        "head_start_ray_commands": [],
        "worker_start_ray_commands": [],
    }


@contextlib.contextmanager
def autoscaling_cluster(
    *,
    data_nodes: int = 2,
    gpu_nodes: int = 2,
    idle_seconds: float = 30,
    port: int = 0,
    env: Mapping[str, str] | None = None,
) -> Iterator[Head]:
    gcs_port = _free_port()
    config = autoscaling_config(
        f"{LOOPBACK}:{gcs_port}",
        data_nodes=data_nodes,
        gpu_nodes=gpu_nodes,
        idle_seconds=idle_seconds,
    )
    labels = config["available_node_types"][FAKE_HEAD_NODE_TYPE]["labels"]
    simulation = {
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID,
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "PYTHONPATH": str(ROOT),  # for the provider
    }
    with tempfile.NamedTemporaryFile("w", prefix="feeds-", suffix=".json") as file:
        json.dump(config, file)
        file.flush()
        flags = [
            "--num-cpus=0",
            f"--labels={','.join(map('='.join, labels.items()))}",
            f"--autoscaling-config={file.name}",
        ]
        with head(flags, port=port, gcs_port=gcs_port, env={**simulation, **(env or {})}) as ready:
            yield ready


@contextlib.contextmanager
def head(
    flags: list[str], *, port: int = 0, gcs_port: int = 0, env: Mapping[str, str] | None = None
) -> Iterator[Head]:
    """A Ray head on loopback that takes jobs. Leaving ends it and all it started, and no more."""
    port, gcs_port, metrics_port = _free_port(port), gcs_port or _free_port(), _free_port()
    # A head that is ended leaves its address behind, so it gets a folder of its own. The name is
    # short because the paths of sockets have a limit.
    folder = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))
    environment = {
        **os.environ,
        "RAY_ADDRESS": f"{LOOPBACK}:{gcs_port}",  # or its workers look for any Ray on the machine
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]),
        "RAY_TMPDIR": str(folder),
        "RAY_AUTH_MODE": "token",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",  # many nodes share few cores
        "RAY_health_check_timeout_ms": "30000",
        "RAY_worker_register_timeout_seconds": "300",
        **(env or {}),
    }
    command = [
        *RAY,
        *("start", "--head", "--block", "--num-gpus=0", "--include-dashboard=true"),
        f"--node-ip-address={LOOPBACK}",
        f"--port={gcs_port}",
        f"--dashboard-host={LOOPBACK}",
        f"--dashboard-port={port}",
        f"--metrics-export-port={metrics_port}",
        f"--object-store-memory={OBJECT_STORE_BYTES}",
        *("--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"),
        *flags,
    ]
    with (folder / "head.log").open("wb") as log:
        process = subprocess.Popen(
            command,
            env=environment | {"PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        _wait_until_started(process, folder / "head.log")
        addresses = f"http://{LOOPBACK}:{port}", f"{LOOPBACK}:{gcs_port}"
        yield Head(*addresses, metrics_port, folder, process)
    finally:
        _end(process)
        shutil.rmtree(folder, ignore_errors=True)


def _wait_until_started(process: "subprocess.Popen[bytes]", log: Path) -> None:
    deadline = time.monotonic() + START_TIMEOUT_S
    while "Ray runtime started" not in (said := log.read_text(errors="replace")):
        if process.poll() is not None or time.monotonic() > deadline:
            raise StartError(f"The Ray head did not start:\n{said}")
        time.sleep(0.1)


def _end(process: "subprocess.Popen[bytes]") -> None:
    """Ends the head's process group, and its descendants that have groups of their own."""
    started = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    for child in started:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    process.wait()


def _free_port(wanted: int = 0) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((LOOPBACK, wanted))
        except (OSError, OverflowError) as error:
            raise StartError(
                f"Port {wanted} cannot be used ({error}). Give another --port."
            ) from None
        return int(probe.getsockname()[1])


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def main() -> None:
    flags = argparse.ArgumentParser(prog="scripts/local-cluster", description=__doc__)
    flags.add_argument("--data-nodes", type=_count, default=2, help="at most (%(default)s)")
    flags.add_argument("--gpu-nodes", type=_count, default=2, help="at most (%(default)s)")
    flags.add_argument("--idle-seconds", type=_count, default=30, help="of a node (%(default)s)")
    flags.add_argument("--port", type=_count, default=8265, help="for jobs (%(default)s)")
    args = flags.parse_args()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    # Makes ~/.ray/auth_token unless there is a token. scripts/submit finds it there.
    subprocess.run([*RAY, "get-auth-token", "--generate"], stdout=subprocess.DEVNULL, check=True)
    try:
        with autoscaling_cluster(**vars(args)) as running:
            print(
                f"The cluster is up, with no workers yet. Ctrl-C ends it. In another terminal:\n"
                f"  scripts/submit --address {running.jobs_address} tabular --gpu --workers 1:2 "
                '--storage "$PWD/runs"',
                flush=True,
            )
            running.process.wait()
            sys.exit(f"The Ray head ended:\n{(running.folder / 'head.log').read_text()}")
    except StartError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        print("The cluster has ended.")


if __name__ == "__main__":
    main()
