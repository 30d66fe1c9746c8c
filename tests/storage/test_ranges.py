from concurrent.futures import Future
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from feeds.storage.ranges import blocks, coalesced
from feeds.storage.remote_file import RemoteFile

DATA = bytes(range(256))


def test_near_ranges_are_joined_up_to_a_size():
    assert coalesced([(12, 20), (0, 10), (30, 40), (50, 50)], gap=2) == [(0, 20), (30, 40)]
    assert coalesced([(0, 10), (10, 20), (20, 30)], gap=0, most=20) == [(0, 20), (20, 30)]


def test_blocks_are_about_equal():
    assert blocks((10, 20), 4) == [(10, 13), (13, 16), (16, 20)]
    assert blocks((10, 10), 4) == []


@given(st.sets(st.integers(0, 256)), st.booleans(), st.data())
def test_a_remote_file_gives_the_files_bytes_whatever_was_planned(cuts, streamed, data):
    def fetch(ranges):
        future = Future()
        future.set_result([DATA[start:stop] for start, stop in ranges])
        return future

    planned = [one for one in pairwise(sorted(cuts)) if data.draw(st.booleans())]
    file = RemoteFile(len(DATA), [planned[:3], planned[3:]], fetch, streamed=streamed).source()
    for start, size in data.draw(st.lists(st.tuples(st.integers(0, 256), st.integers(0, 99)))):
        assert file.read_at(size, start) == DATA[start : start + size]
