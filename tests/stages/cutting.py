"""Tables cut into files and row groups at random, and the routes by which a batch is made."""

import contextlib
import tempfile
from itertools import pairwise
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from hypothesis import strategies as st

import feeds
from feeds.loader.batches import BatchMaker
from feeds.loader.devices import Accelerator
from tests.reading import batches

# Where files end, and the rows in a row group.
cuts = st.tuples(st.lists(st.integers(0, 40), max_size=5), st.integers(1, 12))
sequences = st.lists(st.lists(st.integers(0, 9), max_size=9), min_size=1, max_size=30)


@contextlib.contextmanager
def stored(table, cut):
    ends, row_group_size = cut
    bounds = sorted([0, *(min(end, len(table)) for end in ends), len(table)])
    with tempfile.TemporaryDirectory() as folder:
        for number, (start, stop) in enumerate(pairwise(bounds)):
            path = f"{folder}/part-{number}.parquet"
            pq.write_table(table[start:stop], path, row_group_size=row_group_size)
        yield feeds.read_parquet(folder)


def lists(rows, dtype="int32"):
    return pa.array(rows, pa.list_(pa.type_for_alias(dtype)))


def by_every_route(feed):
    """The batches, which must be equal when expanded in the task, the loader or on a device."""
    late = batches(feed.loader(local=True))
    assert batches(feed.loader(local=True, expand_late=False)) == late
    make = BatchMaker.__call__

    def on_device(maker, steps):
        return make(BatchMaker(Accelerator(torch.device("cpu")), None, maker.sparse), steps)

    with mock.patch.object(BatchMaker, "__call__", on_device):
        assert batches(feed.loader(local=True)) == late
    return late


def joined(made):
    """Batches as one dict of lists."""
    return {name: [row for batch in made for row in batch[name]] for name in made[0]}
