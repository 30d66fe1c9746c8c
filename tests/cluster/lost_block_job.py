"""A head and one data node, which dies while it holds a block that a rank has yet to fetch."""

import json
import time
import warnings

import numpy as np
import ray
from ray.cluster_utils import Cluster

import feeds

TIMEOUT_S = 20


def node(role, cpus):
    return {"num_cpus": cpus, "labels": {"feeds/role": role}, "object_store_memory": 2**29}


cluster = Cluster(True, head_node_args=node("head", 0) | {"include_dashboard": False})
try:
    data = cluster.add_node(**node("data", 2))
    ray.init(address=cluster.address)
    feed = feeds.from_columns({"id": np.arange(2_000_000)}).batch(3)
    early, late = feed.shards(2, ranks_per_node=1, prefetch=1, timeout=TIMEOUT_S)
    with early, late, warnings.catch_warnings(record=True) as caught:
        found = {"early": next(iter(early))["id"].tolist()}
        cluster.remove_node(data, allow_graceful=False)
        began = time.monotonic()
        try:
            next(iter(late))
        except feeds.FeedError as error:
            found |= {"error": str(error), "waited": time.monotonic() - began}
        found["warnings"] = [str(one.message) for one in caught]
        cluster.add_node(**node("data", 2))
        found["late"] = next(iter(late))["id"].tolist()
    print("FOUND", json.dumps(found))
finally:
    ray.shutdown()
    cluster.shutdown()
