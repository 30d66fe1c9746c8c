"""Printing. Text from files is shown as text: never as markup, never as control codes."""

import contextlib
import json
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

Report = dict[str, Any]


def visible(value: object) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def say(line: object = "", style: str = "") -> None:
    _console().print(Text(_encodable(visible(line)), style), soft_wrap=True)


def complain(kind: str, message: object) -> None:
    lines = "\n".join(map(visible, str(message).split("\n")))
    text = Text.assemble((f"{kind}: ", "bold red" if kind == "error" else "yellow"), lines)
    Console(stderr=True).print(text, soft_wrap=True)


def print_table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for head in heads:
        table.add_column(head, overflow="fold")
    for row in rows:
        table.add_row(*(Text(_encodable(visible(cell))) for cell in row))
    _console().print(table)


def print_json(report: Report) -> None:
    print(json.dumps(report, indent=2, allow_nan=False))


def size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 1000:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.1f} TB"


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: complain("warning", message)
        yield


def _console() -> Console:
    # A pipe has no width, and wrapped cells would be of no use to the next program.
    return Console(highlight=False, width=None if sys.stdout.isatty() else 400)


def _encodable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
