import os

import pytest

from feeds.formats.tiledb.address import Address

pytestmark = pytest.mark.skipif(not hasattr(os, "SCHED_BATCH"), reason="needs Linux")


def threads():
    return set(map(int, os.listdir("/proc/self/task")))


def test_only_tiledbs_own_threads_give_way(tmp_path):
    before, own = threads(), os.sched_getscheduler(0)
    Address.of(tmp_path, {"sm.io_concurrency_level": 3, "sm.compute_concurrency_level": 2}, "test")
    policies = [os.sched_getscheduler(thread) for thread in threads() - before]
    assert policies.count(os.SCHED_BATCH) >= 5
    assert os.sched_getscheduler(0) == own
