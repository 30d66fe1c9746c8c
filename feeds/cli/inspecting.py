"""`feeds inspect`: what the manifests tell."""

import numpy as np

from feeds.api.feed import Feed
from feeds.cli import terminal
from feeds.cli.terminal import Report
from feeds.formats.source import ListedSource
from feeds.order.grouping import spread_groups
from feeds.recipe.cautions import weak_shuffle
from feeds.recipe.recipe import Recipe


def inspect(feed: Feed) -> Report:
    return {"sources": [_source_report(*found) for found in feed._recipe.sources()]}


def show(report: Report) -> None:
    for source in report["sources"]:
        terminal.say(source["source"], "bold")
        terminal.say(
            f"{source['summary']}; {source['chunks']:,} chunk(s) of up to "
            f"{source['largest_chunk_rows']:,} rows; about {terminal.size(source['bytes'])} decoded"
        )
        terminal.say(
            f"A shuffle mixes {source['pool_rows']:,} rows from {source['pool_chunks']:,} chunk(s) "
            "at a time."
        )
        terminal.say()
        terminal.print_table(
            ["column", "dtype", "shape", "nulls"],
            (
                (c["name"], c["dtype"], _shape(c), "?" if c["nulls"] is None else f"{c['nulls']:,}")
                for c in source["columns"]
            ),
        )
        terminal.say()
        for warning in source["warnings"]:
            terminal.say(f"warning: {warning}", "yellow")


def _shape(column: Report) -> str:
    axes = ", ".join("?" if size is None else str(size) for size in column["shape"])
    return f"({axes})" + (" sparse" if column["sparse"] else "")


def _source_report(source: ListedSource, recipe: Recipe) -> Report:
    manifest, nulls = source.manifest, source.null_counts()
    shuffled = recipe if recipe.shuffle else Feed(recipe.before(0)).shuffle()._recipe
    layout = shuffled.default_layout()
    windows = spread_groups(manifest.rows, layout.window_rows, seed=0, epoch=0)
    window_rows = int(np.median(windows.sums(manifest.rows)))
    window_rows = min(window_rows, layout.section_rows or window_rows)
    return {
        "source": source.label,
        "summary": manifest.summary,
        "rows": int(manifest.rows.sum()),
        "chunks": len(manifest.rows),
        "largest_chunk_rows": int(manifest.rows.max(initial=0)),
        "bytes": int(manifest.nbytes.sum()),
        "pool_rows": window_rows,  # of a window; scripts know it by this name
        "pool_chunks": len(windows[0]),
        "dropped": dict(manifest.dropped),
        "columns": [
            {
                "name": name,
                "dtype": "unreadable" if field.problem else field.dtype,
                "shape": list(field.shape),
                "sparse": field.sparse,
                "nulls": nulls.get(name),
            }
            for name, field in source.schema.items()
        ],
        "warnings": [*source.remarks(), *weak_shuffle(source, layout)],
    }
