"""The bounds of one read, without its tasks."""

import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np

import feeds
from feeds.runtime.ray import cluster, stream
from feeds.tasks.slabs import Key

MB = 1 << 20


def test_more_is_kept_for_slow_ranks_once_data_nodes_have_joined(monkeypatch):
    offers = [cluster.Capacity(has_data_nodes=True, slots=0, object_store_bytes=0)]
    monkeypatch.setattr(cluster, "capacity", lambda needs: offers[-1])
    monkeypatch.setattr(stream, "CAPACITY_LIFETIME_S", -1)
    monkeypatch.setattr(stream, "Execution", Mock())
    monkeypatch.setattr(stream, "ray", Mock())
    feed = feeds.from_columns({"id": np.arange(10)}).batch(2)
    order = feed.shards(2, local=True, pools_ahead=2, prefetch_bytes=80 * MB)[0]._order
    program = Mock(needs=SimpleNamespace(nbytes=MB, resources={}))

    async def start():
        return stream.Stream(0, program, Mock(), Key(0, 0, 0), order)

    read = asyncio.run(start())
    for store, kept in [(0, 64), (400, 100), (8000, 64 + 2 * (80 + 10))]:
        offers.append(cluster.Capacity(has_data_nodes=True, slots=4, object_store_bytes=store * MB))
        assert read.bytes_behind == kept * MB
