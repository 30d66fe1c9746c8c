"""A place in the sequence of rows."""

from typing import NamedTuple


class Standing(NamedTuple):
    """Where a window of a mix begins. With no places, that is the start of an epoch."""

    places: tuple["Place", ...] = ()
    weights: tuple[float, ...] = ()  # that the window goes by; 0 for a feed that it does not draw
    goes_round: bool = False  # without it, each feed is spread evenly over the rest of the epoch
    clock: int = 0  # the moments of its rows begin here,
    until: int = 0  # and end here; 0 where that is yet to be worked out
    rows: int = 0  # of the epoch before it
    absent: str = ""  # what a state said of feeds that have left, in case they come back


class Place(NamedTuple):
    """The next row of one feed in a mix. The first seven fields are those of its own cursor."""

    epoch: int = 0
    window: int = 0
    used: int = 0
    row: int = 0
    start: int = 0
    slice_rows: int = 0
    check: int = 0
    lap: int = 0  # the epochs of its own that it has been through in this one of the mix
    drawn: int = 0  # rows or items, since the weights last changed
    skip: int = 0  # rows from here on that were delivered under earlier weights,
    items: int = 0  # and items of the one after those, which `pack` had begun
    inner: Standing = Standing()  # of a feed that is a mix itself


class Cursor(NamedTuple):
    """The next row to deliver."""

    epoch: int = 0
    window: int = 0
    used: int = 0  # rows before it that came of the window from `start` on
    row: int = 0  # rows of the epoch before it
    start: int = 0  # where in the window its slice begins; 0 in a feed without slices
    slice_rows: int = 0  # the size of that window's slices
    check: int = 0  # a digest of what decided the order there; 0 for none
    standing: Standing = Standing()
    # For each feed of a mix, its rows of the window before the cursor, and items of its next row.
    # Nothing, where the stages after the mix do not let that be known.
    passed: tuple[tuple[int, int], ...] = ()
