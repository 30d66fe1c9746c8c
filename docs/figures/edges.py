"""Draws edges.png from what SlidingWindow really gives: `python docs/figures/edges.py`."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

import feeds

ROW = np.arange(10)
COLOURS = ["#a6cee3", "#b2df8a", "#fdbf6f"]
NOTES = {
    "drop": "left out",
    "partial": "cut short",
    "constant": "filled with value",
    "mirror": "reflected",
    "nopad": "moved back inside",
}


def draw_cells(axes: Axes, start: int, top: float, cells: np.ndarray, colour: str) -> None:
    for place, cell in enumerate(cells, start):
        face = colour if place < len(ROW) else "white"
        axes.add_patch(Rectangle((place, top), 1, 1, facecolor=face, edgecolor="#555555"))
        axes.text(place + 0.5, top + 0.55, "v" if cell < 0 else cell, ha="center", va="center")


def main() -> None:
    figure = Figure(figsize=(7.6, 4.3), layout="constrained")
    axes = figure.subplots()
    axes.set(xlim=(-3, 18), ylim=(11.6, -0.3), aspect="equal")
    axes.set_axis_off()
    axes.text(-0.4, 0.55, "the row", ha="right", va="center")
    draw_cells(axes, 0, 0, ROW, "#e6e6e6")
    axes.plot([len(ROW)] * 2, [-0.3, 11.6], color="#555555", linestyle=":", linewidth=1)
    for line, (edge, note) in enumerate(NOTES.items()):
        window, top = feeds.SlidingWindow(4, edge=edge, value=-1), 2 + 1.75 * line
        axes.text(-0.4, top + 0.55, edge, ha="right", va="center", family="monospace")
        axes.text(12.5, top + 0.55, note, va="center")
        pieces = zip(window.origins(ROW.shape)[:, 0], window.slice(ROW), COLOURS, strict=False)
        for start, piece, colour in pieces:
            draw_cells(axes, start, top + 1.15 * bool(start % 4), piece, colour)
    figure.savefig(Path(__file__).with_suffix(".png"), dpi=90, metadata={"Software": None})


if __name__ == "__main__":
    main()
