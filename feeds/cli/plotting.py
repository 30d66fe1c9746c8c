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
        name: values[:MAX_ROWS].numpy()
        for name, values in batch.items()
        if isinstance(values, torch.Tensor) and values.numel() and not values.is_complex()
    }
    shaped = {n: a for n, a in arrays.items() if a.ndim > 1 and n != "window_origin"} or arrays
    if not shaped:
        raise RecipeError("--plot: the batch has no tensors to draw. Tokenize text and pad lists.")
    names = list(shaped)[:MAX_PANELS]
    figure = Figure(figsize=(9, 2.4 * len(names)), layout="constrained")
    for axes, name in zip(figure.subplots(len(names), squeeze=False)[:, 0], names, strict=True):
        values = shaped[name].astype(np.float64)
        if (mask := arrays.get(f"{name}_mask")) is not None and mask.shape == values.shape:
            values[~mask.astype(bool)] = np.nan
        drawn = _panel_for(shaped[name], is_padded=mask is not None)(axes, values)
        title = f"{visible(name)} {tuple(batch[name].shape)}: {drawn}"
        axes.set_title(title, loc="left", fontsize=10, parse_math=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(file, dpi=100)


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
