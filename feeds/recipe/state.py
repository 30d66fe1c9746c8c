"""A loader's saved state: where it stands, and in what. docs/loading.md has the format."""

from collections.abc import Mapping
from typing import Any

from feeds.core.errors import StateError
from feeds.core.versions import readable_version
from feeds.order.cursor import Cursor
from feeds.order.layout import ORDER, Layout
from feeds.recipe.identity import Identity

__all__ = ["Identity", "from_state", "to_state"]

VERSION = 2


def to_state(identity: Identity, layout: Layout, cursor: Cursor) -> dict[str, Any]:
    return {
        "version": VERSION,
        **cursor._asdict(),
        "order": layout.order,
        "layout": _layout_as_json(layout),
        "data": [list(entry) for entry in identity.checked_data],
        "recipe": list(identity.recipe),
    }


def from_state(state: object, identity: Identity) -> tuple[Cursor, Layout, str | None]:
    """The state's cursor and layout, and how it differs from `identity`."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise StateError("This is not a loader's state. Pass what state_dict() returned.")
    version = readable_version(state["version"], VERSION, "The state", StateError)
    try:
        state = _from_version_1(state) if version == 1 else state
        cursor = Cursor(*(_count(state[name], least=0) for name in Cursor._fields))
        order = readable_version(state["order"], ORDER, "The state's order", StateError)
        layout = _layout_from_json(state["layout"], order)
        data = [[str(digest), str(told), *map(str, rest)] for digest, told, *rest in state["data"]]
        recipe = [str(call) for call in state["recipe"]]
        if cursor.used > cursor.row:
            raise ValueError("more rows used of the window than of the epoch")
        if cursor.start and (not cursor.slice_rows or cursor.start % cursor.slice_rows):
            raise ValueError("a start within a slice")
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise StateError(
            f"The loader's state is damaged ({error!r}). Use an earlier one."
        ) from None
    differs = identity.difference_from_version_1 if version == 1 else identity.difference
    return cursor, layout, differs(data, recipe)


def _from_version_1(state: Mapping[str, Any]) -> dict[str, Any]:
    """There a window is one pool, and has no slices."""

    def layout(saved: Any) -> list[Any]:
        pool_rows, section_rows, call_rows, *parts = saved
        return [pool_rows, 1, section_rows, call_rows, call_rows, *map(layout, parts)]

    migrated = {"window": state["pool"], "order": 1, "layout": layout(state["layout"])}
    return {**state, **migrated, "start": 0, "slice_rows": 0, "check": 0}


def _layout_as_json(layout: Layout) -> list[Any]:
    own = [layout.window_rows, layout.pools, layout.section_rows, layout.call_rows]
    return [*own, layout.slice_rows, *map(_layout_as_json, layout.parts)]


def _layout_from_json(saved: Any, order: int) -> Layout:
    window_rows, pools, section_rows, call_rows, slice_rows, *parts = saved
    return Layout(
        window_rows=_count(window_rows, least=1),
        pools=_count(pools, least=1),
        section_rows=_count(section_rows, least=0),
        call_rows=_count(call_rows, least=1),
        slice_rows=_count(slice_rows, least=1),
        order=order,
        parts=tuple(_layout_from_json(part, order) for part in parts),
    )


def _count(value: Any, least: int) -> int:
    if type(value) is not int or not least <= value < 2**62:
        raise ValueError(f"{value!r} is not a count")
    return value
