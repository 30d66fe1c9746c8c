"""A recipe as text: each stage, and what it does to the columns."""

import textwrap

from feeds.core.schema import Schema
from feeds.recipe.recipe import Recipe

MAX_COLUMNS = 8


def describe(recipe: Recipe) -> str:
    source = recipe.source
    parts = (f"{name}: {describe(part)}" for name, part in recipe.parts.items())
    lines = [source.headline, *(textwrap.indent(part, "    | ") for part in parts)]
    lines.append(f"    {_columns(source.schema)}")
    for link, before in zip(recipe.links, recipe.schemas, strict=False):
        lines.append(f"  .{link.stage}")
        if link.schema is None and before is not None:
            lines.append("    columns known once it has run: see .schema")
        elif link.schema is not None and link.schema != before:
            lines.append(f"    {_columns(link.schema, before)}")
    if recipe.batching:
        lines.append(f"  .{recipe.batching}")
    if recipe.steps:
        lines.append(f"  .repeat(steps={recipe.steps})")
    elif recipe.epochs != 1:
        lines.append(f"  .repeat({recipe.epochs or ''})")
    return "\n".join(lines)


def _columns(schema: Schema, before: Schema | None = None) -> str:
    """A wide schema is cut short, with the columns that changed first."""
    names = list(schema)
    if len(names) > MAX_COLUMNS:
        names.sort(key=lambda name: (before or {}).get(name) == schema[name])
    shown = [
        f"{n if n.isprintable() else repr(n)}: {schema[n].described}" for n in names[:MAX_COLUMNS]
    ]
    more = len(names) - MAX_COLUMNS
    return ", ".join(shown) + (f", and {more} more" if more > 0 else "")
