"""`feeds preview`: the columns after each stage, and the first batch."""

import math
from typing import Any

import numpy as np
import torch

from feeds.api.feed import Feed
from feeds.cli import terminal
from feeds.cli.terminal import Report
from feeds.planner.scanning import found_schema

SHOWN_ROWS = 4
SHOWN_CELLS = 8
SHOWN_LETTERS = 60
SHOWN_COLUMNS = 12


def preview(feed: Feed, batch: dict[str, Any]) -> Report:
    recipe = feed._recipe
    calls = [recipe.source.label, *map(str, recipe.stages)]
    schemas = (found_schema(recipe.before(index)) for index in range(len(calls)))
    return {
        "stages": [
            {"stage": call, "columns": {name: str(field) for name, field in schema.items()}}
            for call, schema in zip(calls, schemas, strict=True)
        ],
        "batching": str(recipe.batching) if recipe.batching else None,
        "batch": {name: _column(values) for name, values in batch.items()},
    }


def show(report: Report) -> None:
    before: dict[str, str] = {}
    for stage in report["stages"]:
        terminal.say(("." if before else "") + stage["stage"], "bold")
        columns = stage["columns"]
        changed = [f"{name}: {kind}" for name, kind in columns.items() if before.get(name) != kind]
        if changed:
            terminal.say(f"    {_some(changed)}")
        if gone := [name for name in before if name not in columns]:
            terminal.say(f"    without {_some(gone)}")
        before = columns
    terminal.say(f".{report['batching']}" if report["batching"] else "The first rows:", "bold")
    terminal.say()
    terminal.print_table(
        ["column", "dtype", "shape", "first rows"],
        (
            (name, column["dtype"], tuple(column["shape"]), _text(column["first_rows"])[1:-1])
            for name, column in report["batch"].items()
        ),
    )


def _some(names: list[str]) -> str:
    more = len(names) - SHOWN_COLUMNS
    return ", ".join(names[:SHOWN_COLUMNS]) + (f", and {more} more" if more > 0 else "")


def _column(values: Any) -> Report:
    if isinstance(values, torch.Tensor):
        dtype, shape = str(values.dtype).removeprefix("torch."), list(values.shape)
    else:
        dtype, shape = "list", [len(values)]
    return {"dtype": dtype, "shape": shape, "first_rows": list(map(_start, values[:SHOWN_ROWS]))}


def _start(row: Any) -> Any:
    """A row's first cells, flattened, as JSON values. "..." stands for the others."""
    if isinstance(row, torch.Tensor):
        row = row.item() if row.ndim == 0 else row.reshape(-1)[: SHOWN_CELLS + 1].tolist()
    if isinstance(row, list):
        return [*map(_start, row[:SHOWN_CELLS]), *["..."] * (len(row) > SHOWN_CELLS)]
    if isinstance(row, bytes | complex) or (isinstance(row, float) and not math.isfinite(row)):
        row = str(row)
    if isinstance(row, str) and len(row) > SHOWN_LETTERS:
        return row[:SHOWN_LETTERS] + "..."
    return row


def _text(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, float):
        return np.format_float_positional(value, 5, fractional=False, trim="0")
    return value if value in ("...", "nan", "inf", "-inf") else repr(value)
