"""What follows from a mix's recipe: how its feeds run, and how a run goes on with other weights."""

from dataclasses import replace
from typing import NamedTuple

from feeds.core.warning import warn
from feeds.order.cursor import Cursor, Place, Standing
from feeds.recipe.recipe import Link, Mix, Recipe
from feeds.stages.base import NativeStage


class FeedHasLeft(Exception):
    """The rest of the cursor's window cannot be made without it."""


class Trace(NamedTuple):
    """A cursor after the stages that follow a mix tells which of its rows were used."""

    columns: tuple[str, ...] = ()  # that `pack` cuts, if it is one of them,
    width: int = 0  # into rows of this length


def trace_of(recipe: Recipe, mix: Mix) -> Trace | None:
    if recipe.batching and recipe.batching.bucket:
        return None
    choosing = [index for index, stage in enumerate(recipe.stages) if stage.orders_rows]
    if not choosing:
        return Trace()
    if len(choosing) > 1 or not (cut := recipe.stages[choosing[0]].cuts_in_order):
        return None
    trace = Trace(*cut)
    for stage, schema in zip(recipe.stages[: choosing[0]], recipe.schemas, strict=False):
        writes = None if schema is None else stage.spec(schema).writes
        if writes is None or not writes.keys().isdisjoint(trace.columns):
            return None
    is_measured = (mix.by or trace.columns[0]) in trace.columns
    return trace if is_measured and mix.schema.keys() >= set(trace.columns) else None


def with_early_shuffle(recipe: Recipe) -> Recipe:
    """The same rows in the same order, but a tokenizer before `shuffle` runs on slices."""
    if not recipe.shuffle:
        return recipe
    links, first = recipe.links, (shuffle := recipe.stages.index(recipe.shuffle))
    while first > recipe.chunk_stages and _commutes(links[first - 1].stage):
        first -= 1
    if not any(link.stage.is_costly for link in links[first:shuffle]):
        return recipe
    early = Link(recipe.shuffle, recipe.schemas[first])
    moved = replace(
        recipe, links=(*links[:first], early, *links[first:shuffle], *links[shuffle + 1 :])
    )
    return moved if moved.pool_stages <= shuffle else recipe


def _commutes(stage: NativeStage) -> bool:
    return stage.rows == "same" and not stage.function and not stage.varies_by_epoch


def reweighted(standing: Standing, mix: Mix) -> Standing:
    """The same rows are next, and the mix's weights count from them on."""
    places = tuple(place._replace(drawn=0) for place in standing.places)
    return standing._replace(
        places=places, weights=mix.draws, goes_round=bool(mix.weights), clock=0, until=0
    )


def carried_over(cursor: Cursor, names: list[str], absent: dict[str, Place], mix: Mix) -> Cursor:
    """A cursor of a mix of the feeds with these names, as one of `mix`."""
    if not (old := cursor.standing).places:
        return cursor
    fresh = dict(zip(mix.parts, mix.start(cursor.epoch).places, strict=True))
    places = fresh | absent | dict(zip(names, old.places, strict=True))
    weights = dict(zip(names, old.weights, strict=True))
    standing = old._replace(
        places=tuple(places[name] for name in mix.parts),
        weights=tuple(weights.get(name, 0.0) for name in mix.parts),
    )
    passed = dict(zip(names, cursor.passed, strict=False))
    gone = [name for name, weight in weights.items() if weight and name not in mix.parts]
    if not gone and (standing.weights, old.goes_round) == (mix.draws, bool(mix.weights)):
        own = tuple(passed.get(name, (0, 0)) for name in mix.parts) if passed else ()
        return cursor._replace(standing=standing, passed=own)
    if passed or not (cursor.used or cursor.start):
        moved = (after(places[name], *passed.get(name, (0, 0))) for name in mix.parts)
        standing = reweighted(standing._replace(places=tuple(moved)), mix)
        return Cursor(cursor.epoch, cursor.window + 1, row=cursor.row, standing=standing)
    if gone:
        raise FeedHasLeft(
            f"a mix with feed {gone[0]!r}, whose rows the stages after the mix have regrouped with "
            "others that are still to come. To go on without it, give it a weight of 0."
        )
    warn(
        "The mix's new weights hold from its next window on, because the stages after it have "
        "regrouped the rows of this one. A window has up to about 128 MiB of rows."
    )
    return cursor._replace(standing=standing)


def after(place: Place, rows: int, items: int) -> Place:
    """So many rows, and items of the next, later."""
    return place._replace(skip=place.skip + rows, items=items + (0 if rows else place.items))
