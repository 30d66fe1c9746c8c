"""Any value as a one-row table, which Ray Data passes on whole and without copying its arrays.

These pickles go between the processes of one job. None is ever stored or read from a file.
"""

import pickle
from typing import Any

import numpy as np
import pyarrow as pa
from ray import cloudpickle

from feeds.columns.text import binary_array

MIN_SHARED_BYTES = 32 << 10


def pack(value: object) -> pa.Table:
    shared: list[memoryview] = []

    def is_inline(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes < MIN_SHARED_BYTES:
            return True
        shared.append(raw)
        return False

    head = cloudpickle.dumps(value, protocol=5, buffer_callback=is_inline)
    return pa.table({str(n): _one_cell(data) for n, data in enumerate([head, *shared])})


def unpack(block: pa.Table) -> Any:
    """Its arrays are read-only views of the block."""
    head, *shared = (_cell(column.chunk(0)) for column in block.columns)
    return pickle.loads(head, buffers=shared)


def _one_cell(data: bytes | memoryview) -> pa.Array:
    return binary_array(data, np.array([0, len(data)]))


def _cell(column: pa.Array) -> memoryview:
    _, offsets, data = column.buffers()  # indexing the array would copy the cell
    start, stop = np.frombuffer(offsets, np.int64)[column.offset :][:2].tolist()
    return memoryview(data).toreadonly()[start:stop]
