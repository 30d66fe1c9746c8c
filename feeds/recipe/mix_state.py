"""What a state holds of a mix: each feed's cursor, and enough to know the feed again."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from feeds.order.cursor import Cursor, Place, Standing
from feeds.order.layout import Layout
from feeds.recipe.identity import Identity
from feeds.recipe.mixing import FeedHasLeft, after, carried_over
from feeds.recipe.plain_values import count_from_json, layout_as_json, layout_from_json
from feeds.recipe.recipe import Mix, Recipe


def mix_as_json(identity: Identity, cursor: Cursor) -> dict[str, Any]:
    own, of_feeds = identity.digests_of_mix
    return {
        "digest": own,
        "feeds": [list(entry) for entry in of_feeds.items()],
        "standing": _standing_as_json(cursor.standing),
        "passed": [list(pair) for pair in cursor.passed],
        "absent": json.loads(cursor.standing.absent or "[]"),
    }


class SavedMix:
    """Reading it raises KeyError, TypeError or ValueError if it is damaged."""

    def __init__(self, state: Mapping[str, Any], cursor: Cursor, layout: Layout) -> None:
        saved, (self._label, *_) = state["mix"], state["recipe"]
        self._digest = str(saved["digest"])
        self._digests = {str(name): str(digest) for name, digest in saved["feeds"]}
        self._names = list(self._digests)
        self._layout, self._layouts = layout, dict(zip(self._names, layout.parts, strict=True))
        self._absent: dict[str, Place] = {}
        for name, digest, own, place in saved["absent"]:
            self._digests[name], self._layouts[name] = digest, layout_from_json(own, layout.order)
            self._absent[name] = _place_from_json(place)
        standing = _standing_from_json(saved["standing"])
        passed = tuple((count_from_json(a), count_from_json(b)) for a, b in saved["passed"])
        if {len(standing.places), len(passed)} - {0, len(self._names)}:
            raise ValueError("another number of cursors than of feeds")
        self._cursor = cursor._replace(standing=standing, passed=passed)

    def carried_to(
        self, recipe: Recipe, mix: Mix, identity: Identity, found: str | None
    ) -> tuple[Cursor, Layout, str | None]:
        """With what is left of the difference that was `found`, if weights and feeds may change."""
        if found and (difference := self._difference(recipe, identity, found)):
            return self._cursor, self._layout, difference
        try:
            return (*self._carried(recipe, mix), None)
        except FeedHasLeft as reason:
            return self._cursor, self._layout, str(reason)

    def _difference(self, recipe: Recipe, identity: Identity, found: str) -> str | None:
        own, of_feeds = identity.digests_of_mix
        if self._label == identity.recipe[0]:  # the same feeds and weights
            return found
        if own != self._digest:
            return "another mix: its seed, its by= or a stage after it differs."
        for name, digest in of_feeds.items():
            if self._digests.get(name, digest) != digest:
                return f"another mix: its feed {name!r} had other data or other stages."
        if self._cursor.standing.places and any(stage.limits_rows for stage in recipe.stages):
            return "a mix of other feeds or weights, of which take keeps other rows."
        return None

    def _carried(self, recipe: Recipe, mix: Mix) -> tuple[Cursor, Layout]:
        parts = [self._layouts.get(name) for name in mix.parts]
        defaults = recipe.default_layout().parts if None in parts else parts
        layouts = tuple(filter(None, (a or b for a, b in zip(parts, defaults, strict=True))))
        cursor = carried_over(self._cursor, self._names, self._absent, mix)
        old, passed = self._cursor.standing, self._cursor.passed or [(0, 0)] * len(self._names)
        places = zip(self._names, old.places, passed, strict=False)
        reached = {name: after(place, *pair) for name, place, pair in places}
        absent = [
            [name, self._digests[name], layout_as_json(self._layouts[name]), _place_as_json(place)]
            for name, place in (self._absent | reached).items()
            if name not in mix.parts
        ]
        standing = cursor.standing._replace(absent=json.dumps(absent) if absent else "")
        return cursor._replace(standing=standing), replace(self._layout, parts=layouts)


def _standing_as_json(standing: Standing) -> list[Any]:
    if not standing.places:
        return []
    feeds = zip(standing.weights, standing.places, strict=True)
    own = [standing.goes_round, standing.clock, standing.until, standing.rows]
    return [*own, *([weight, *_place_as_json(place)] for weight, place in feeds)]


def _place_as_json(place: Place) -> list[Any]:
    return [*place[:-1], _standing_as_json(place.inner)]


def _standing_from_json(saved: Any) -> Standing:
    if saved == []:
        return Standing()
    goes_round, clock, until, rows, *feeds = saved
    weights = tuple(float(weight) for weight, *_ in feeds)
    if not all(0 <= weight < math.inf for weight in weights) or not any(weights):
        raise ValueError(f"{weights} are no weights")
    places = tuple(_place_from_json(place) for _, *place in feeds)
    clock, until, rows = map(count_from_json, (clock, until, rows))
    return Standing(places, weights, bool(goes_round), clock, until, rows)


def _place_from_json(saved: Any) -> Place:
    *counts, inner = saved
    fields = zip(Place._fields[:-1], map(count_from_json, counts), strict=True)
    return Place(**dict(fields), inner=_standing_from_json(inner))
