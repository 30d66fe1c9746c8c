"""A loader's saved state: where it stands, and in what. docs/loading.md has the format."""

from collections.abc import Mapping
from typing import Any

from feeds.core.errors import StateError
from feeds.core.versions import readable_version
from feeds.order.cursor import Cursor
from feeds.order.layout import ORDER, Layout
from feeds.recipe.identity import Identity
from feeds.recipe.mix_state import SavedMix, mix_as_json
from feeds.recipe.plain_values import count_from_json, layout_as_json, layout_from_json
from feeds.recipe.recipe import Mix, Recipe

__all__ = ["Identity", "from_state", "to_state"]

VERSION = 2


_COUNTS = ("epoch", "window", "used", "row", "start", "slice_rows", "check")  # of a cursor


def to_state(recipe: Recipe, identity: Identity, layout: Layout, cursor: Cursor) -> dict[str, Any]:
    state = {
        "version": VERSION,
        **{name: getattr(cursor, name) for name in _COUNTS},
        "order": layout.order,
        "layout": layout_as_json(layout),
        "data": [list(entry) for entry in identity.checked_data],
        "recipe": list(identity.recipe),
    }
    if recipe.parts and layout.order > 1:
        state["mix"] = mix_as_json(identity, cursor)
    return state


def from_state(
    state: object, recipe: Recipe, identity: Identity
) -> tuple[Cursor, Layout, str | None]:
    """The state's cursor and layout, and how it differs from `recipe`, whose identity that is."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise StateError("This is not a loader's state. Pass what state_dict() returned.")
    version = readable_version(state["version"], VERSION, "The state", StateError)
    try:
        state = _from_version_1(state) if version == 1 else state
        counts: dict[str, Any] = {name: count_from_json(state[name]) for name in _COUNTS}
        cursor = Cursor(**counts)
        order = readable_version(state["order"], ORDER, "The state's order", StateError)
        layout = layout_from_json(state["layout"], order)
        data = [[str(digest), str(told), *map(str, rest)] for digest, told, *rest in state["data"]]
        calls = [str(call) for call in state["recipe"]]
        saved = SavedMix(state, cursor, layout) if layout.parts and order > 1 else None
        if cursor.used > cursor.row:
            raise ValueError("more rows used of the window than of the epoch")
        if cursor.start and (not cursor.slice_rows or cursor.start % cursor.slice_rows):
            raise ValueError("a start within a slice")
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise StateError(
            f"The loader's state is damaged ({error!r}). Use an earlier one."
        ) from None
    differs = identity.difference_from_version_1 if version == 1 else identity.difference
    difference = differs(data, calls)
    if saved and isinstance(mix := recipe.source, Mix):
        return saved.carried_to(recipe, mix, identity, difference)
    return cursor, layout, difference


def _from_version_1(state: Mapping[str, Any]) -> dict[str, Any]:
    """There a window is one pool, and has no slices."""

    def layout(saved: Any) -> list[Any]:
        pool_rows, section_rows, call_rows, *parts = saved
        return [pool_rows, 1, section_rows, call_rows, call_rows, *map(layout, parts)]

    migrated = {"window": state["pool"], "order": 1, "layout": layout(state["layout"])}
    return {**state, **migrated, "start": 0, "slice_rows": 0, "check": 0}
