import importlib.util
import io
import struct
import zlib
from importlib import resources

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image, ImageOps

import feeds
from feeds.stages.decoding import crops, opening, pixels
from tests.image_files import encoded, picture, write_files
from tests.reading import local_ranks, plain, rows

GOOD = encoded(picture())


def of(*files):
    return feeds.from_columns({"id": np.arange(len(files)), "image": list(files)})


def turned(orientation, format="JPEG"):
    (exif := Image.Exif())[0x0112] = orientation
    return encoded(picture(), format, exif=exif)


def decibels(a, b):
    return 10 * np.log10(255**2 / max(np.mean((np.asarray(a, float) - np.asarray(b)) ** 2), 1e-9))


def pillow(data, mode="RGB"):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert(mode)


def channels_first(image):
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


KINDS = {
    "jpeg": GOOD,
    "progressive": encoded(picture(), progressive=True),
    "with junk before its end": GOOD[:-2] + bytes(40) + GOOD[-2:],
    "grey": encoded(picture().convert("L")),
    "cmyk": encoded(picture().convert("CMYK")),
    "palette": encoded(picture().quantize(16), "PNG"),
    "alpha": encoded(Image.merge("RGBA", [*picture().split(), picture(seed=1).split()[0]]), "PNG"),
    "one bit": encoded(picture().convert("1"), "PNG"),
    "16 bits": encoded(Image.fromarray(np.asarray(picture().convert("L"), np.uint16)), "PNG"),
    **{format: encoded(picture(), format) for format in ("WEBP", "GIF", "BMP", "TIFF")},
    **{f"orientation {n}": turned(n) for n in range(10)},
    **{f"turned {format}": turned(6, format) for format in ("PNG", "TIFF", "WEBP")},
}


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
def test_every_kind_of_image_gives_what_pillow_gives(mode):
    feed = of(*KINDS.values())
    whole = feed.decode_image("image", mode=mode).batch(99).peek()["image"]
    small = feed.decode_image("image", (9, 12), mode=mode).batch(99).peek()["image"]
    for (kind, data), image, resized in zip(KINDS.items(), whole, small, strict=True):
        expected = pillow(data, mode)
        assert np.array_equal(image, channels_first(expected)), kind
        expected = expected.resize((12, 9), Image.Resampling.BILINEAR)
        assert np.array_equal(resized, channels_first(expected)), kind


def test_clipping_16_bits_is_told():
    data = encoded(Image.fromarray(np.array([[7, 60_000]], np.uint16)), "PNG")
    with pytest.warns(feeds.FeedWarning, match="cuts off values above 255"):
        assert rows(of(data).decode_image("image", mode="L"), "image") == [[[[7, 255]]]]


@pytest.mark.parametrize("side", [24, 100, 224, 600])
def test_crops_of_a_photograph_are_within_40_decibels_of_pillows(side):
    photo = Image.open(resources.files("matplotlib") / "mpl-data/sample_data/grace_hopper.jpg")
    data, rng = encoded(photo, quality=92), np.random.default_rng(side)
    for _ in range(8):
        box = crops.random_box(*photo.size, rng.random(crops.DRAWS).tolist())
        found = pixels.resized(opening.opened(data), "RGB", box, (side, side))
        expected = pillow(data).crop(box).resize((side, side), Image.Resampling.BILINEAR)
        assert decibels(found, expected) > 40


def test_a_center_crop_is_the_middle_of_the_upright_image():
    wide, tall = of(GOOD, turned(6)).decode_image("image", 30, crop="center").peek()["image"]
    assert np.array_equal(wide, channels_first(pillow(GOOD))[:, :, 5:35])
    assert np.array_equal(tall, channels_first(pillow(turned(6)))[:, 5:35])


def test_random_boxes_are_torchvisions():
    draws = np.random.default_rng(0).random((2000, crops.DRAWS)).tolist()
    left, top, right, bottom = np.array([crops.random_box(500, 400, one) for one in draws]).T
    area, aspect = (right - left) * (bottom - top) / 200_000, (right - left) / (bottom - top)
    assert (left.min(), top.min(), right.max(), bottom.max()) == (0, 0, 500, 400)
    assert (area.min(), area.max()) == pytest.approx((0.08, 1), abs=0.03)
    assert (aspect.min(), aspect.max()) == pytest.approx((3 / 4, 4 / 3), abs=0.02)
    assert crops.random_box(1000, 3, draws[0]) == (498, 0, 502, 3)


def test_about_half_are_flipped():
    upright = channels_first(pillow(GOOD))
    images = of(*[GOOD] * 100).decode_image("image", flip=True).batch(100).peek()["image"]
    flipped = sum(np.array_equal(image, upright[:, :, ::-1]) for image in images)
    assert 35 < flipped < 65
    assert sum(np.array_equal(image, upright) for image in images) == 100 - flipped


