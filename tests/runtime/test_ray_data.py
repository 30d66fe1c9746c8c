"""What feeds/runtime/ray/ray_data.py assumes of Ray Data."""

import itertools
import queue
import time

import numpy as np
import pytest
import ray

from feeds.runtime.ray import ray_data
from feeds.runtime.ray.execution import Execution
from feeds.runtime.ray.packing import pack, unpack


def test_packing_copies_no_large_array():
    large, small = np.arange(100_000), np.arange(3)
    value = unpack(pack({"large": large, "small": small}))
    assert np.shares_memory(value["large"], large)
    assert not value["large"].flags.writeable
    assert value["small"].tolist() == [0, 1, 2]


def test_yields_stay_apart_and_in_order_across_runs(ray_cluster):
    def work(item):
        time.sleep(0.2 * (item == 0))
        yield from ((item, part, np.zeros(part * 50_000)) for part in range(item % 4))

    outputs = queue.SimpleQueue()
    execution = Execution(work, iter(range(20)), {}, outputs.put)
    seen = []
    execution.allow(3)
    while (output := outputs.get(timeout=60)) is not None:
        value = unpack(ray.get(output.ref))
        seen.append((output.ticket, value[:2]))
        execution.allow(output.ticket + 4)
    assert seen == [(item, (item, part)) for item in range(20) for part in range(item % 4)]


def test_without_order_no_task_waits_for_one_of_its_own_or_an_earlier_run(ray_cluster, tmp_path):
    def work(item):
        while item == 0 and not (tmp_path / "go").exists():
            time.sleep(0.05)
        yield from ((item, part) for part in range(3))

    outputs = queue.SimpleQueue()
    execution = Execution(work, iter(range(12)), {}, outputs.put, is_ordered=False)
    seen = []
    for allowed, count in [(8, 21), (13, 12), (13, 3)]:  # the first run has eight items
        execution.allow(allowed)
        if count == 3:
            (tmp_path / "go").touch()
        for output in (outputs.get(timeout=60) for _ in range(count)):
            seen.append((output.ticket, *unpack(ray.get(output.ref))))
    assert outputs.get(timeout=60) is None
    by_task = sorted(seen, key=lambda one: one[0])
    assert by_task == [(item, item, part) for item in range(12) for part in range(3)]


def test_ray_data_never_makes_blocks_again_under_other_task_numbers(ray_cluster, monkeypatch):
    if not hasattr(ray_data.streaming_executor, "LineageTracker"):
        pytest.skip("Ray Data 2.60 makes no block again itself")
    monkeypatch.setattr(ray.data.DataContext, "enable_ray_data_reconstruction", True)
    outputs = queue.SimpleQueue()
    work = lambda item: iter([item])  # noqa: E731
    execution = Execution(work, itertools.count(), {}, outputs.put, is_ordered=False)
    execution.allow(1)
    assert outputs.get(timeout=60).ticket == 0
    assert {op._lineage_tracker for op in execution._executors[0]._topology} == {None}
    execution.close()


def test_only_allowed_tasks_start(ray_cluster):
    outputs = queue.SimpleQueue()
    execution = Execution(lambda item: iter([item]), itertools.count(), {}, outputs.put)
    execution.allow(2)
    assert [outputs.get(timeout=60).ticket for _ in range(2)] == [0, 1]
    with pytest.raises(queue.Empty):
        outputs.get(timeout=1)
    execution.allow(3)
    assert outputs.get(timeout=60).ticket == 2
    execution.close()


def test_outputs_that_are_not_urgent_still_come_and_tasks_still_start(ray_cluster):
    outputs = queue.SimpleQueue()
    execution = Execution(lambda item: iter([item]), iter(range(10)), {}, outputs.put)
    execution.set_urgent(False)
    for allowed in (1, 8, 11):  # the first run has eight items, and the second no more to start
        execution.allow(allowed)
        assert outputs.get(timeout=60).ticket < allowed
    assert [outputs.get(timeout=60).ticket for _ in range(7)] == list(range(3, 10))
    assert outputs.get(timeout=60) is None


def test_a_planning_error_comes_after_the_items_before_it(ray_cluster):
    def items():
        yield 0
        raise KeyError("no more")

    outputs = queue.SimpleQueue()
    Execution(lambda item: iter([item]), items(), {}, outputs.put).allow(5)
    assert outputs.get(timeout=60).ticket == 0
    assert isinstance(outputs.get(timeout=60), KeyError)


def test_runs_make_no_resource_requests_but_other_datasets_do(ray_cluster):
    outputs = queue.SimpleQueue()
    execution = Execution(lambda item: iter([item]), itertools.count(), {}, outputs.put)
    execution.allow(1)
    outputs.get(timeout=60)
    assert type(execution._executors[0]._cluster_autoscaler).__name__ == "_NoRequests"
    execution.close()
    _, _, executor = ray.data.range(1)._execute_to_iterator()
    assert type(executor._cluster_autoscaler).__name__ == "RateBasedClusterAutoscaler"


def test_an_address_fetches_an_object_but_does_not_keep_it(ray_cluster):
    @ray.remote(num_cpus=0)
    class Owner:
        def make(self):
            self.refs = [ray.put(bytes([n]) * 2**20) for n in range(2)]
            return [ray_data.address_of(ref) for ref in self.refs]

        def drop(self):
            self.refs = []

    owner = Owner.remote()
    early, late = map(ray_data.ref_at, ray.get(owner.make.remote()))
    assert ray.get(early) == bytes(2**20)
    ray.get(owner.drop.remote())
    deadline = time.monotonic() + 30
    with pytest.raises(ray.exceptions.ObjectLostError):  # noqa: PT012
        while time.monotonic() < deadline:  # Ray frees it in the background
            assert ray.wait([late], timeout=20)[0]
            assert ray.get(late) == b"\1" * 2**20
            time.sleep(0.2)
