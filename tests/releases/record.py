"""How tests/samples/epochs-v1 was made, with commit 03d67d3 on the path. It is never made again.

Usage: python -m tests.releases.record
"""

import json
from itertools import islice

import numpy as np

from tests import tiledb_arrays
from tests.reading import write_parts
from tests.releases.recipes import RANKS, RECORD, SAMPLES, digests_after, recipes


def write_data():
    rng, ids = np.random.default_rng(0), np.arange(1500)
    columns = {
        "id": ids,
        "user": ids // 140,
        "x": rng.standard_normal(1500).astype(np.float32),
        "tokens": [rng.integers(1, 99, n).tolist() for n in rng.integers(0, 9, 1500)],
        "text": [" ".join(f"w{w}" for w in rng.integers(0, 12, 1 + n % 4)) for n in ids],
    }
    parts = {n: [c[start : start + 300] for start in ids[::300]] for n, c in columns.items()}
    write_parts(SAMPLES / "table", 50, **parts)
    tiledb_arrays.dense(SAMPLES / "dense", tile=8, image=rng.integers(0, 9, (200, 5, 4), np.int8))
    cells = rng.integers(1, 9, (200, 12), np.int8) * (rng.random((200, 12)) < 0.3)
    cells[-1, -1] = 1
    tiledb_arrays.matrix(SAMPLES / "sparse", cells)
    dims = [tiledb_arrays.dim(name, 0, 63, 16) for name in "yx"]
    raster = tiledb_arrays.create(SAMPLES / "raster", dims, {"height": np.int16})
    tiledb_arrays.write(raster, np.s_[:, :], np.arange(64 * 64, dtype=np.int16).reshape(64, 64))


def states_of(feed):
    """At the start; within the second epoch; and there with sections and short calls."""
    with feed.loader(local=True) as loader:
        start = loader.state_dict()
        steps = sum(1 for _ in loader)
        list(islice(loader, steps * 3 // 5))
        states = [start, loader.state_dict()]
        if len(start["layout"]) == 3:  # what a huge chunk of wide rows would give
            loader.load_state_dict(start | {"layout": [start["layout"][0], 130, 24]})
            list(islice(loader, steps // 3))
            states.append(loader.state_dict())
    return states


def main():
    write_data()
    lines = []
    for name, feed in recipes().items():
        found = [
            {"state": s, "digests": [digests_after(feed, s, n, local=True) for n in RANKS]}
            for s in states_of(feed)
        ]
        lines.append(f"{json.dumps(name)}: {json.dumps(found)}")
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
