"""A user's own `Stage`, as one that tasks can run."""

from collections.abc import Mapping

from feeds.core.declaring import declared_schema
from feeds.core.errors import RecipeError, one_of
from feeds.core.schema import Schema, column_names, field_named, require_columns, with_members
from feeds.stages.base import Spec, Stage
from feeds.stages.functions import Function


class Applied(Function):
    def __init__(self, stage: Stage, ordinal: int) -> None:
        if not isinstance(stage, Stage):
            raise RecipeError(f"apply takes an instance of feeds.Stage, not {stage!r:.80}.")
        one_of(f"The rows of {type(stage).__name__}", stage.rows, ("same", "fewer", "any"))
        super().__init__("apply", stage, stage.rows, stage.seed, ordinal)
        self._stage, self._label = stage, f"apply({stage})"
        self._specs: dict[tuple[object, ...], Spec] = {}

    def spec(self, schema: Schema) -> Spec:
        # A task has only the columns in use, and the stage must not see the others go.
        key = tuple(schema.items())
        for known, spec in self._specs.items():
            if known == key or (spec.reads is not None and set(key) < set(known)):
                return spec
        self._specs[key] = spec = self._checked(self._stage.spec(dict(schema)), schema)
        return spec

    def _checked(self, said: Spec, schema: Schema) -> Spec:
        if not isinstance(said, Spec):
            raise RecipeError(f"{self}: spec must return a feeds.Spec, not {said!r:.80}.")
        reads = (
            None
            if said.reads is None
            else with_members(schema, column_names(said.reads, str(self)))
        )
        drops = with_members(schema, column_names(said.drops, str(self))) if said.drops else ()
        for name in schema if reads is None else reads:
            field_named(schema, name, str(self))
        require_columns(schema, drops, str(self))
        writes: Mapping[str, object] | None = said.writes
        if self.rows == "fewer":
            if writes or drops:
                raise RecipeError(f'{self} has rows="fewer", so it writes and drops no column.')
            return Spec(reads=reads, writes={})
        return Spec(
            reads=reads,
            writes=None if writes is None else declared_schema(writes, f"{self}: writes"),
            drops=list(schema) if self.rows == "any" else drops,
        )

    def __str__(self) -> str:
        return self._label
