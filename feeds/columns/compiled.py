"""When to use `kernels`. Compiling costs a process a second and 100 MB, so small jobs never do."""

import contextlib
from functools import cache
from typing import Any

MIN_ROWS = 100_000  # fewer stay in the CPU's cache, where numpy does as well
MAX_ROWS = 2**31 - 1
ROWS_BEFORE_COMPILING = 4_000_000

_rows_seen = 0


def kernels_for(rows: int) -> Any:
    """The module, or None where numpy should do the work."""
    global _rows_seen
    if not MIN_ROWS <= rows <= MAX_ROWS:
        return None
    _rows_seen += rows
    kernels = _loaded() if _rows_seen > ROWS_BEFORE_COMPILING else None
    return kernels if kernels and kernels.can_compile else None


@cache
def _loaded() -> Any:
    # numba is an extra, and fails in many ways beside a numpy that it does not know.
    with contextlib.suppress(Exception):
        from feeds.columns import kernels

        return kernels
    return None
