"""What decoders share: where the bytes are, and what becomes of a bad file."""

import importlib.util
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from feeds.columns.base import Column
from feeds.columns.files import Files
from feeds.columns.rows import Rows
from feeds.columns.text import Text
from feeds.core.errors import DataError, RecipeError, one_of
from feeds.core.schema import Schema, field_named, require_unused, with_members
from feeds.stages.base import Context, Spec
from feeds.stages.measured import MeasuredStage

PIECE_BYTES = 4 << 20


class DecodingStage(MeasuredStage):
    """Replaces a column of bytes, or Hugging Face's struct of `bytes` and `path`."""

    gains_by_threads = True

    call: str
    extra: str
    modules: tuple[str, ...]  # that the extra installs

    def __init__(self, column: str, on_error: str) -> None:
        if not isinstance(column, str):
            raise RecipeError(f"{self.call} takes one column's name first, not {column!r:.80}.")
        one_of(f"{self.call}'s on_error", on_error, ("raise", "skip"))
        if missing := [name for name in self.modules if not importlib.util.find_spec(name)]:
            raise RecipeError(
                f"{self.call} needs {' and '.join(missing)}. On every node, run: "
                f'pip install "ray-feeds[{self.extra}]"'
            )
        self._column, self._on_error = column, on_error
        self.rows = "fewer" if on_error == "skip" else "same"

    @abstractmethod
    def fields(self) -> Schema:
        """The columns that it makes."""

    @abstractmethod
    def decoder(self, context: Context) -> Callable[[Any], Any]:
        """What decodes the rows of one run, in turn. Any exception stands for a bad file."""

    @abstractmethod
    def columns(self, decoded: list[Any]) -> dict[str, Column]: ...

    def spec(self, schema: Schema) -> Spec:
        if (field := field_named(schema, self._source(schema), self.call)).dtype != "bytes" or (
            field.shape
        ):
            raise RecipeError(
                f"{self.call}: column {self._column!r} holds {field}, not one file's bytes. For "
                "files on a disk or in a bucket, start from read_files."
            )
        members, writes = with_members(schema, [self._column]), self.fields()
        require_unused(schema, writes.keys() - {self._column}, self.call)
        return Spec(reads=members, writes=writes, drops=set(members) - {self._column})

    def run(self, pieces: Iterator[Rows], context: Context) -> Iterator[Rows]:
        decode = self.decoder(context)
        for rows in pieces:
            if self._source(rows.columns) in rows.columns:
                yield from self._decoded(rows, decode, context)
            else:  # nothing uses the result
                yield rows

    def _decoded(
        self, rows: Rows, decode: Callable[[Any], Any], context: Context
    ) -> Iterator[Rows]:
        others = rows.columns.keys() - set(with_members(rows.columns, [self._column]))
        decoded, is_good = [], np.ones(len(rows), bool)
        start = nbytes = 0
        for row, data in enumerate(_contents(rows[self._source(rows.columns)])):
            try:
                decoded.append(decode(data))
                nbytes += decoded[-1].nbytes
            except (MemoryError, ImportError):  # these go by the machine, and not by the file
                raise
            except Exception as error:
                is_good[row] = False
                self._refuse(rows, row, data, error, context)
            if nbytes < PIECE_BYTES and row + 1 < len(rows):
                continue
            kept, mask = rows.take(slice(start, row + 1)), is_good[start : row + 1]
            if self.rows == "fewer":
                context.tally.note(str(self), mask)
                context.tally.drop(self.call, len(mask) - len(decoded))
            if decoded:
                kept = kept if mask.all() else kept.take(np.flatnonzero(mask))
                made = self.columns(decoded)
                names = (n if n in others else self._column for n in rows.columns)
                columns = {name: made[name] if name in made else kept[name] for name in names}
                yield self.measured(kept.with_columns(columns | made), context)
            decoded, start, nbytes = [], row + 1, 0

    def _refuse(self, rows: Rows, row: int, data: Any, error: Exception, context: Context) -> None:
        source = rows[self._source(rows.columns)]
        paths = source.paths if isinstance(source, Files) else None
        named = paths or rows.columns.get(f"{self._column.removesuffix('.bytes')}.path")
        name = named.values[row].as_py() if isinstance(named, Text) else None
        file = repr(name) if name else f"a row of column {self._column!r}"
        reason = "it is null" if data is None else error if len(data) else "it is empty"
        text = f"{self.call} cannot decode {file}{'' if paths else rows.where}: {reason}"
        if self.rows != "fewer":
            raise DataError(
                f'{text.rstrip(".")}. Mend or remove it, or pass on_error="skip".'
            ) from error
        context.tally.warn(
            f"bad files of {self}",
            f"{text.rstrip('.')}. It is skipped, like any other such file; "
            'loader.stats()["dropped"] counts them.',
        )

    def _source(self, columns: Any) -> str:
        in_struct = f"{self._column}.bytes"
        return in_struct if self._column not in columns and in_struct in columns else self._column


def _contents(column: Column) -> Iterator[Any]:
    if isinstance(column, Files):
        return column.contents()
    plain = column.expand()
    assert isinstance(plain, Text)
    return (value.as_py() for value in plain.values)