def by_id(loaders, steps=None):
    found = {}
    for number, step in enumerate(zip(*loaders, strict=True), 1):
        for batch in step:
            found |= dict(zip(plain(batch["id"]), plain(batch["image"]), strict=True))
        if number == steps:
            break
    return found


@pytest.mark.filterwarnings("ignore:decode_image cannot decode")
@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_crops_and_skips_are_the_same_after_a_resume_on_other_ranks_and_new_each_epoch(on_error):
    is_bad = [on_error == "skip" and n % 25 == 3 for n in range(300)]
    feed = of(*(GOOD[:-60] if bad else GOOD for bad in is_bad)).shuffle()
    feed = feed.decode_image("image", 4, crop="random", flip=True, on_error=on_error)
    feed = feed.batch(global_size=12)
    first = by_id(alone := local_ranks(feed, 1))
    assert sorted(first) == [n for n, bad in enumerate(is_bad) if not bad]
    assert sum(alone[0].stats()["dropped"].values()) == sum(is_bad)
    before = by_id(two := local_ranks(feed, 2), steps=13)
    for loader in (three := local_ranks(feed, 3)):
        loader.load_state_dict(two[0].state_dict())
    after = by_id(three)
    assert (len(before) + len(after), before | after) == (len(first), first)
    second = by_id(alone)
    assert not any(first[n] == second[n] for n in first)
    assert len({str(image) for image in first.values()}) > 0.95 * len(first)
    for loader in (*alone, *two, *three):
        loader.close()


def declaring(width, height):
    """A PNG with that size in its header, and hardly any pixels."""
    data = encoded(picture(), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (GOOD[:-60], "truncated"),
        (encoded(picture(), "PNG")[:-200], "truncated"),
        (b"", "it is empty"),
        (b"<html>", "it is none of JPEG"),
        (declaring(12_000, 12_000), "12,000 × 12,000 pixels, and the limit is 120,000,000"),
        (declaring(10**6, 10**6), "exceeds limit"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named_or_skipped(tmp_path, data, reason):
    feed = feeds.read_files(write_files(tmp_path, {"a.jpg": KINDS["palette"], "b.jpg": data}))
    with pytest.raises(feeds.DataError, match=f"b.jpg': .*{reason}.*on_error"):
        feed.decode_image("bytes", 8).peek()
    with pytest.warns(feeds.FeedWarning, match=f"b.jpg': .*{reason}.*skipped"):
        assert rows(feed.decode_image("bytes", 8, on_error="skip"), "path") == [f"{tmp_path}/a.jpg"]


def test_hugging_faces_struct_becomes_one_column(tmp_path):
    images = [{"bytes": GOOD, "path": "a.jpg"}, {"bytes": None, "path": "b.jpg"}]
    feeds.from_columns(pa.table({"image": images, "label": [0, 1]})).write_parquet(
        tmp_path, local=True
    )
    feed = feeds.read_parquet(tmp_path)
    assert list(feed.take(1).decode_image("image", 8).peek()) == ["image", "label"]
    assert rows(feed.decode_image("image", 8).select("label"), "label") == [0, 1]
    with pytest.raises(feeds.DataError, match=r"'b\.jpg' in .*parquet: it is null"):
        feed.decode_image("image", 8).peek()


def test_slices_are_sized_by_the_decoded_images(monkeypatch):
    sizes, opened = [], opening.opened
    monkeypatch.setattr(opening, "opened", lambda data: sizes.append(1) or opened(data))
    large = encoded(Image.new("RGB", (1000, 1000)))
    feed = of(*[large] * 200).shuffle().decode_image("image", on_error="skip").batch(1)
    assert feed.peek()["image"][0].shape == (3, 1000, 1000)
    assert len(sizes) < 16


def test_wrong_calls_are_refused_when_the_feed_is_built(monkeypatch):
    for arguments, options, message in [
        (["id"], {}, "holds int64, not one file's bytes"),
        (["image"], {"crop": "center"}, "needs a size"),
        (["image", (1, 2, 3)], {}, r"a side, or \(height, width\)"),
        (["image", 10**6], {}, "at most 16,384"),
        (["image"], {"mode": "BGR"}, "mode must be one of"),
        (["image"], {"on_error": "ignore"}, "on_error must be one of"),
    ]:
        with pytest.raises(feeds.RecipeError, match=message):
            of(GOOD).decode_image(*arguments, **options)
    feed = of(GOOD)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "cv2")
    with pytest.raises(feeds.RecipeError, match=r'needs cv2.*pip install "ray-feeds\[image\]"'):
        feed.decode_image("image")
