"""Without Ray, a rank of a process group calls a function on little more than its own rows."""

from feeds.loader import ranks
from tests.loader.test_steps import ids
from tests.reading import batches, local_ranks

ROWS, RANKS = 8192, 4


def as_rank(rank, feed, monkeypatch):
    peers = ranks.Peers(rank=rank, ranks=RANKS, per_node=RANKS, run="test")
    monkeypatch.setattr(ranks, "find_peers", lambda group: peers)
    with feed.dataloader(local=True) as loader:
        return batches(loader)


def test_map_runs_on_the_ranks_share(monkeypatch):
    seen = set()

    def costly(columns):
        seen.update(columns["id"].tolist())
        return columns | {"twice": 2 * columns["id"]}

    # Later epochs have the same rows for each rank, so reading ahead adds none.
    feed = ids(ROWS).map(costly).batch(16)
    shuffled = ids(ROWS).shuffle(window=1000).map(costly).batch(16)
    own = as_rank(1, feed, monkeypatch)
    # Each of the 16 windows also tries the function on its first 16 rows.
    assert ROWS // RANKS <= len(seen) <= 16 * 16 + ROWS / RANKS
    assert own == batches(local_ranks(feed, RANKS)[1])
    assert as_rank(1, shuffled, monkeypatch) == batches(local_ranks(shuffled, RANKS)[1])


def test_random_map_runs_on_the_slices_that_the_rank_has_rows_of(monkeypatch):
    seen, size = set(), 512

    def jitter(columns, rng):
        seen.update(columns["id"].tolist())
        return {"drawn": columns["id"] * 1000 + rng.integers(1000, size=len(columns["id"]))}

    feed = ids(ROWS).random_map(jitter).batch(size)
    each = [as_rank(0, feed, monkeypatch)]
    assert len(seen) <= 0.3 * ROWS
    each += [as_rank(rank, feed, monkeypatch) for rank in range(1, RANKS)]
    together = [sorted(n for own in step for n in own["drawn"]) for step in zip(*each, strict=True)]
    alone = ids(ROWS).random_map(jitter).batch(size * RANKS).loader(local=True, distributed=False)
    assert together == [batch["drawn"] for batch in batches(alone)]
