"""The subcommands and their flags. Each loads what it needs only when it runs."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from feeds.cli import terminal
from feeds.core.errors import FeedError

app = typer.Typer(
    help="See what a feed holds, what its batches look like, and where its time goes.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Target = Annotated[
    str,
    typer.Argument(
        metavar="TARGET",
        help="Parquet, JSON lines, CSV, Delta, Iceberg or TileDB; or file.py:name of a feed.",
    ),
]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--option",
        metavar="KEY=VALUE",
        help="For the reader or its storage, such as format=csv. May be repeated.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.command()
def inspect(target: Target, settings: Settings = None, as_json: AsJson = False) -> None:
    """Rows, chunks and columns, and what is odd about how they are stored."""
    from feeds.cli import inspecting, targets

    with _plain_errors(as_json):
        report = inspecting.inspect(targets.open_target(target, settings or []))
    terminal.print_json(report) if as_json else inspecting.show(report)


@app.command()
def preview(
    target: Target,
    plot: Annotated[
        Path | None, typer.Option(help="Draw the batch's masks, windows or tiles into this file.")
    ] = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """The shapes after each stage, and the first batch."""
    from feeds.cli import plotting, previewing, targets

    with _plain_errors(as_json):
        feed = targets.open_target(target, settings or [], batchable=True)
        batch = feed.peek()
        report = previewing.preview(feed, batch)
        if plot:
            plotting.draw(batch, plot)
    terminal.print_json(report) if as_json else previewing.show(report)


@app.command()
def profile(
    target: Target,
    seconds: Annotated[float, typer.Option(min=0, help="Stop after about this long.")] = 10,
    step_time: Annotated[
        float | None, typer.Option(min=1e-6, help="Your training step, in seconds.")
    ] = None,
    ranks: Annotated[int, typer.Option(min=1, help="The ranks that take such steps.")] = 1,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Rows a second on one CPU, where the time goes, and the CPUs that training would need."""
    from feeds.cli import profiling, targets

    with _plain_errors(as_json):
        feed = targets.open_target(target, settings or [], batchable=True)
        report = profiling.profile(feed, seconds, step_time, ranks)
    terminal.print_json(report) if as_json else profiling.show(report)


def main() -> None:
    app(prog_name="feeds")


@contextlib.contextmanager
def _plain_errors(as_json: bool) -> Iterator[None]:
    """Ends the command with a short message. What users' code prints stays out of the report."""
    try:
        with contextlib.redirect_stdout(sys.stderr), terminal.plain_warnings():
            yield
    except Exception as error:
        text = str(error) if isinstance(error, FeedError) else f"{type(error).__name__}: {error}"
        message = "\n".join(text.strip().splitlines()[:2])
        if as_json:
            terminal.print_json({"error": message})
        terminal.complain("error", message)
        raise typer.Exit(1) from None
