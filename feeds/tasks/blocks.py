"""A stream of rows as rounds: many batches in one go, cut into a block for each node."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from feeds.columns.rows import Rows, concat_rows
from feeds.core.tally import Tally
from feeds.order.arrays import Array, offsets_of
from feeds.order.dealing import Seating
from feeds.tasks.rounds import Header, Key, Round

BLOCK_BYTES = 16 << 20  # Ray Data passes a few hundred blocks a second, so they must be large
MAX_ROUND_BYTES = 256 << 20
NO_ROWS = Rows({}, 0)


class Piece(NamedTuple):
    rows: Rows
    sizes: Array | None = None  # of its batches, under `bucket`
    mark: tuple[int, int, int] | None = None  # the start, size and check of a slice that it begins


def rounds_of(
    pieces: Iterator[Piece], whole: Header, tally: Tally, seating: Seating, block_bytes: int = 0
) -> Iterator[Round]:
    """`whole` tells where the pieces begin and end. Rows before an error still come out."""
    target = min((block_bytes or BLOCK_BYTES) * seating.nodes, MAX_ROUND_BYTES)
    held: list[Piece] = []
    key = end = whole.key
    mark, nbytes = None, 0

    def made(next_key: Key, *, is_last: bool) -> Round:
        if mark and held and not held[0].mark:  # the slice began in an earlier round
            held[0] = held[0]._replace(mark=mark)
        header = replace(whole, key=key, next_key=next_key, is_last=is_last, tally=tally.drain())
        return _round(held, header, seating)

    try:
        for piece in pieces:
            end = end._replace(start=piece.mark[0], offset=0) if piece.mark else end
            if held and nbytes + piece.rows.nbytes > target:
                yield made(end, is_last=False)
                mark = next((one.mark for one in reversed(held) if one.mark), None)
                key, held, nbytes = end, [], 0
            held.append(piece)
            nbytes += piece.rows.nbytes
            end = end._replace(offset=end.offset + len(piece.rows))
    except Exception:
        if held:
            yield made(end, is_last=False)
        raise
    yield made(whole.next_key, is_last=True)


def expanded(piece: Piece) -> Iterator[Piece]:
    """The piece with plain columns, a block's worth at a time."""
    rows, sizes, _ = piece
    bounds = np.arange(len(rows) + 1) if sizes is None else offsets_of(sizes)
    units = len(bounds) - 1
    step = max(units * BLOCK_BYTES // max(rows.expanded_bytes, 1), 1)
    for start in range(0, units, step):
        stop = min(start + step, units)
        part = rows.take(slice(int(bounds[start]), int(bounds[stop]))).expand()
        yield Piece(part, None if sizes is None else sizes[start:stop])


def _round(pieces: list[Piece], header: Header, seating: Seating) -> Round:
    if not pieces:
        return Round(replace(header, width=seating.ranks), [NO_ROWS])
    rows = concat_rows([piece.rows for piece in pieces]).compact()
    firsts = offsets_of(np.array([len(piece.rows) for piece in pieces])).tolist()
    marks = [(first, *one.mark) for first, one in zip(firsts, pieces, strict=False) if one.mark]
    sizes = [piece.sizes for piece in pieces if piece.sizes is not None]
    header = replace(
        header,
        rows=len(rows),
        sizes=np.concatenate(sizes) if sizes else None,
        marks=np.array(marks) if marks else None,
        blocks=seating.nodes,
        width=seating.width,
        nbytes=rows.nbytes,
        expanded_bytes=rows.expanded_bytes,
    )
    if seating.nodes == 1:
        return Round(header, [rows])
    units = (seating.units_of_block(header.units, node) for node in range(seating.nodes))
    return Round(header, [rows.take(header.rows_of_units(own)).compact() for own in units])
