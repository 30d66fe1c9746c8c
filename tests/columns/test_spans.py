import numpy as np
import pyarrow as pa
import pytest

from feeds.columns.spans import gather_spans


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float16", "float32", "int64", "M8[us]"])
@pytest.mark.parametrize("shape", [(5000,), (5000, 3), (5000, 2, 4)])
@pytest.mark.parametrize(("size", "count"), [(1, 7), (3, 50), (600, 2000), (5000, 300)])
def test_gathered_spans_equal_plain_slices(dtype, shape, size, count):
    random = np.random.default_rng(0)
    cells = random.integers(0, 3 if dtype == "bool" else 250, shape).astype(dtype)
    cells.flags.writeable = False  # as in the object store
    starts = random.integers(0, len(cells) - size + 1, count)
    starts[:2] = len(cells) - size, 0
    gathered = gather_spans(cells, size, starts)
    assert gathered.dtype == cells.dtype
    assert gathered.tobytes() == b"".join(cells[at : at + size].tobytes() for at in starts)
    assert gathered.flags.writeable
    assert not np.shares_memory(gathered, cells)


def test_a_large_gather_is_in_arrows_pool():
    cells = np.arange(1000)
    gathered = gather_spans(cells, 500, np.arange(500))
    assert isinstance(gathered.base, pa.Buffer)


@pytest.mark.parametrize("start", [-1, 501])
def test_a_large_gather_reads_nothing_outside_its_cells(start):
    with pytest.raises(IndexError, match="outside"):
        gather_spans(np.arange(1000), 500, np.full(500, start))
