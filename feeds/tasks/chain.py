"""Stages fused into one function, with only the columns that something uses."""

import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from feeds.columns.rows import Rows, require_same_schema
from feeds.core.schema import Schema, field_named
from feeds.core.tally import Tally
from feeds.recipe.recipe import Step
from feeds.stages.base import Context, NativeStage

T = TypeVar("T")


@dataclass(frozen=True)
class _Link:
    stage: NativeStage
    is_checked: bool  # whether the recipe knew the schema that reaches the stage
    kept: frozenset[str] | None  # the columns that are used after it; None for all


class Chain:
    """Runs `steps` on rows of `schema`, to make the `wanted` columns (None for all)."""

    def __init__(
        self, schema: Schema | None, steps: Sequence[Step], wanted: Collection[str] | None
    ) -> None:
        schemas = [schema, *(step.schema for step in steps)]
        links: list[_Link] = []
        needed = None if wanted is None else set(wanted)
        for step, before in zip(reversed(steps), reversed(schemas[:-1]), strict=True):
            kept = None if needed is None else frozenset(needed)
            links.insert(0, _Link(step.stage, before is not None, kept))
            needed = step.stage.inputs(needed, before)
        self._links = links
        self.reads: list[str] | None = None  # None for all
        if schema is not None:
            self.reads = [name for name in schema if needed is None or name in needed]
            for name in self.reads:
                field_named(schema, name, "read")
        elif not links and needed is not None:
            self.reads = sorted(needed)

    def run(self, pieces: Iterator[Rows], context: Context) -> Iterator[Rows]:
        for link in self._links:
            pieces = _through(link, pieces, context)
        return pieces


def timed(pieces: Iterator[T], label: str, tally: Tally) -> Iterator[T]:
    """Books the time spent in `pieces`, less what earlier stages book meanwhile."""

    def next_piece() -> T | None:
        began = time.perf_counter() - sum(tally.seconds.values())
        piece = next(pieces, None)
        own = time.perf_counter() - sum(tally.seconds.values()) - began
        tally.seconds[label] += own
        return piece

    return iter(next_piece, None)  # unlike a generator, it holds no piece while the next is made


def _through(link: _Link, pieces: Iterator[Rows], context: Context) -> Iterator[Rows]:
    label, kept = str(link.stage), link.kept
    if not link.is_checked:
        pieces = _checked(link.stage, pieces)
    made = timed(filter(len, link.stage.run(pieces, context)), label, context.tally)
    return made if kept is None else map(partial(Rows.only, names=kept), made)


def _checked(stage: NativeStage, pieces: Iterator[Rows]) -> Iterator[Rows]:
    """Makes the checks that the recipe could not, because a function hid the schema."""
    first = None
    for rows in pieces:
        if first is None:
            stage.spec(first := rows.schema)
        require_same_schema(first, rows.schema, rows.where)
        yield rows
