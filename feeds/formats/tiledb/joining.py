"""The chunks that joined arrays share."""

from collections.abc import Sequence

from feeds.core.errors import DataError
from feeds.formats.tiledb.cutting import KeyRange
from feeds.formats.tiledb.matrix import SparseMatrix
from feeds.formats.tiledb.member import MemberArray
from feeds.formats.tiledb.table import SparseTable


def shared_chunks(members: Sequence[MemberArray]) -> list[KeyRange]:
    """The cut follows the tiles of the array with the widest rows. One array is a join too."""
    _require_one_unit(members)
    row_bytes = 8 + sum(member.row_bytes for member in members)
    widest = max(members, key=lambda member: (member.row_bytes, member.identity))
    tables = [member for member in members if isinstance(member, SparseTable)]
    step = min((table.chunk_rows(row_bytes) for table in tables), default=0)
    counted: dict[MemberArray, list[KeyRange]] = {
        table: table.count(step) for table in tables if table.runs is None or table.runs[1:]
    }
    # Tables with gaps or duplicates are cut by their counts, so that gaps make no tiny chunks.
    by_count = len(counted) == len(members) and any(t.runs is None or t.runs[1:] for t in tables)
    first = members[0]
    if by_count:
        others: list[MemberArray] = [t for t in tables if t.keys_digest != tables[0].keys_digest]
    else:
        others = [one for one in members[1:] if one.runs is None or one.runs != first.runs]
    if others:
        raise _different_rows(first, others[0])
    chunks = counted[widest] if by_count else widest.chunks(row_bytes)
    for member in members:
        chunks = member.refined(chunks)
    return chunks


def _require_one_unit(members: Sequence[MemberArray]) -> None:
    by_unit = {member.key.own.time: member.uri for member in members if member.key.own.time}
    if len(by_unit) > 1:
        found = " and ".join(f"{unit} in {uri}" for unit, uri in by_unit.items())
        raise DataError(
            f"Joined arrays need the same rows, but the first dimension is {found}. Write them "
            "with one unit."
        )


def _different_rows(one: MemberArray, other: MemberArray) -> DataError:
    remedy = "Write the same coordinates to both."
    if isinstance(one, SparseMatrix) or isinstance(other, SparseMatrix):
        remedy = "If the sparse array starts or ends with empty rows, give its shape=."
    return DataError(
        f"Joined arrays need the same rows, but {one.uri} has {one.extent} and {other.uri} has "
        f"{other.extent}. {remedy}"
    )
