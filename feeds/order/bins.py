"""Which whole sequences share a row."""

import numpy as np

from feeds.order.arrays import Array, offsets_of


def rows_of_sequences(lengths: Array, width: int) -> Array:
    """The row, from 0, that each sequence goes into. Lengths are from 1 to `width`.

    It opens the fewest rows that could hold everything. In each round, every row takes the longest
    sequence that fits it, so the short ones are left to fill the gaps. Saved states rely on this.
    """
    if lengths.sum() <= width:
        return np.zeros(len(lengths), np.int64)
    shortfall = (width - lengths).astype(np.min_scalar_type(width))
    longest_first = np.argsort(shortfall, kind="stable")
    negated, heads, left = np.unique(-lengths[longest_first], return_index=True, return_counts=True)
    rows, leaders = np.empty(len(lengths), np.int64), []
    opened = 0
    while tokens := -int(negated @ left):
        count = -(-tokens // width)
        filling, room = np.arange(opened, opened + count), np.full(count, width)
        is_first_round = True
        while len(filling):
            kinds, ranks = _longest_that_fit(negated, left, room)
            filling, sequences = filling[: len(kinds)], longest_first[heads[kinds] + ranks]
            rows[sequences] = filling
            if is_first_round:
                leaders.append(sequences)
            taken = np.bincount(kinds, minlength=len(left))
            heads, left = heads + taken, left - taken
            room = room[: len(kinds)] + negated[kinds]
            roomiest = np.argsort(-room, kind="stable")
            filling, room, is_first_round = filling[roomiest], room[roomiest], False
        opened += count
    # A row stands where its longest sequence stood, so that a shuffled order stays a random one.
    places: Array = np.argsort(np.argsort(np.concatenate(leaders)))[rows]
    return places


def _longest_that_fit(negated: Array, left: Array, room: Array) -> tuple[Array, Array]:
    """A different sequence for each row, roomiest first, until there is none that fits.

    `left[k]` sequences of length `-negated[k]` wait, longest first. Returns each one's k, and its
    rank among those of its length.
    """
    bounds = offsets_of(left)
    turns = np.arange(len(room))
    wanted = bounds[np.searchsorted(negated, -room)]
    chosen = np.maximum.accumulate(wanted - turns) + turns  # the next, where that one is taken
    chosen = chosen[chosen < bounds[-1]]
    kinds = np.searchsorted(bounds, chosen, "right") - 1
    return kinds, chosen - bounds[kinds]
