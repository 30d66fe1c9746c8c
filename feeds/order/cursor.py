"""A place in the sequence of rows."""

from typing import NamedTuple


class Cursor(NamedTuple):
    """The next row to deliver."""

    epoch: int = 0
    pool: int = 0
    used: int = 0  # rows of that pool before it
    row: int = 0  # rows of the epoch before it; decides which rank gets it
