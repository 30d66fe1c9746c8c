"""Costly stages whose rows may come out far larger than the schema tells."""

from feeds.columns.rows import Rows
from feeds.stages.base import Context, NativeStage, Trial


class MeasuredStage(NativeStage):
    """Like a user's function, it is tried on a few rows, and slices are sized by what it makes."""

    is_costly = True

    def measured(self, rows: Rows, context: Context) -> Rows:
        context.calls.found.setdefault(str(self), Trial()).nbytes += rows.nbytes
        return rows
