"""Stages in whose arguments a struct's name stands for its fields."""

from abc import abstractmethod
from collections.abc import Collection

from feeds.core.schema import Schema, structs_of
from feeds.stages.base import NativeStage


class NamingStage(NativeStage):
    @property
    @abstractmethod
    def named(self) -> Collection[str]:
        """The columns and structs that the user named."""

    def inputs(self, wanted: set[str] | None, schema: Schema | None) -> set[str] | None:
        # Were a column "x" left out beside "x.1", the rows would show a struct "x".
        if (needed := super().inputs(wanted, schema)) is None or schema is None:
            return needed
        return needed | (structs_of(needed).keys() & schema.keys()).intersection(self.named)
