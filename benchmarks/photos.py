"""The `images` workload: JPEGs of ImageNet's size, sorted by label, and the usual Pillow code."""

import io
import math
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

ROWS, FILES, LABELS, SIDE, BATCH = 4000, 8, 40, 224, 128
GROUP = 100  # rows in a row group, as Hugging Face writes images
PHOTOS = (
    *("astronaut.png", "chelsea.png", "coffee.png", "hubble_deep_field.jpg", "ihc.png"),
    *("motorcycle_left.png", "rocket.jpg"),
)
SIZES = [(500, 375), (500, 375), (500, 333), (375, 500)]


def write(root: Path, rows: int) -> Path:
    """A folder with the same images in `parquet` and in `files`, unless it is already there."""
    if (path := root / f"images-{rows}").exists():
        return path
    draft = path.with_suffix(".partial")
    (draft / "parquet").mkdir(parents=True, exist_ok=True)
    samples = resources.files("skimage") / "data"
    photos = [Image.open(str(samples / name)).convert("RGB") for name in PHOTOS]
    for file, ids in enumerate(np.array_split(np.arange(rows), FILES)):
        labels, images = ids * LABELS // rows, []
        for number, label in zip(ids.tolist(), labels.tolist(), strict=True):
            images.append(
                {"bytes": _jpeg(photos[label % len(photos)], number), "path": f"{number}"}
            )
            (folder := draft / "files" / f"class{label}").mkdir(parents=True, exist_ok=True)
            (folder / f"{number}.jpg").write_bytes(images[-1]["bytes"])  # type: ignore[arg-type]
        table = pa.table({"id": ids, "image": images, "label": labels})
        pq.write_table(table, draft / "parquet" / f"train-{file}.parquet", row_group_size=GROUP)
    return draft.rename(path)


def with_pillow(jpegs: Sequence[bytes], rng: np.random.Generator) -> np.ndarray:
    """A random resized crop and a flip of each, as uint8 (images, 3, SIDE, SIDE)."""
    out = np.empty((len(jpegs), 3, SIDE, SIDE), np.uint8)
    for data, target in zip(jpegs, out, strict=True):
        image: Image.Image = Image.open(io.BytesIO(data))
        image = image if image.mode == "RGB" else image.convert("RGB")
        image = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, _crop(*image.size, rng))
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if rng.random() < 0.5 else image
        target[:] = np.asarray(image).transpose(2, 0, 1)
    return out


def with_opencv(jpegs: Sequence[bytes], rng: np.random.Generator) -> np.ndarray:
    """The same with simplejpeg and OpenCV's bilinear resize, which does not antialias."""
    import cv2
    import simplejpeg

    cv2.setNumThreads(0)
    out = np.empty((len(jpegs), 3, SIDE, SIDE), np.uint8)
    for data, target in zip(jpegs, out, strict=True):
        pixels = simplejpeg.decode_jpeg(data)
        left, top, right, bottom = _crop(pixels.shape[1], pixels.shape[0], rng)
        pixels = cv2.resize(pixels[top:bottom, left:right], (SIDE, SIDE))
        cv2.split(cv2.flip(pixels, 1) if rng.random() < 0.5 else pixels, list(target))
    return out


def decoded(table: pa.Table, opencv: bool = False) -> dict[str, np.ndarray]:
    jpegs = table["image"].combine_chunks().field("bytes").to_pylist()
    images = (with_opencv if opencv else with_pillow)(jpegs, np.random.default_rng())
    return {"id": np.array(table["id"]), "label": np.array(table["label"]), "image": images}


def pillow_stage(columns: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    """`with_pillow`, for `random_map`."""
    others = {name: values for name, values in columns.items() if name != "image.bytes"}
    return others | {"image": with_pillow(columns["image.bytes"], rng)}


def _crop(width: int, height: int, rng: np.random.Generator) -> tuple[int, int, int, int]:
    for _ in range(10):
        a, b, x, y = rng.random(4).tolist()
        area, aspect = width * height * (0.08 + 0.92 * a), (4 / 3) ** (2 * b - 1)
        w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if w <= width and h <= height:
            left, top = int(x * (width - w + 1)), int(y * (height - h + 1))
            return left, top, left + w, top + h
    return 0, 0, width, height


def _jpeg(photo: Image.Image, seed: int) -> bytes:
    rng = np.random.default_rng(seed)
    size = SIZES[rng.integers(len(SIZES))]
    zoom = min(photo.width / size[0], photo.height / size[1]) * rng.uniform(0.75, 1)
    width, height = size[0] * zoom, size[1] * zoom
    left, top = rng.uniform(0, photo.width - width), rng.uniform(0, photo.height - height)
    box = (left, top, left + width, top + height)
    pixels = np.asarray(photo.resize(size, Image.Resampling.BICUBIC, box))
    grain = rng.integers(-5, 6, (*pixels.shape[:2], 1), dtype=np.int8)
    pixels = pixels * rng.uniform(0.8, 1.15, 3).astype(np.float32) + grain
    image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    image.save(out := io.BytesIO(), "JPEG", quality=int(rng.integers(85, 93)))
    return out.getvalue()
