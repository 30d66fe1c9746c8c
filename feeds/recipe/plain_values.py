"""The numbers in a state, to and from JSON. A damaged one is a TypeError or a ValueError."""

from typing import Any

from feeds.order.layout import Layout


def layout_as_json(layout: Layout) -> list[Any]:
    own = [layout.window_rows, layout.pools, layout.section_rows, layout.call_rows]
    return [*own, layout.slice_rows, *map(layout_as_json, layout.parts)]


def layout_from_json(saved: Any, order: int) -> Layout:
    window_rows, pools, section_rows, call_rows, slice_rows, *parts = saved
    return Layout(
        window_rows=count_from_json(window_rows, least=1),
        pools=count_from_json(pools, least=1),
        section_rows=count_from_json(section_rows),
        call_rows=count_from_json(call_rows, least=1),
        slice_rows=count_from_json(slice_rows, least=1),
        order=order,
        parts=tuple(layout_from_json(part, order) for part in parts),
    )


def count_from_json(value: Any, least: int = 0) -> int:
    if type(value) is not int or not least <= value < 2**62:
        raise ValueError(f"{value!r} is not a count")
    return value
