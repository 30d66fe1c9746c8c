"""A loader's saved state: where it stands, and in what.

Version 1 is {"version", "epoch", "pool", "used", "row", "data", "recipe", "layout"}.
"""

import hashlib
import json
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

from feeds.core.errors import StateError
from feeds.core.versions import readable_version
from feeds.order.cursor import Cursor
from feeds.order.pools import Layout
from feeds.recipe.recipe import Mix, Recipe

VERSION = 1
MAX_RECIPE_BYTES = 560  # per source; with the rest, a state stays under 1 KB a source
MAX_STAGE_LENGTH = 100


class Identity:
    """The data and the recipe that a state must share with the loader that takes it."""

    def __init__(self, recipe: Recipe) -> None:
        sources = [source for source, _ in recipe.sources()]
        self.data = [[s.manifest.identity, s.manifest.summary] for s in sources]
        self.recipe = _shortened(_order_shaping_calls(recipe), MAX_RECIPE_BYTES * len(sources))
        self._remedies = [source.changed_remedy for source in sources]

    def difference(self, data: list[list[str]], recipe: list[str]) -> str | None:
        """What sets a state's data or recipe apart from this one, if anything."""
        for saved, current in zip_longest(recipe, self.recipe, fillvalue="nothing"):
            if saved != current:
                return f"another recipe: it has {saved!r} where this feed has {current!r}."
        for old, new, remedy in zip(data, self.data, self._remedies, strict=False):
            if old[0] != new[0]:
                now = "as many, but with other contents" if old[1] == new[1] else new[1]
                return f"other data: it had {old[1]!r}, and this feed has {now}. {remedy}".rstrip()
        return None if len(data) == len(self.data) else "another number of sources."


def to_state(identity: Identity, layout: Layout, cursor: Cursor) -> dict[str, Any]:
    return {
        "version": VERSION,
        **cursor._asdict(),
        "data": [list(entry) for entry in identity.data],
        "recipe": list(identity.recipe),
        "layout": _layout_as_json(layout),
    }


def from_state(state: object, identity: Identity) -> tuple[Cursor, Layout, str | None]:
    """The state's cursor and layout, and how it differs from `identity`."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise StateError("This is not a loader's state. Pass what state_dict() returned.")
    readable_version(state["version"], VERSION, "The state", StateError)
    try:
        cursor = Cursor(*(_count(state[name], least=0) for name in Cursor._fields))
        layout = _layout_from_json(state["layout"])
        data = [[str(digest), str(summary)] for digest, summary in state["data"]]
        recipe = [str(call) for call in state["recipe"]]
        if cursor.used > cursor.row:
            raise ValueError("more rows used of the pool than of the epoch")
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise StateError(
            f"The loader's state is damaged ({error!r}). Use an earlier one."
        ) from None
    return cursor, layout, identity.difference(data, recipe)


def _order_shaping_calls(recipe: Recipe) -> list[str]:
    source, stages, batching = recipe.source, recipe.stages, recipe.batching
    if isinstance(source, Mix):
        parts = source.parts.items()
        calls = [source.label, *(f"{n}: {c}" for n, p in parts for c in _order_shaping_calls(p))]
    else:
        calls = [source.selection] if source.selection else []
    is_bucketed = bool(batching and batching.bucket)
    for index, stage in enumerate(stages):
        later = stages[index + 1 :]
        values_matter = is_bucketed or any(s.goes_by_values or s.group_column for s in later)
        if stage.orders_rows or (
            type(stage).__name__ not in ("Cast", "Rename", "Select", "Stack", "Unflatten")
            and values_matter
        ):
            calls.append(str(stage))
    if batching and batching.bucket:
        calls.append(f"bucket({batching.bucket!r}, {batching.size}, {batching.max_tokens})")
    return calls


def _shortened(calls: list[str], budget: int) -> list[str]:
    """The calls as they are, or, where they are too long for a state, with digests."""
    short = [c if len(c) <= MAX_STAGE_LENGTH else f"{c[:60]}... {_digest(c)}" for c in calls]
    kept = len(short)
    while len(json.dumps(short[:kept])) > budget - 40:
        kept -= 1
    if kept == len(short):
        return short
    return [*short[:kept], f"{len(short) - kept} more stages {_digest(json.dumps(short[kept:]))}"]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "backslashreplace")).hexdigest()[:12]


def _layout_as_json(layout: Layout) -> list[Any]:
    own = [layout.pool_rows, layout.section_rows, layout.call_rows]
    return [*own, *map(_layout_as_json, layout.parts)]


def _layout_from_json(saved: Any) -> Layout:
    pool_rows, section_rows, call_rows, *parts = saved
    return Layout(
        _count(pool_rows, least=1),
        _count(section_rows, least=0),
        _count(call_rows, least=1),
        tuple(map(_layout_from_json, parts)),
    )


def _count(value: Any, least: int) -> int:
    if type(value) is not int or not least <= value < 2**62:
        raise ValueError(f"{value!r} is not a count")
    return value
