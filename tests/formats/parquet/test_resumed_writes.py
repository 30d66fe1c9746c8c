"""write_parquet(resume=True)."""

import numpy as np
import pytest

import feeds
from feeds import RecipeError
from feeds.storage.local import LocalStore
from tests.parquet_files import stored

ROWS = 8192
seen = []


class Killed(BaseException):
    """Nothing handles it, so the folder stays as a killed process would leave it."""


def double(columns):
    seen.append(len(columns["id"]))
    return {"id": columns["id"], "twice": 2 * columns["id"]}


def doubled(rows=ROWS, **options):
    feed = feeds.from_columns({"id": np.arange(rows)}).shuffle(seed=1)
    return feed.map(double, batch_size=512, schema={"id": "int64", "twice": "int64"}, **options)


def killed(feed, folder, changes, **options):
    """Writes until the storage has been changed so many times. False if that was enough."""
    left = iter(range(changes))

    def counted(method):
        def call(*arguments, **more):
            if next(left, None) is None:
                raise Killed
            return method(*arguments, **more)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("write", "delete"):
            patch.setattr(LocalStore, name, counted(getattr(LocalStore, name)))
        try:
            feed.write_parquet(folder, local=True, **options)
        except Killed:
            return True
    return False


def contents(folder):
    names = sorted(path.name[:14] for path in folder.iterdir())
    return stored(feeds.read_parquet(folder)), names


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    doubled().write_parquet(folder := tmp_path_factory.mktemp("unbroken"), local=True)
    return contents(folder)


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_killed_write_goes_on_and_redoes_one_part(tmp_path, unbroken, overwrite):
    last = 2 * (len(unbroken[1]) - 1) + 4  # each part has a receipt
    middle = np.random.default_rng(0).integers(3, last - 2, 2).tolist()
    assert last > 20
    for changes in [1, *middle, last - 2, last - 1]:
        folder = tmp_path / str(changes)
        if overwrite:
            doubled(10).write_parquet(folder, local=True)
        seen.clear()
        assert killed(doubled(), folder, changes, overwrite=overwrite)
        doubled().write_parquet(folder, resume=True, overwrite=overwrite, local=True)
        assert contents(folder) == unbroken
        assert sum(seen) <= ROWS + 1024


@pytest.mark.parametrize(
    "other", [doubled(version=2), doubled(ROWS + 1), doubled().cast({"twice": "int32"})]
)
def test_another_recipe_is_never_mixed_in(tmp_path, other):
    assert killed(doubled(), tmp_path, 12)
    with pytest.raises(RecipeError, match=r"interrupted write of another recipe.*overwrite=True"):
        other.write_parquet(tmp_path, resume=True, local=True)
    seen.clear()
    other.write_parquet(tmp_path, resume=True, overwrite=True, local=True)
    assert sum(seen) >= ROWS
    with pytest.raises(RecipeError, match="already holds"):
        doubled().write_parquet(tmp_path, resume=True, local=True)


def test_a_part_that_was_lost_or_cut_is_written_again(tmp_path, unbroken):
    assert killed(doubled(), tmp_path, 12)
    lost, cut, *_ = sorted(tmp_path.glob("part-*"))
    lost.unlink()
    cut.write_bytes(b"PAR1")
    doubled().write_parquet(tmp_path, resume=True, local=True)
    assert contents(tmp_path) == unbroken
