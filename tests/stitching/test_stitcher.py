import json
import os
import pickle
import re
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tiledb
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import feeds
from feeds import DataError, RecipeError, SlidingWindow, StateError, Stitcher
from feeds.stitching import result_array
from feeds.windows.canvas import Canvas
from tests.windows.plain import cases, numbered, read_raster, write_raster

BLENDS = st.sampled_from(["sum", "avg", "gaussian"])
WINDOW = SlidingWindow((4, 4), 2, edge="mirror")
X = numbered((7, 9), "float32")
PIECES, ORIGINS = np.stack(WINDOW.slice(X)), WINDOW.origins(X.shape)
SAMPLE = Path(__file__).parents[1] / "samples" / "stitch-1.tar.gz"


@pytest.fixture(params=["memory", "tiledb"])
def out(request, tmp_path):
    return tmp_path / "out" if request.param == "tiledb" else None


def values(result):
    return read_raster(result) if isinstance(result, str) else result


def noisy_pieces(window, shape):
    """Pieces that disagree where they overlap, and an order in which some come twice."""
    random = np.random.default_rng(0)
    pieces = [random.random(piece.shape, "float32") for piece in window.slice(np.empty(shape))]
    order = random.permutation(np.r_[: len(pieces), : len(pieces) : 3])
    return pieces, np.array_split(order, 3)


@given(case=cases(), blend=BLENDS)
def test_any_order_gives_what_unslice_does(case, blend):
    window, shape = case
    (pieces, order), origins = noisy_pieces(window, shape), window.origins(shape)
    stitcher = Stitcher(window, shape, blend=blend)
    for some in order:
        stitcher.add([pieces[at] for at in some], origins[some])
    expected = window.unslice(pieces, shape, blend=blend)
    np.testing.assert_allclose(stitcher.result(), expected, rtol=1e-5)


