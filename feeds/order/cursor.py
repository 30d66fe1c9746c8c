"""A place in the sequence of rows."""

from typing import NamedTuple


class Cursor(NamedTuple):
    """The next row to deliver."""

    epoch: int = 0
    window: int = 0
    used: int = 0  # rows before it that came of the window from `start` on
    row: int = 0  # rows of the epoch before it
    start: int = 0  # where in the window its slice begins; 0 in a feed without slices
    slice_rows: int = 0  # the size of that window's slices
    check: int = 0  # a digest of what decided the order there; 0 for none
