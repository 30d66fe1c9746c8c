"""Reads a feed on four GPU nodes, and prints the bytes that each node's object store took in."""

import json
import sys

import ray
from ray._private.internal_api import node_stats

import feeds


def bytes_stored():
    here = ray.get_runtime_context().get_node_id()
    (node,) = (node for node in ray.nodes() if node["NodeID"] == here)
    stats = node_stats(node["NodeManagerAddress"], node["NodeManagerPort"], False)
    return stats.store_stats.cumulative_created_bytes


@ray.remote(num_gpus=1)
class Rank:
    def ready(self):
        return ray.get_runtime_context().get_node_id()

    def read(self, loader):
        before = bytes_stored()
        with loader:
            used = sum(column.nbytes for batch in loader for column in batch.values())
        return {"used": used, "pulled": bytes_stored() - before}


ray.init()
ranks = [Rank.remote() for _ in range(4)]
assert len(set(ray.get([rank.ready.remote() for rank in ranks]))) == 4
feed = feeds.read_parquet(sys.argv[1]).shuffle(window=40_000).batch(global_size=1024)
shards = feed.shards(4, prefetch=2, pools_ahead=2)
reads = [rank.read.remote(shard) for rank, shard in zip(ranks, shards, strict=True)]
print("FOUND", json.dumps(ray.get(reads)))
