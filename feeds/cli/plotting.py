"""`feeds preview --plot`: a picture of a batch."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from feeds.cli.terminal import visible
from feeds.core.errors import RecipeError

MAX_PANELS = 6
MAX_ROWS = 64
MAX_WINDOWS = 6
MAX_TILES = 8
MAX_CHANNELS = 16  # an axis up to this long may be channels; a longer one is an image's
MAX_SIDE = 256

Panel = Callable[[Any, np.ndarray], str]  # draws on some axes, and says what it has drawn


def draw(batch: dict[str, Any], file: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise RecipeError("--plot needs matplotlib. Install it, or the `plot` extra.") from None
    arrays = {
        name: _as_array(values[:MAX_ROWS])
        for name, values in batch.items()
        if isinstance(values, torch.Tensor) and values.numel() and not values.is_complex()
    }
    pictures = {name: found for name, values in batch.items() if (found := _pictures(values))}
    shaped = {n: a for n, a in arrays.items() if a.ndim > 1 and n != "window_origin"}
    shaped = shaped if shaped or pictures else arrays
    if not (names := [*pictures, *shaped][:MAX_PANELS]):
        raise RecipeError(
            "--plot: the batch has no tensors or images to draw. Tokenize text and pad lists."
        )
    figure = Figure(figsize=(9, 2.4 * len(names)), layout="constrained")
    for axes, name in zip(figure.subplots(len(names), squeeze=False)[:, 0], names, strict=True):
        if name in pictures:
            title = f"{visible(name)}: {_gallery(axes, pictures[name])}"
        else:
            drawn = _array(axes, shaped[name], arrays.get(f"{name}_mask"))
            title = f"{visible(name)} {tuple(batch[name].shape)}: {drawn}"
        axes.set_title(title, loc="left", fontsize=10, parse_math=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(file, dpi=100)


def _as_array(values: torch.Tensor) -> np.ndarray:
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy()


def _pictures(values: Any) -> list[np.ndarray | None]:
    """The first rows, if they are encoded images or ones of varying size. None for a bad one."""
    rows = values[:MAX_TILES] if isinstance(values, list) else []
    found = [_picture(row) for row in rows]
    return found if any(picture is not None for picture in found) else []


def _picture(row: Any) -> np.ndarray | None:
    if isinstance(row, torch.Tensor) and row.ndim == 3 and row.numel():
        image = _image(_as_array(row))
        return image if image.dtype == np.uint8 else (image - image.min()) / (np.ptp(image) or 1)
    if not isinstance(row, bytes):
        return None
    from PIL import ImageOps  # which matplotlib needs too

    from feeds.stages.decoding.opening import opened

    try:
        with opened(row).image as file:
            file.thumbnail((MAX_SIDE, MAX_SIDE))
            return np.asarray(ImageOps.exif_transpose(file).convert("RGB"))
    except Exception:  # Pillow raises many kinds, and bytes need not be an image
        return None


def _gallery(axes: Any, pictures: list[np.ndarray | None]) -> str:
    for place, picture in enumerate(pictures):
        if picture is None:
            axes.text(place + 0.5, 0.5, "no image", ha="center", va="center", fontsize=8)
            continue
        down, across = 0.48 * np.array(picture.shape[:2]) / max(picture.shape[:2])
        extent = (place + 0.5 - across, place + 0.5 + across, 0.5 - down, 0.5 + down)
        axes.imshow(picture, extent=extent, cmap="gray")
    axes.set(xlim=(0, len(pictures)), ylim=(0, 1))
    axes.set_axis_off()
    return f"the first {len(pictures)} rows"


def _array(axes: Any, given: np.ndarray, mask: np.ndarray | None) -> str:
    values = given.astype(np.float64)
    if mask is not None and mask.shape == values.shape:
        values[~mask.astype(bool)] = np.nan
    is_sequence = mask is not None and mask.ndim == 2 and mask.shape == values.shape[:2]
    return _panel_for(given, is_padded=is_sequence)(axes, values)


def _panel_for(values: np.ndarray, is_padded: bool) -> Panel:
    sizes = values.shape[1:]
    if values.dtype == np.bool_ and len(sizes) == 1:
        return _mask
    if len(sizes) >= 2 and sorted(sizes)[-2] > MAX_CHANNELS // 2 and not is_padded:
        return _tiles
    return _lines if values.dtype.kind == "f" and sizes and not is_padded else _cells


def _mask(axes: Any, values: np.ndarray) -> str:
    axes.imshow(values, aspect="auto", cmap="Blues", vmin=0, vmax=1.3, interpolation="nearest")
    axes.set_ylabel("row")
    return f"{1 - values.mean():.0%} false, in white"


def _cells(axes: Any, values: np.ndarray) -> str:
    axes.imshow(values.reshape(len(values), -1), aspect="auto", interpolation="nearest")
    axes.set_ylabel("row")
    return "values" + (", padding in white" if np.isnan(values).any() else "")


def _lines(axes: Any, values: np.ndarray) -> str:
    windows = values[:MAX_WINDOWS].reshape(min(len(values), MAX_WINDOWS), values.shape[1], -1)
    axes.plot(windows[:, :, 0].T, linewidth=1, marker="." if values.shape[1] < 30 else "")
    return f"a line for each of {len(windows)} rows" + (", first channel" * (windows.shape[2] > 1))


def _tiles(axes: Any, values: np.ndarray) -> str:
    tiles = [_image(row) for row in values[:MAX_TILES]]
    gap = np.full_like(tiles[0][:, :1], np.nan)
    strip = np.concatenate([part for tile in tiles for part in (tile, gap)][:-1], axis=1)
    if strip.ndim == 3 and (finite := strip[np.isfinite(strip)]).size:
        strip = np.nan_to_num((strip - finite.min()) / (np.ptp(finite) or 1), nan=1).clip(0, 1)
    axes.imshow(strip, interpolation="nearest")
    axes.set_axis_off()
    return f"the first {len(tiles)} rows"


def _image(row: np.ndarray) -> np.ndarray:
    """(height, width), or (height, width, 3)."""
    while row.ndim > 3:
        row = row[0]
    if row.ndim == 3:
        channels = np.moveaxis(row, int(np.argmin(row.shape)), -1)
        row = channels if channels.shape[-1] == 3 else channels[..., 0]
    step = -(-max(row.shape[:2]) // MAX_SIDE)
    return row[::step, ::step]
