import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from feeds.core.once import once


class Thing:
    def __init__(self, find):
        self.find = find

    @once
    def value(self):
        return self.find()


def test_threads_share_the_work_of_one_instance():
    calls = []
    thing = Thing(lambda: calls.append(threading.Event().wait(0.05)) or object())
    with ThreadPoolExecutor(4) as threads:
        found = set(threads.map(lambda _: thing.value, range(4)))
    assert len(found) == len(calls) == 1


def test_instances_do_not_wait_for_each_other():
    both = threading.Barrier(2, timeout=30)
    with ThreadPoolExecutor(2) as threads:
        assert set(threads.map(lambda _: Thing(both.wait).value, range(2))) == {0, 1}


def test_a_failure_leaves_it_picklable_and_is_not_kept():
    thing = Thing([].pop)
    with pytest.raises(IndexError):
        _ = thing.value
    copy = pickle.loads(pickle.dumps(thing))
    copy.find = int
    assert copy.value == pickle.loads(pickle.dumps(copy)).value == 0
