import weakref

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feeds
from feeds.columns import compiled, scattering
from feeds.columns.base import Dense, Permutation
from feeds.columns.derived import widened
from feeds.columns.nullable import Nullable
from feeds.columns.rows import Rows, concat_rows, permute_rows
from feeds.columns.scattering import permute_as_they_come
from feeds.columns.stacked import Stacked
from feeds.columns.text import Text
from feeds.stages import shuffle

KINDS = {
    "dense": lambda ids: Dense(np.stack([ids, -ids], 1)),
    "strided": lambda ids: Dense(np.stack([ids, -ids]).T),
    "stacked": lambda ids: Stacked((ids, -ids)),
    "widened": lambda ids: widened(Stacked((ids.astype("i2"), -ids.astype("i2"))), "int64"),
    "wider": lambda ids: widened(Dense(np.stack([ids, -ids], 1).astype("i4")), "int64"),
    "nullable": lambda ids: Nullable(np.stack([ids, -ids], 1), np.zeros((len(ids), 2), bool)),
}


def piece(start, stop, kind):
    ids = np.arange(start, stop)
    text = Text(pa.array(ids).cast(pa.large_string()))
    columns = {"x": KINDS[kind](ids), "name": text, "at": Dense(ids, pa.timestamp("ms"))}
    return Rows(columns, len(ids), (f"from {start}",))


def plain(rows):
    values = {name: np.asarray(c.expand().values).tolist() for name, c in rows.columns.items()}
    return list(values.items()), rows.schema, rows["at"].field.logical, rows.origins


@given(
    st.lists(st.tuples(st.integers(1, 9), st.sampled_from(list(KINDS))), min_size=1, max_size=4),
    st.booleans(),
    st.sampled_from([0, 0, 0, -1, 2]),
)
def test_it_gives_the_permuted_rows_or_else_the_pieces(cuts, is_alike, miscount):
    ends = np.cumsum([size for size, _ in cuts]).tolist()
    kinds = [cuts[0][1] if is_alike else kind for _, kind in cuts]
    pieces = list(map(piece, [0, *ends], ends, kinds))
    order = Permutation(np.random.default_rng(0).permutation(ends[-1] + miscount))
    found = permute_as_they_come(iter(pieces), order)
    if isinstance(found, Rows):
        assert not miscount
        assert plain(found) == plain(expected := permute_rows(pieces, order))
        assert (type(found["x"]), found.nbytes) == (type(expected["x"]), expected.nbytes)
    else:
        assert miscount or not is_alike
        assert plain(concat_rows(found)) == plain(concat_rows(pieces))


@pytest.mark.parametrize("kind", KINDS)
def test_the_compiled_loop_gives_the_same(monkeypatch, kind):
    pytest.importorskip("numba")
    monkeypatch.setattr(scattering, "kernels_for", lambda rows, **_: compiled._loaded())
    pieces = [piece(0, 300, kind), piece(300, 1000, kind)]
    order = Permutation(np.random.default_rng(0).permutation(1000))
    assert plain(permute_as_they_come(iter(pieces), order)) == plain(permute_rows(pieces, order))


def test_a_piece_is_freed_before_the_next_is_made():
    earlier, alive = [], []

    def made(start):
        alive.append(sum(ref() is not None for ref in earlier))
        earlier.append(weakref.ref(ids := np.arange(start, start + 5)))
        return Rows({"x": Stacked((ids, ids)), "id": Dense(ids)}, 5)

    found = permute_as_they_come(map(made, (0, 5, 10)), Permutation(np.arange(15)[::-1]))
    assert found["id"].values.tolist() == list(range(14, -1, -1))
    assert alive == [0, 0, 0]


@pytest.mark.parametrize("is_filtered", [False, True])
def test_a_feed_uses_it_where_the_manifest_tells_the_rows(monkeypatch, is_filtered):
    counts = []

    def noting(pieces, order):
        counts.append(len(found := permute_as_they_come(pieces, order)))
        return found

    monkeypatch.setattr(shuffle, "permute_as_they_come", noting)
    feed = feeds.from_columns({"id": np.arange(100)})
    feed = feed.filter(lambda c: c["id"] >= 0) if is_filtered else feed
    batch = next(iter(feed.shuffle().batch(100).loader(local=True)))
    assert sorted(batch["id"].tolist()) == list(range(100))
    assert set(counts) == (set() if is_filtered else {100})