@settings(max_examples=40)
@given(case=cases(ranks=(1, 2, 3, 4)), blend=BLENDS)
def test_tiledb_gets_exactly_what_unslice_gives(tmp_path_factory, case, blend):
    window, shape = case
    (pieces, order), origins = noisy_pieces(window, shape), window.origins(shape)
    if not pieces:
        return
    out = tmp_path_factory.mktemp("stitch") / "out"
    for some in order:  # each batch from a process that has just started
        Stitcher(window, shape, blend=blend, out=out).add(
            [pieces[at] for at in some], origins[some]
        )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(result_array, "TILE_CELLS", 2)
        patch.setattr(result_array, "BLOCK_CELLS", max(np.prod(shape) // 3, 2))
        assert Stitcher(window, shape, blend=blend, out=out).result() == str(out)
    assert np.array_equal(read_raster(out), window.unslice(pieces, shape, blend=blend))
    assert [path.name for path in out.parent.iterdir()] == ["out"]


def test_a_missing_piece_is_named_and_may_still_come(out):
    stitcher = Stitcher(WINDOW, X.shape, out=out)
    with pytest.raises(DataError, match=r"lacks 12 of its 12 pieces, at \(0, 0\), .* and more"):
        stitcher.result()
    stitcher.add(np.delete(PIECES, 6, 0), np.delete(ORIGINS, 6, 0))
    with pytest.raises(DataError, match=r"lacks 1 of its 12 pieces, at \(2, 4\)\."):
        stitcher.result()
    assert stitcher.missing().tolist() == [[2, 4]]
    stitcher = pickle.loads(pickle.dumps(stitcher))
    stitcher.add(PIECES[6:7], [(2, 4)])
    assert np.array_equal(values(stitcher.result()), X)
    assert np.array_equal(values(stitcher.result()), X)


def test_wrong_pieces_are_refused_and_leave_no_trace(out):
    stitcher = Stitcher(WINDOW, X.shape, out=out)
    for origin in [(1, 0), (-2, 0), (6, 0)]:
        with pytest.raises(DataError, match=rf"no piece at \({origin[0]}, 0\)"):
            stitcher.add(PIECES[:1], [origin])
    with pytest.raises(DataError, match=r"shape \(3, 2\), not int64 of shape \(2, 2\)"):
        stitcher.add(PIECES[:3], ORIGINS[:2])
    with pytest.raises(DataError, match=r"has shape \(4, 3\), not \(4, 4\)"):
        stitcher.add(PIECES[..., :3].astype("int8"), ORIGINS)
    stitcher.add([], [])
    stitcher.add(PIECES[:5], ORIGINS[:5])
    with pytest.raises(feeds.FeedError, match="float64"):
        stitcher.add(PIECES[5:].astype("float64"), ORIGINS[5:])
    stitcher.add(PIECES[5:], ORIGINS[5:])
    assert np.array_equal(values(stitcher.result()), X)


@pytest.mark.parametrize("edge", ["partial", "nopad"])
def test_batches_of_a_loader_go_straight_in(out, edge):
    window, x = SlidingWindow((-1, 4, 4), 3, edge=edge), numbered((3, 9, 8), "uint8")
    feed = feeds.from_columns({"x": x[None]}).slide("x", window).shuffle().batch(4, tail="pad")
    stitcher = Stitcher(window, x.shape, out=out)
    for batch in feed.loader(local=True):
        stitcher.add([piece[:1] for piece in batch["x"]], batch["window_origin"])
    assert values(stitcher.result()).tolist() == x[:1].tolist()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_tensors_are_taken_without_their_graph(out, dtype):
    stitcher = Stitcher(WINDOW, X.shape, out=out)
    stitcher.add(torch.tensor(PIECES, dtype=dtype, requires_grad=True), torch.tensor(ORIGINS))
    result = values(stitcher.result())
    assert result.tolist() == X.tolist()
    assert out or (result.dtype, result.requires_grad) == (dtype, False)


def test_the_result_may_be_asked_for_after_inference_mode():
    stitcher = Stitcher(WINDOW, X.shape, blend="gaussian")
    with torch.inference_mode():
        stitcher.add(torch.tensor(PIECES), ORIGINS)
    torch.testing.assert_close(stitcher.result(), torch.tensor(X))


def test_a_second_creation_with_a_clock_that_is_ahead_does_no_harm(tmp_path):
    """On object storage, writers that start together may each store a schema."""
    for name, some in {"out": slice(0, 5), "other": slice(3, 9)}.items():
        Stitcher(WINDOW, X.shape, out=tmp_path / name).add(PIECES[some], ORIGINS[some])
    other, out = tmp_path / "other.pieces", tmp_path / "out.pieces"
    for path in other.glob("*/__[0-9]*"):
        is_schema = path.parent.name == "__schema"  # whose name the fragment holds
        name = path.name if is_schema else re.sub(r"^__\d+_\d+", f"__{2**50}_{2**50}", path.name)
        path.rename(out / path.parent.name / name)
    stitcher = Stitcher(WINDOW, X.shape, out=tmp_path / "out")
    stitcher.add(PIECES[9:], ORIGINS[9:])
    assert np.array_equal(read_raster(stitcher.result()), X)


def all_at_once(stitcher):
    """Six writers start together, and each adds a third of the pieces."""
    barrier = threading.Barrier(6)

    def add(rank):
        barrier.wait()
        stitcher().add(PIECES[rank % 3 :: 3], ORIGINS[rank % 3 :: 3])

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(add, range(6)))
    return stitcher().result()


def test_writers_may_start_at_once(out):
    shared = Stitcher(WINDOW, X.shape, blend="sum")
    result = all_at_once(lambda: Stitcher(WINDOW, X.shape, blend="sum", out=out) if out else shared)
    assert np.array_equal(values(result), WINDOW.unslice(PIECES, X.shape, blend="sum"))


def test_it_stitches_into_gcs_and_reads_from_there(gcs):
    out, config = f"{gcs.bucket()}/out", gcs.tiledb_config
    assert all_at_once(lambda: Stitcher(WINDOW, X.shape, out=out, config=config)) == out
    batch = feeds.read_tiledb_windows(out, WINDOW, config=config).batch(12).peek()
    assert np.array_equal(batch["data"], PIECES)
    assert not tiledb.VFS(ctx=tiledb.Ctx(config)).is_dir(f"{out}.pieces")


def test_a_write_that_was_cut_off_does_not_count(tmp_path):
    stitcher = Stitcher(WINDOW, X.shape, out=tmp_path / "out")
    stitcher.add(-PIECES, ORIGINS)
    (commit,) = (tmp_path / "out.pieces" / "__commits").iterdir()
    commit.unlink()
    assert len(stitcher.missing()) == 12
    stitcher.add(PIECES, ORIGINS)
    assert np.array_equal(read_raster(stitcher.result()), X)


def test_an_interrupted_result_is_not_read_and_can_be_repeated(tmp_path, monkeypatch):
    out, finish, calls = tmp_path / "out", Canvas.finish, iter([True, False])

    def fail_later(canvas):
        if not next(calls):
            raise KeyboardInterrupt
        return finish(canvas)

    Stitcher(WINDOW, X.shape, out=out).add(PIECES, ORIGINS)
    with monkeypatch.context() as patch:
        patch.setattr(result_array, "TILE_CELLS", 16)
        patch.setattr(result_array, "BLOCK_CELLS", 16)
        patch.setattr(Canvas, "finish", fail_later)
        with pytest.raises(KeyboardInterrupt):
            Stitcher(WINDOW, X.shape, out=out).result()
    with pytest.raises(DataError, match="is incomplete"):
        feeds.read_tiledb_windows(out, WINDOW)
    assert np.array_equal(read_raster(Stitcher(WINDOW, X.shape, out=out).result()), X)


def test_nothing_is_replaced_unasked(tmp_path):
    out = write_raster(tmp_path / "out", (2, 2), data=X)
    with pytest.raises(DataError, match="already holds another array"):
        Stitcher(WINDOW, X.shape, out=out)
    for scale in (2, 3):
        stitcher = Stitcher(WINDOW, X.shape, out=out, overwrite=True)
        stitcher.add(scale * PIECES, ORIGINS)
        assert np.array_equal(read_raster(stitcher.result()), scale * X)
    restarted = Stitcher(WINDOW, X.shape, out=out)
    assert (len(restarted.missing()), restarted.result()) == (0, out)
    with pytest.raises(DataError, match="already stitched"):
        restarted.add(PIECES, ORIGINS)
    with pytest.raises(DataError, match="not an array"):
        Stitcher(WINDOW, X.shape, out=tmp_path, overwrite=True)


def test_a_neighbour_with_the_name_for_pieces_is_left_alone(tmp_path):
    neighbour = write_raster(tmp_path / "out.pieces", (2, 2), data=X)
    with pytest.raises(DataError, match=r"out\.pieces"):
        Stitcher(WINDOW, X.shape, out=tmp_path / "out", overwrite=True)
    assert np.array_equal(read_raster(neighbour), X)


def test_pieces_of_another_stitch_are_refused(tmp_path):
    Stitcher(WINDOW, X.shape, out=tmp_path / "out").add(PIECES, ORIGINS)
    with pytest.raises(StateError, match=r"shape \[7, 9\], not \[7, 10\]"):
        Stitcher(WINDOW, (7, 10), out=tmp_path / "out")
    with pytest.raises(StateError, match="blend 'avg', not 'sum'"):
        Stitcher(WINDOW, X.shape, blend="sum", out=tmp_path / "out")


def test_bad_arguments_are_refused(tmp_path):
    with pytest.raises(RecipeError, match="at most"):
        Stitcher(WINDOW, (10**7, 10**7))
    with pytest.raises(RecipeError, match="need out="):
        Stitcher(WINDOW, X.shape, overwrite=True)
    with pytest.raises(RecipeError, match="cuts no piece"):
        Stitcher(SlidingWindow(4), [3], out=tmp_path / "out")


def test_format_1_is_read_and_a_newer_one_refused(tmp_path):
    """The sample has the first seven pieces in waiting.pieces, and all of them stitched in done."""
    with tarfile.open(SAMPLE) as sample:
        sample.extractall(tmp_path, filter="data")
    assert np.array_equal(read_raster(Stitcher(WINDOW, X.shape, out=tmp_path / "done").result()), X)
    stitcher = Stitcher(WINDOW, X.shape, out=tmp_path / "waiting")
    assert np.array_equal(stitcher.missing(), ORIGINS[7:])
    stitcher.add(PIECES[7:], ORIGINS[7:])
    assert np.array_equal(read_raster(stitcher.result()), X)
    with tiledb.open(str(tmp_path / "done"), "w") as array:
        array.meta["feeds.stitch.new"] = json.dumps({"format": 3})
    with pytest.raises(StateError, match=r"format version 3.*Upgrade"):
        Stitcher(WINDOW, X.shape, out=tmp_path / "done")


def test_on_ray_the_stage_and_the_source_give_the_pieces_of_slice(ray_cluster, tmp_path):
    window, x = SlidingWindow((8, 8), 4, edge="mirror"), numbered((70, 61), "float32")
    wanted = dict(zip(map(tuple, window.origins(x.shape).tolist()), window.slice(x), strict=True))
    source = feeds.read_tiledb_windows(write_raster(tmp_path / "a", (4, 4), x=x), window)
    stage = feeds.from_columns({"x": x[None]}).slide("x", window)
    for feed, late in [(source, True), (stage, True), (stage, False)]:
        batched = feed.shuffle().batch(32)
        with batched.loader(expand_late=late, as_tuple=("window_origin", "x")) as loader:
            found = [pair for at, cut in loader for pair in zip(at.tolist(), cut, strict=True)]
        assert sorted(tuple(origin) for origin, _ in found) == sorted(wanted)
        assert all(np.array_equal(piece, wanted[tuple(origin)]) for origin, piece in found)


def test_the_distributed_stitch_equals_the_one_in_memory(ray_cluster, tmp_path):
    import ray

    window, x = SlidingWindow((8, 8), 4, edge="mirror"), numbered((70, 61), "float32")
    feed = feeds.read_tiledb_windows(write_raster(tmp_path / "a", (4, 4), x=x), window)
    stored = Stitcher(window, x.shape, blend="gaussian", out=tmp_path / "out")
    actor = ray.remote(num_cpus=0)(Stitcher).remote(window, x.shape, blend="gaussian")

    @ray.remote(num_cpus=0, max_retries=1)
    def rank(batches, died):
        for pieces, origins in batches:
            pieces = pieces - pieces[:, :1, :1]
            stored.add(pieces, origins)
            ray.get(actor.add.remote(pieces, origins))
            if died and not died.exists():
                died.touch()
                os._exit(1)

    shards = feed.shuffle().batch(32).shards(2, local=True, as_tuple=("x", "window_origin"))
    first, second = ([[part.numpy() for part in batch] for batch in one] for one in shards)
    ray.get([rank.remote(first, None), rank.remote(second, tmp_path / "died")])
    pieces = [piece - piece[0, 0] for piece in window.slice(x)]
    expected = window.unslice(pieces, x.shape, blend="gaussian")
    assert (tmp_path / "died").exists()
    assert np.array_equal(read_raster(stored.result()), expected)
    np.testing.assert_allclose(ray.get(actor.result.remote()), expected, rtol=1e-5, atol=1e-4)
