"""The data and the calls that a state must share with the loader that takes it."""

import hashlib
import json
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import islice, zip_longest

import numpy as np

from feeds.recipe.recipe import Mix, Recipe
from feeds.stages.row_ids import RowIds

MAX_RECIPE_BYTES = 480  # per source; with the rest, a state stays under 1 KB a source
MAX_CALL_LENGTH = 100
CHECKED_CHUNKS = 4
ADDED = "+"  # marks a stage that only adds columns: a feed may have more of those than its state


class Identity:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._sources = [source for source, _ in recipe.sources()]
        self.data = [[s.manifest.identity, s.manifest.summary] for s in self._sources]
        self.recipe = self._fitted(_deciding_calls(recipe, set(), sees_all=False))

    @cached_property
    def checked_data(self) -> list[list[str]]:
        """With a checksum of some of each source's stored bytes, which takes a few reads."""
        found = []
        for entry, source in zip(self.data, self._sources, strict=True):
            chunks = len(source.manifest.rows)
            spread = np.linspace(0, chunks - 1, min(chunks, CHECKED_CHUNKS)).astype(int)
            found.append([*entry, source.checksum(spread.tolist())])
        return found

    @cached_property
    def digests_of_mix(self) -> tuple[str, dict[str, str]]:
        """Of what stays when a mix's weights or feeds change: the rest, and each feed."""
        mix, data = self._recipe.source, iter(self.checked_data)
        assert isinstance(mix, Mix)
        calls, of_part = _deciding_stages(self._recipe, set(), sees_all=False)
        of_feeds = {}
        for name, part in mix.parts.items():
            stored = [[digest, check] for digest, _, check in islice(data, len(part.sources()))]
            of_feeds[name] = _digest(json.dumps([stored, _without_added(of_part(part))]))
        return _digest(json.dumps([mix.seed, mix.by, _without_added(calls)])), of_feeds

    def difference(self, data: list[list[str]], recipe: list[str]) -> str | None:
        """What sets a state's data or recipe apart from this one, if anything."""
        calls = _deciding_calls(self._recipe, set(), sees_all=False)
        saved = [call for call in calls if not call.startswith(ADDED) or _short(call) in recipe]
        own = self.recipe if recipe == self.recipe else self._fitted(saved)
        return _other_call(recipe, own) or self.other_data(data)

    def other_data(self, data: list[list[str]]) -> str | None:
        own = self.checked_data if any(len(entry) > 2 for entry in data) else self.data
        for old, new, source in zip(data, own, self._sources, strict=False):
            if old[0] != new[0] or old[2:] != new[2:]:
                now = "as many, but with other contents" if old[1] == new[1] else new[1]
                remedy = source.changed_remedy if old[0] != new[0] else "It was written again."
                return f"other data: it had {old[1]!r}, and this feed has {now}. {remedy}".rstrip()
        return None if len(data) == len(self.data) else "another number of sources."

    def difference_from_version_1(self, data: list[list[str]], recipe: list[str]) -> str | None:
        own = shortened(_calls_in_version_1(self._recipe), 560 * len(self._sources))
        return _other_call(recipe, own) or self.other_data(data)

    def _fitted(self, calls: list[str]) -> list[str]:
        return shortened(calls, MAX_RECIPE_BYTES * len(self._sources))


def shortened(calls: list[str], budget: int) -> list[str]:
    """The calls as they are, or, where they are too long for a state, with digests."""
    short = list(map(_short, calls))
    kept = len(short)
    while len(json.dumps(short[:kept])) > budget - 40:
        kept -= 1
    if kept == len(short):
        return short
    return [*short[:kept], f"{len(short) - kept} more stages {_digest(json.dumps(short[kept:]))}"]


def _deciding_calls(recipe: Recipe, named: set[str], *, sees_all: bool) -> list[str]:
    calls, of_part = _deciding_stages(recipe, named, sees_all=sees_all)
    return [*filter(None, [recipe.source.selection]), *_of_parts(recipe, of_part), *calls]


