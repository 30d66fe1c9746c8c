"""Makes the object store give a window's memory to the next window.

A raylet deletes freed objects once a second, or as soon as a hundred have gathered. A quick feed
fills a second's worth of fresh pages meanwhile, and the store never gives a page back. An object
that a rank still reads is deleted as soon as the rank lets it go.
"""

import ray

from feeds.runtime.ray import cluster

BATCH_OBJECTS = 100  # Ray's free_objects_batch_size
MIN_WINDOW_BYTES = 512 << 20  # a batch costs Ray some 80 ms
MIN_BYTES_PER_S = 256 << 20


def is_worth_hurrying(window_bytes: int, seconds: float) -> bool:
    return window_bytes >= max(MIN_WINDOW_BYTES, MIN_BYTES_PER_S * seconds)


def hurry_deletion() -> None:
    """It reaches only this node's raylet, which on a cluster holds no blocks."""
    if len(cluster.live_nodes()) == 1:
        for _ in range(BATCH_OBJECTS):
            ray.put(b"")
