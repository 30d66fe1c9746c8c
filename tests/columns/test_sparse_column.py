import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from feeds.columns.base import Dense, Permutation
from feeds.columns.rows import permute
from feeds.columns.sparse import Sparse
from feeds.loader.devices import Accelerator
from feeds.order.arrays import offsets_of


def sparse(values, cell_axes=0):
    shape = values.shape[1 : values.ndim - cell_axes]
    flat = values.reshape(len(values), -1, *values.shape[values.ndim - cell_axes :])
    stored = flat.reshape(*flat.shape[:2], -1).any(axis=2)
    return Sparse.of(offsets_of(stored.sum(1)), np.nonzero(stored)[1], Dense(flat[stored]), shape)


@given(
    st.integers(0, 99),
    st.sampled_from([((7,), 0), ((2, 3), 0), ((4, 2), 1)]),
    st.sampled_from(["bool", "uint16", "float32", "int64"]),
    st.slices(12).filter(lambda part: (part.step or 1) > 0),
)
def test_every_route_gives_the_dense_rows(seed, layout, dtype, part):
    rng = np.random.default_rng(seed)
    values = rng.integers(-seed // 4, 5, (12, *layout[0])).clip(0).astype(dtype)
    order = Permutation(rng.permutation(12))
    halves = [sparse(half, layout[1]) for half in (values[:5], values[5:])]
    taken, expected = permute(halves, order).take(part), values[order.sources][part]
    for column in (taken, taken.compact()):
        assert isinstance(column, Sparse)
        assert np.array_equal(column.array(copy=True), expected)
        on_device = column.on_device(Accelerator(torch.device("cpu"))).numpy()
        assert on_device.dtype == expected.dtype
        assert np.array_equal(on_device, expected)
        places, cells = column.coordinates()
        rebuilt = np.zeros_like(expected)
        rebuilt[tuple(places)] = cells
        assert np.array_equal(rebuilt, expected)


def test_it_travels_small():
    column = sparse(np.eye(1000, dtype=np.float32))
    assert (column.nbytes, column.expanded_bytes) == (22_000, 4_000_000)
