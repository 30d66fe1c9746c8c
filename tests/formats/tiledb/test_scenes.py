"""Joined arrays, scenes, origins and hold-outs of `read_tiledb_windows`."""

import json
import sys
import warnings

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feeds
from feeds import DataError, FeedWarning, RecipeError, SlidingWindow, StateError
from tests.reading import rows
from tests.tiledb_arrays import columns, manifest, rest_on_other_ranks
from tests.windows.plain import box, create_raster, numbered, plain_pieces, write_box, write_raster

IMAGE, MASK = numbered((40, 52, 3)), -numbered((40, 52), "int16")
BIG = numbered((1024, 1120))
WINDOW = SlidingWindow((8, 8), 4)


@pytest.fixture(scope="module")
def uris(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    return {
        "hwc": write_raster(folder / "hwc", (8, 8, 3), x=IMAGE),
        "chw": write_raster(folder / "chw", (1, 16, 4), x=IMAGE.transpose(2, 0, 1).copy()),
        "mask": write_raster(folder / "mask", (5, 7), x=MASK),
        "small": write_raster(folder / "small", (4, 4, 3), x=IMAGE[:20, :12] + 10**5),
        "small mask": write_raster(folder / "small mask", (4, 4), x=MASK[:20, :12] * 2),
        "moved": write_raster(folder / "moved", (5, 7), corner=(0, 1), x=MASK),
        "big": write_raster(folder / "big", (32, 32), x=BIG),
    }


def scenes(uris):
    return [
        {"image": uris["hwc"], "mask": uris["mask"]},
        {"image": uris["small"], "mask": uris["small mask"]},
    ]


def epoch(feed, number, column="window_origin"):
    with feed.batch(4096).loader(local=True) as loader:
        loader.set_epoch(number)
        return np.concatenate([batch[column] for batch in loader])


@pytest.mark.parametrize(
    ("image", "size"), [("hwc", (8, 12, -1)), ("hwc", (8, 12)), ("chw", (-1, 8, 12))]
)
@pytest.mark.parametrize("edge", ["mirror", "partial"])
def test_an_image_and_its_mask_are_cut_together(uris, image, size, edge):
    window = SlidingWindow(size, 7, edge=edge)
    feed = feeds.read_tiledb_windows({"mask": uris["mask"], "image": uris[image]}, window)
    found, flat = columns(feed.shuffle()), SlidingWindow((8, 12), 7, edge=edge)
    origins = np.array(found["window_origin"])[:, np.array(size) > 0].tolist()
    masks = {at: piece.tolist() for at, piece in plain_pieces(MASK, flat)}
    assert sorted(map(tuple, origins)) == sorted(masks)
    assert found["mask"] == [masks[tuple(at)] for at in origins]
    for mask, pixels in zip(found["mask"], found["image"], strict=True):
        expected = IMAGE.reshape(-1, 3)[-1 - np.array(mask)]
        assert pixels == (expected if image == "hwc" else expected.transpose(2, 0, 1)).tolist()


def test_a_hole_in_one_array_leaves_out_the_window(uris, tmp_path):
    mask = create_raster(tmp_path / "mask", MASK.shape, (4, 4), x="int16")
    write_box(mask, (0, 0), x=MASK[:16])
    write_box(mask, (24, 0), x=MASK[24:])
    pair, window = {"image": uris["chw"], "mask": mask}, SlidingWindow((-1, 8, 8))
    with pytest.warns(FeedWarning, match="6 of the 30 windows"):
        assert set(epoch(feeds.read_tiledb_windows(pair, window), 0)[:, 1]) == {0, 8, 24, 32}
    with pytest.warns(FeedWarning, match="never written"):
        feed = feeds.read_tiledb_windows(pair, window, origins="random")
    assert all(epoch(feed, number, "mask").min() >= MASK.min() for number in range(3))


@pytest.mark.parametrize("origins", [None, "random", [[[3, 5], [32, 44], [3, 5]], [[12, 1]]]])
def test_scenes_are_one_feed_that_resumes_on_other_ranks(uris, origins):
    feed = feeds.read_tiledb_windows(scenes(uris), WINDOW, origins=origins)
    found = columns(feed)
    assert np.bincount(found["scene"]).tolist() == ([3, 1] if type(origins) is list else [108, 8])
    for image, mask, at, scene in zip(*found.values(), strict=True):
        assert image == (IMAGE[box(at, (8, 8))] + scene * 10**5).tolist()
        assert mask == (MASK[box(at, (8, 8))] * (1 + scene)).tolist()
    expected, resumed = rest_on_other_ranks(feed.shuffle(), "image", 2)
    assert resumed == expected


def test_a_scene_that_gives_no_window_is_warned_of(uris):
    with pytest.warns(FeedWarning, match="1 of the scenes, such as .*small, are too small"):
        feed = feeds.read_tiledb_windows(scenes(uris), SlidingWindow((16, 16)))
    assert rows(feed, "scene") == [0] * 6


def test_scenes_can_be_held_out_whole(uris):
    feed = feeds.read_tiledb_windows([uris["mask"]] * 8, WINDOW, columns="x")
    train, test = (set(rows(side, "scene")) for side in feed.train_test_split(0.4, by="scene"))
    assert 0 < len(test) < 8
    assert sorted([*train, *test]) == list(range(8))


def test_random_places_are_new_in_each_epoch_and_all_as_likely(uris):
    def crops(**options):
        window = SlidingWindow((30, 30), 4)
        return feeds.read_tiledb_windows(uris["mask"], window, origins="random", **options)

    feed = crops().select("window_origin")
    epochs = np.stack([epoch(feed, number) for number in range(60)])
    assert np.array_equal(epochs[1], epoch(crops(), 1))
    assert not np.array_equal(epochs[0], epochs[1])
    assert not np.array_equal(epochs[0], epoch(crops(seed=1), 0))
    for starts, choices in zip(epochs.reshape(-1, 2).T, (11, 23), strict=True):
        counts = np.bincount(starts)
        assert len(counts) == choices
        assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 2 * choices


def test_random_crops_are_spread_and_read_little(uris):
    feed = feeds.read_tiledb_windows(uris["big"], SlidingWindow((32, 32)), origins="random")
    covered = np.zeros(BIG.size + 1, bool)
    with feed.shuffle().batch(256).loader(local=True) as loader:
        found = list(loader)
        for batch in found:
            covered[batch["x"].numpy()] = True
        assert loader.stats()["bytes_read"] < 2 * 4 * covered.sum()
    assert len(np.unique(found[0]["window_origin"] // 280, axis=0)) == 16


@pytest.mark.skipif(sys.platform != "linux", reason="needs the kernel's count of bytes")
def test_tiledb_fetches_nothing_between_the_tiles_of_a_crop(uris):
    feed = feeds.read_tiledb_windows(uris["big"], SlidingWindow((512, 32)), origins=[[0, 0]])
    source, process = feed._recipe.source, psutil.Process()
    list(source.read(0, ["x"]))  # which opens the array
    before = process.io_counters().read_chars
    list(source.read(0, ["x"]))
    assert process.io_counters().read_chars - before < 2 * BIG[:512, :32].nbytes


def test_given_places_read_only_the_tiles_near_them(uris):
    random = np.random.default_rng(0)
    places = np.concatenate([at + random.integers(0, 40, (50, 2)) for at in (10, 400, 900)])
    feed = feeds.read_tiledb_windows(uris["big"], SlidingWindow((32, 32)), origins=places)
    with feed.batch(150).loader(local=True) as loader:
        (batch,) = loader
        assert loader.stats()["bytes_read"] <= 3 * 72 * 72 * 4
    assert sorted(batch["window_origin"].tolist()) == sorted(places.tolist())
    assert np.array_equal(batch["x"], [BIG[box(at, (32, 32))] for at in batch["window_origin"]])


@pytest.mark.parametrize(("edge", "mode"), [("mirror", "reflect"), ("constant", "constant")])
def test_given_places_may_pass_the_end_where_the_edge_fills(uris, edge, mode):
    places = [[39, 51], [0, 47], [35, 0], [1, 1]]
    window, padded = SlidingWindow((8, 8), edge=edge), np.pad(MASK, (0, 8), mode)
    found = columns(feeds.read_tiledb_windows(uris["mask"], window, origins=places))
    assert found["x"] == [padded[box(at, (8, 8))].tolist() for at in found["window_origin"]]
    assert len(found["x"]) == 4


def test_other_places_refuse_the_state(uris):
    def loader(**options):
        return (
            feeds.read_tiledb_windows(uris["mask"], WINDOW, **options).batch(1).loader(local=True)
        )

    pairs = [({"origins": [[1, 2]]}, {"origins": [[2, 1]]}), ({"origins": "random"}, {})]
    for saved, other in pairs:
        state = json.loads(json.dumps(loader(**saved).state_dict()))
        with pytest.raises(StateError):
            loader(**other).load_state_dict(state)


@settings(max_examples=25)
@given(
    edge=st.sampled_from(["drop", "constant", "mirror", "nopad"]),
    origins=st.sampled_from([None, None, "random", "given"]),
    share=st.sampled_from([0.05, 0.2, 0.3]),
    seed=st.integers(0, 99),
    data=st.data(),
)
def test_no_test_cell_is_a_training_cell(uris, edge, origins, share, seed, data):
    size = [data.draw(st.integers(3, 6)) for _ in "yx"]
    window = SlidingWindow(
        (*size, -1), [data.draw(st.integers(2, n - 1)) for n in (*size, 3)], edge=edge
    )
    if origins == "given":
        random = np.random.default_rng(seed)
        origins = [random.integers(0, ends, (n, 2)) for ends, n in [((35, 47), 99), ((15, 7), 9)]]
    feed = feeds.read_tiledb_windows([uris["hwc"], uris["small"]], window, origins=origins)
    with warnings.catch_warnings(action="ignore", category=FeedWarning):
        train, test = feed.shuffle().train_test_split(share, seed=seed)
    tested = epoch(test, 0, "x")
    assert len(tested) == int(share * manifest(feed).rows.sum() + 0.5)
    assert np.array_equal(np.sort(epoch(test, 1, "x"), None), np.sort(tested, None))
    for number in (0, 1):
        assert not np.intersect1d(epoch(train, number, "x"), tested).any()  # 0 only fills


@pytest.mark.parametrize("seed", range(3))
def test_a_hold_out_keeps_most_windows(uris, seed):
    feed = feeds.read_tiledb_windows(uris["big"], SlidingWindow((64, 64), 32))
    train, test = feed.select("window_origin").train_test_split(0.2, seed=seed)
    places = [epoch(side, 0) for side in (train, test)]
    assert (feed.count(local=True), len(places[1])) == (1054, 211)
    assert len(places[0]) > 0.85 * (1054 - 211)
    assert np.abs(places[0][:, None] - places[1]).max(axis=2).min() == 64
    gap = 1054 - 211 - len(places[0])
    assert manifest(train).dropped == {"split": 211, "split_gap": gap}


def test_a_side_splits_again_and_resumes_on_other_ranks(uris):
    rest, test = feeds.read_tiledb_windows(uris["mask"], SlidingWindow((4, 4), 2)).train_test_split(
        40
    )
    train, valid = rest.train_test_split(40, seed=1)
    cells = [np.unique(epoch(side, 0, "x")) for side in (train, valid, test)]
    assert len(np.unique(np.concatenate(cells))) == sum(map(len, cells))
    expected, resumed = rest_on_other_ranks(train.shuffle(), "x", 30)
    assert resumed == expected
    state = valid.batch(1).loader(local=True).state_dict()
    with pytest.raises(StateError):
        test.batch(1).loader(local=True).load_state_dict(state)


def test_a_hold_out_says_when_it_loses_many_windows(uris):
    feed = feeds.read_tiledb_windows(uris["mask"], SlidingWindow((16, 16), 2))
    with pytest.warns(FeedWarning, match="to neither side"):
        feed.train_test_split(0.1)
    with pytest.raises(DataError, match="leaves 0 of 247 windows for training"):
        feed.train_test_split(0.9)


def test_mistakes(uris):
    with pytest.raises(DataError, match=r"has \(40, 52\) from \(0, 1\)"):
        feeds.read_tiledb_windows({"a": uris["mask"], "b": uris["moved"]}, WINDOW)
    with pytest.raises(DataError, match="give the window -1"):
        feeds.read_tiledb_windows({"a": uris["mask"], "b": uris["chw"]}, WINDOW)
    with pytest.raises(DataError, match="same columns"):
        feeds.read_tiledb_windows([uris["mask"], uris["big"]], WINDOW)
    for given_uri, origins, said in [
        ([], None, "empty list"),
        (uris["mask"], "rand", "one of 'random'"),
        (uris["mask"], [[0, 0], [33, 0]], r"such as \(33, 0\).*\[32, 44\]"),
        (uris["mask"], [[0.5, 0]], "must be integers"),
        ([uris["mask"]] * 2, np.zeros((2, 2), int), "a list of 2 arrays"),
    ]:
        with pytest.raises(RecipeError, match=said):
            feeds.read_tiledb_windows(given_uri, WINDOW, origins=origins)
