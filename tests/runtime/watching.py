"""What a local Ray holds at the moment."""

import re
import time
from pathlib import Path

import ray
from ray._private.internal_api import get_memory_info_reply, get_state_from_address

MB = 1 << 20


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return condition()


def store():
    address = ray.get_runtime_context().gcs_address
    return get_memory_info_reply(get_state_from_address(address)).store_stats


def unreclaimable_bytes():
    """What the store holds and could not evict. Only the raylet's periodic report tells that.

    A block that was being written when its owner ended stays until its room is needed.
    """
    path = Path(ray._private.worker.global_worker.node.get_logs_dir_path()) / "raylet.out"
    with path.open("rb") as log:
        log.seek(0, 2)
        text = b""
        while not (report := re.search(rb"- bytes in use: (\d+)\n", text)):
            time.sleep(0.1)
            text += log.read()
    return int(report[1])


def dealers():
    return [a for a in ray.util.list_named_actors(all_namespaces=True) if a["namespace"] == "feeds"]
