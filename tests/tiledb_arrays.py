"""Small TileDB arrays for tests, written with plain TileDB-Py."""

import json

import numpy as np
import tiledb

from tests.reading import batches, local_ranks, steps


def dim(name, first, last, tile=4, dtype=np.int64):
    return tiledb.Dim(name, (first, last), tile=tile, dtype=dtype)


def create(path, dims, attrs, **options):
    """`attrs` is `{name: dtype}`, or a list of `tiledb.Attr`."""
    if isinstance(attrs, dict):
        attrs = [tiledb.Attr(name, dtype) for name, dtype in attrs.items()]
    schema = tiledb.ArraySchema(domain=tiledb.Domain(*dims), attrs=attrs, **options)
    tiledb.Array.create(str(path), schema)
    return str(path)


def write(uri, where, values, timestamp=None):
    with tiledb.open(uri, "w", timestamp=timestamp) as array:
        array[where] = values


def write_box(uri, box, values, timestamp=None):
    """Writes between inclusive coordinates, which slices cannot give below zero."""
    with tiledb.open(uri, "w", timestamp=timestamp) as array:
        subarray = tiledb.Subarray(array)
        for axis, bounds in enumerate(box):
            subarray.add_dim_range(axis, bounds)
        array.write_subarray(subarray, values)


def dense(path, first=0, tile=4, **columns):
    """An array with an attribute for each of the equally shaped `columns`, and the dimension id."""
    shape = next(iter(columns.values())).shape
    dims = [dim(f"d{axis}", first, first + size - 1, size) for axis, size in enumerate(shape)]
    dims[0] = dim("id", first, first + shape[0] + 99, tile)
    uri = create(path, dims, {name: values.dtype for name, values in columns.items()})
    write_box(uri, [(first, first + size - 1) for size in shape], columns)
    return uri


def matrix(path, values, **options):
    """The cells of `values` that are not zero, in a far larger domain."""
    dims = [dim("id", 0, 10**6), *(dim(f"d{axis}", 0, 10**6) for axis in range(1, values.ndim))]
    uri = create(path, dims, {"x": values.dtype}, sparse=True, capacity=8, **options)
    write(uri, np.nonzero(values), values[np.nonzero(values)])
    return uri


def table(path, ids, dimension=None, duplicates=False, **columns):
    dims = [dim("id", -(10**6), 10**6) if dimension is None else dimension]
    attrs = {name: values.dtype for name, values in columns.items()}
    uri = create(path, dims, attrs, sparse=True, capacity=4, allows_duplicates=duplicates)
    write(uri, ids, columns)
    return uri


def consolidate(uri, settings=None):
    tiledb.consolidate(uri, config=tiledb.Config({"sm.mem.total_budget": 2**24} | (settings or {})))


def objects(*rows):
    return np.fromiter(rows, object, len(rows))


def columns(feed, **options):
    """One epoch as `{column: nested lists}`, read without Ray."""
    with feed.batch(64).loader(local=True, **options) as loader:
        found = batches(loader)
    return {name: [row for batch in found for row in batch[name]] for name in found[0]}


def manifest(feed):
    return feed._recipe.source.manifest


def checksum(feed):
    return feed._recipe.source.checksum([0])


def remarks(feed):
    return " ".join(feed._recipe.source.remarks())


def rest_on_other_ranks(feed, column, size):
    """The second epoch's steps after its first: on one rank, and resumed from there on two."""
    feed = feed.batch(global_size=size, tail="drop")
    with feed.loader(local=True) as loader:
        loader.set_epoch(1)
        next(iter(loader))
        state = json.loads(json.dumps(loader.state_dict()))
        expected = [sorted(batch[column]) for batch in batches(loader)]
    assert expected
    loaders = local_ranks(feed, 2)
    for loader in loaders:
        loader.load_state_dict(state)
    return expected, [sorted(one + other) for one, other in steps(loaders, column)]
