"""Stages fused into one function, with only the columns that something uses."""

import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from feeds.columns.rows import Rows, SchemaCheck
from feeds.core.schema import Schema, field_named
from feeds.core.tally import Tally
from feeds.core.warning import warning_into
from feeds.recipe.recipe import Link
from feeds.stages.base import Context, NativeStage

T = TypeVar("T")


@dataclass(frozen=True)
class _Fused:
    stage: NativeStage
    label: str
    is_checked: bool  # whether the recipe knew the schema that reaches the stage
    kept: frozenset[str] | None  # the columns that are used after it; None for all


class Chain:
    """Runs `links` on rows of `schema`, to make the `wanted` columns (None for all)."""

    def __init__(
        self, schema: Schema | None, links: Sequence[Link], wanted: Collection[str] | None
    ) -> None:
        schemas = [schema, *(link.schema for link in links)]
        self._fused: list[_Fused] = []
        needed = None if wanted is None else set(wanted)
        for link, before in zip(reversed(links), reversed(schemas[:-1]), strict=True):
            kept = None if needed is None else frozenset(needed)
            self._fused.insert(0, _Fused(link.stage, str(link.stage), before is not None, kept))
            needed = link.stage.inputs(needed, before)
        self.reads = None if needed is None else sorted(needed)  # None for all
        if schema is not None:
            self.reads = [name for name in schema if needed is None or name in needed]
            for name in self.reads:
                field_named(schema, name, "read")
        self.stages = [link.stage for link in links]

    @property
    def functions(self) -> list[NativeStage]:
        return [stage for stage in self.stages if stage.function]

    def run(self, pieces: Iterator[Rows], context: Context) -> Iterator[Rows]:
        for fused in self._fused:
            pieces = _through(fused, pieces, context)
        return pieces


def timed(pieces: Iterator[T], label: str, tally: Tally) -> Iterator[T]:
    """Books the time spent in `pieces`, less what earlier stages book meanwhile, and warnings."""

    def next_piece() -> T | None:
        began = time.perf_counter() - sum(tally.seconds.values())
        with warning_into(tally):
            piece = next(pieces, None)
        own = time.perf_counter() - sum(tally.seconds.values()) - began
        tally.seconds[label] += own
        return piece

    return iter(next_piece, None)  # unlike a generator, it holds no piece while the next is made


def _through(fused: _Fused, pieces: Iterator[Rows], context: Context) -> Iterator[Rows]:
    if not fused.is_checked:
        pieces = _checked(fused.stage, pieces)
    made = timed(filter(len, fused.stage.run(pieces, context)), fused.label, context.tally)
    return made if fused.kept is None else map(partial(Rows.only, names=fused.kept), made)


def _checked(stage: NativeStage, pieces: Iterator[Rows]) -> Iterator[Rows]:
    """Makes the checks that the recipe could not, because a function hid the schema."""
    check, is_first = SchemaCheck(), True
    for rows in pieces:
        if is_first:
            stage.spec(rows.schema)
        check(rows)
        is_first = False
        yield rows