def _deciding_stages(
    recipe: Recipe, named: set[str], *, sees_all: bool
) -> tuple[list[str], Callable[[Recipe], list[str]]]:
    """The stages that choose or order rows, and those that make the values which they go by.

    It walks backwards. Later stages go by the `named` columns; with `sees_all`, maybe by any. It
    also gives the way to walk on, into the feeds of a mix.
    """
    calls, batching = [], recipe.batching
    if batching and batching.bucket:
        calls.append(_bucket_call(recipe))
        named = named | set(batching.bucket_columns)
    cached = recipe.stages[recipe.placed_stages : recipe.chunk_stages]
    if not recipe.shuffle and any(stage.orders_rows for stage in cached):
        calls.append("cache")  # without it, that stage runs on slices, which a cursor counts in
    for stage, schema in reversed(list(zip(recipe.stages, recipe.schemas, strict=False))):
        if stage.only_drops or isinstance(stage, RowIds):
            continue
        if schema is None:  # nothing is known of its columns
            sees_all = sees_all or bool(named or stage.goes_by_values or stage.group_column)
            if stage.orders_rows or sees_all:
                calls.append(stage.description if sees_all else str(stage))
            continue
        spec = stage.spec(schema)
        writes = None if spec.writes is None else set(spec.writes)
        is_named = bool(named if writes is None else named & writes)
        matters = stage.goes_by_values or is_named or (sees_all and writes != set())
        only_adds = writes is not None and not spec.drops and writes.isdisjoint(schema)
        if matters and only_adds and not is_named and not stage.orders_rows:
            calls.append(ADDED + stage.description)
            continue
        if matters or stage.orders_rows:
            calls.append(stage.description if matters else str(stage))
        if matters and spec.reads is None:
            named, sees_all = set(), True
        elif matters:
            named = stage.inputs(named | (writes or set()) if sees_all else named, schema) or set()
        named = named | set(filter(None, [stage.group_column]))
    if by := recipe.source.by:
        named = named | {by}
    return calls[::-1], partial(_deciding_calls, named=named, sees_all=sees_all)


def _without_added(calls: list[str]) -> list[str]:
    return [call for call in calls if not call.startswith(ADDED)]


def _of_parts(recipe: Recipe, calls_of: Callable[[Recipe], list[str]]) -> Iterator[str]:
    for name, part in recipe.parts.items():
        for call in calls_of(part):
            yield f"{ADDED * call.startswith(ADDED)}{name}: {call.removeprefix(ADDED)}"


def _calls_in_version_1(recipe: Recipe) -> list[str]:
    recipe = recipe.in_order(1)
    source, stages, batching = recipe.source, recipe.stages, recipe.batching
    calls = [
        *filter(None, [source.selection_in_version_1]),
        *_of_parts(recipe, _calls_in_version_1),
    ]
    is_bucketed = bool(batching and batching.bucket)
    unrecorded = ("cache(", "cast(", "rename(", "select(", "stack(", "unflatten(", "with_row_ids(")
    for index, stage in enumerate(stages):
        later = stages[index + 1 :]
        values_matter = is_bucketed or any(s.goes_by_values or s.group_column for s in later)
        if stage.orders_rows or (values_matter and not str(stage).startswith(unrecorded)):
            calls.append(str(stage))
    return [*calls, _bucket_call(recipe)] if is_bucketed else calls


def _bucket_call(recipe: Recipe) -> str:
    batching = recipe.batching
    assert batching
    return f"bucket({batching.bucket!r}, {batching.size}, {batching.max_tokens})"


def _other_call(saved: list[str], own: list[str]) -> str | None:
    for old, new in zip_longest(saved, own, fillvalue="nothing"):
        if old != new:
            old, new = old.removeprefix(ADDED), new.removeprefix(ADDED)
            return f"another recipe: it has {old!r} where this feed has {new!r}."
    return None


def _short(call: str) -> str:
    return call if len(call) <= MAX_CALL_LENGTH else f"{call[:60]}... {_digest(call)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "backslashreplace")).hexdigest()[:12]
