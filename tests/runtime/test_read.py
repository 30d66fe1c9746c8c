"""The bounds of one read, without its tasks."""

import asyncio
from unittest.mock import Mock

import numpy as np
import pytest

import feeds
from feeds.planner.plan import Plan
from feeds.planner.runner import HERE, Needs
from feeds.runtime.ray import cluster, read, tickets
from feeds.runtime.ray.requests import Form
from feeds.tasks.rounds import Key
from tests.runtime.watching import MB


def test_more_is_kept_for_slow_ranks_once_data_nodes_have_joined(monkeypatch):
    offers = [cluster.Capacity(has_data_nodes=True, slots=0, object_store_bytes=0)]
    monkeypatch.setattr(cluster, "capacity", lambda needs: offers[-1])
    monkeypatch.setattr(read, "CAPACITY_LIFETIME_S", -1)
    monkeypatch.setattr(read, "Tickets", Mock())
    feed = feeds.from_columns({"id": np.arange(10)}).batch(2)
    delivery = feed.shards(2, local=True, pools_ahead=2, prefetch_bytes=80 * MB)[0]._delivery
    plan = Plan(feed._recipe, feed._recipe.default_layout(), HERE)

    async def start():
        return read.Read(0, plan, Form(plan.layout, delivery.seating, 1), delivery, 0, Key(0, 0))

    started = asyncio.run(start())
    for store, kept in [(0, 64), (400, 100), (8000, 64 + 2 * (80 + 10))]:
        offers.append(cluster.Capacity(has_data_nodes=True, slots=4, object_store_bytes=store * MB))
        assert started.bytes_behind == kept * MB


def test_a_task_gets_the_earliest_ticket_and_keeps_it_when_tried_again(monkeypatch):
    monkeypatch.setattr(tickets, "execute", Mock())
    monkeypatch.setattr(tickets, "ray", Mock())

    async def start():
        return tickets.Tickets((0, 0), None, Needs(), tickets.Changes(), pytest.fail, 0)

    run = asyncio.run(start())
    first, *_ = map(run.submit, "abc")
    assert [run.claim(task) for task in (2, 2, 0)] == ["a", "a", "b"]
    run.finish(first)
    assert [run.claim(task) for task in (2, 1)] == [None, "c"]


@pytest.mark.parametrize("pool_mib", [16, 64, 320, 512, 4096])
def test_some_tasks_wait_for_the_autoscaler_whatever_their_size(pool_mib):
    node = cluster.Capacity(has_data_nodes=True, slots=16, object_store_bytes=20_000 * MB)
    assert 16 < node.most_tasks_ahead(Needs(nbytes=pool_mib * MB)) <= 24
