"""The sparse TileDB array in which a Stitcher's pieces wait.

Format 1: the dimension `piece` is a piece's number, and the attribute `cells` its bytes, in
row-major order and little-endian. Each `add` is one fragment, which TileDB commits whole or not at
all, and of two cells with one number it shows the later. So writers need no lock and no recovery.
A metadata entry, `feeds.stitch.<digest>`, holds JSON that says what the pieces are.

Format 2 adds `margin` to that JSON, and is written only for pieces that have one.
"""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tiledb

from feeds.core.errors import DataError, StateError
from feeds.core.versions import readable_version
from feeds.formats.tiledb import native
from feeds.formats.tiledb.address import Address
from feeds.formats.tiledb.buffers import CellType, read_sparse
from feeds.formats.tiledb.fragments import digest, stamps
from feeds.formats.tiledb.native import RawBuffers
from feeds.formats.tiledb.stitched import DESCRIPTION_KEY
from feeds.formats.tiledb.version import now
from feeds.order.arrays import Array, offsets_of

FORMAT = 2
LAST = 2**62  # the largest number; as a timestamp, it shows writers whose clocks are ahead
NUMBERS_AT_A_TIME = 1 << 20

Description = dict[str, Any]


def format_of(description: Description) -> int:
    return FORMAT if "margin" in description else 1


def describe(array: Any, description: Description) -> None:
    """Writers that disagree use different keys, so neither hides the other."""
    text = json.dumps({"format": format_of(description), **description}, sort_keys=True)
    array.meta[DESCRIPTION_KEY + digest(text)] = text


def descriptions_of(address: Address) -> list[Description]:
    with address.errors(), address.open(timestamp=LAST) as array:
        texts = [array.meta[key] for key in array.meta if key.startswith(DESCRIPTION_KEY)]
    found = []
    for text in texts:
        try:
            description = dict(json.loads(text))
            version = description.pop("format")
        except (ValueError, TypeError, KeyError, RecursionError):
            raise damaged(address) from None
        readable_version(version, FORMAT, address.uri, StateError)
        found.append(description)
    return found


def damaged(address: Address) -> StateError:
    return StateError(f"{address.uri} is damaged. Delete it, and add the pieces again.")


@dataclass(frozen=True)
class PieceArray:
    address: Address

    def descriptions(self) -> list[Description]:
        """Empty if there is no array yet; several only if writers disagree."""
        if self.address.kind() != "array":
            return []
        with self.address.errors():
            schema = tiledb.ArraySchema.load(self.address.uri, ctx=self.address.context())
        if not (schema.sparse and schema.domain.has_dim("piece") and schema.has_attr("cells")):
            raise DataError(
                f"Stitcher keeps its pieces in {self.address.uri}, but another array is there. "
                "Move it, or give another out=."
            )
        return descriptions_of(self.address)

    def create(self, description: Description, capacity: int) -> None:
        """Any number of processes may call this at once."""
        uri = self.address.uri
        with self.address.errors("create"):
            if self.address.is_remote:  # objects appear whole, and a second schema does no harm
                self._create_at(uri, description, capacity)
                return
            draft = f"{uri}.{uuid.uuid4().hex}"
            try:
                os.makedirs(os.path.dirname(uri), exist_ok=True)
                self._create_at(draft, description, capacity)
                os.rename(draft, uri)
            except OSError as error:
                if not self.descriptions():
                    raise DataError(
                        f"Cannot create {uri}: {error.strerror}. Delete what is there, or give the "
                        "Stitcher another out=."
                    ) from None
            finally:
                shutil.rmtree(draft, ignore_errors=True)

    def write(self, numbers: Array, pieces: Sequence[Array]) -> None:
        cells = np.concatenate([piece.reshape(-1) for piece in pieces]).view(np.uint8)
        offsets = offsets_of(np.array([piece.nbytes for piece in pieces]))[:-1].view(np.uint64)
        buffers = {"piece": RawBuffers(numbers), "cells": RawBuffers(cells, offsets)}
        with self.address.errors("write"), self.address.open("w") as array:
            native.write(array, None, "GLOBAL_ORDER", buffers)

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        with self.address.errors(), self.address.open(timestamp=LAST) as array:
            yield array

    def seen(self, count: int) -> Array:
        """bool (count,): which pieces are stored."""
        seen = np.zeros(count, bool)
        with self.opened() as array:
            for start in range(0, count, NUMBERS_AT_A_TIME):
                box = ((start, min(start + NUMBERS_AT_A_TIME, count) - 1),)
                seen[read_sparse(array, box, [CellType("piece", "int64", 1)])["piece"].values] = (
                    True
                )
        return seen

    def idle_hours(self) -> float:
        """How long ago the last piece was added."""
        added = [end for _, end in stamps(self.address.names_in("__commits"))]
        return (now() - max(added)) / 3_600_000 if added else 0

    def read(self, array: Any, numbers: Array, sizes: Array) -> list[Array]:
        """The bytes of the pieces with these ascending numbers, which should be `sizes` long."""
        runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
        where = native.subarray(array, ((0, (int(run[0]), int(run[-1]))) for run in runs))
        bounds = offsets_of(sizes)
        found, offsets = np.full(len(numbers), -1), np.zeros(len(numbers), np.uint64)
        cells = np.zeros(bounds[-1], np.uint8)
        # Not ROW_MAJOR, whose reader wants room for the copies that it then leaves out.
        buffers = {"piece": RawBuffers(found), "cells": RawBuffers(cells, offsets)}
        is_complete = native.read_into(array, where, "UNORDERED", buffers)
        if not is_complete and (found < 0).any():
            raise DataError(
                f"TileDB left a read of {self.address.uri} unfinished. Raise sm.mem.total_budget."
            )
        if not is_complete or (found != numbers).any() or (offsets != bounds[:-1]).any():
            raise damaged(self.address)
        return np.split(cells, bounds[1:-1])

    def remove(self) -> None:
        """What an interruption leaves holds no pieces, and is in no later Stitcher's way."""
        if self.address.kind() != "array":
            return
        self.descriptions()  # refuses any other array
        uri, files = self.address.uri, self.address.files()
        with self.address.errors("remove"):
            if not self.address.is_remote:
                files.move_dir(uri, uri := f"{uri}.{uuid.uuid4().hex}")
            for folder in (f"{uri}/__commits", f"{uri}/__fragments", uri):
                if files.is_dir(folder):
                    files.remove_dir(folder)

    def _create_at(self, uri: str, description: Description, capacity: int) -> None:
        context = self.address.for_bookkeeping().context()
        number = tiledb.Dim("piece", (0, LAST), tile=NUMBERS_AT_A_TIME, dtype="int64", ctx=context)
        cells = tiledb.Attr("cells", dtype="uint8", var=True, ctx=context)
        domain = tiledb.Domain(number, ctx=context)
        schema = tiledb.ArraySchema(domain, [cells], sparse=True, capacity=capacity, ctx=context)
        try:
            tiledb.Array.create(uri, schema, ctx=context)
        except tiledb.TileDBError:
            if tiledb.object_type(uri, ctx=context) != "array":
                raise
        with tiledb.open(uri, "w", ctx=context) as array:
            describe(array, description)
