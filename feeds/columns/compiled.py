"""When to use `kernels`. Compiling costs a process a second and 100 MB, so small jobs never do."""

import contextlib
from functools import cache
from typing import Any

from feeds.core.lazy import without_collections

MIN_ROWS = 100_000  # fewer stay in the CPU's cache, where numpy does as well
MAX_ROWS = 2**31 - 1
ROWS_BEFORE_COMPILING = 4_000_000  # counted for each wide column; such a job is likely to go on
MIN_BYTES = 1 << 20
BYTES_BEFORE_COMPILING = 1 << 30

_rows_seen = _bytes_seen = 0


def kernels_for(rows: int, *, is_slight: bool = False) -> Any:
    """The module for a shuffle, or None where numpy should do the work.

    A slight gain is no reason to compile.
    """
    global _rows_seen
    if not MIN_ROWS <= rows <= MAX_ROWS:
        return None
    _rows_seen += 0 if is_slight else rows
    return _usable() if _rows_seen > ROWS_BEFORE_COMPILING else None


def kernels_for_batches(nbytes: int | None = None) -> Any:
    """The same for writing out that many bytes, or for work that serves such writes."""
    global _bytes_seen
    if nbytes is not None and nbytes < MIN_BYTES:
        return None
    _bytes_seen += nbytes or 0
    return _usable() if _bytes_seen > BYTES_BEFORE_COMPILING else None


def _usable() -> Any:
    return kernels if (kernels := _loaded()) and kernels.can_compile else None


@cache
def _loaded() -> Any:
    # numba is an extra, and fails in many ways beside a numpy that it does not know.
    with contextlib.suppress(Exception), without_collections():
        from feeds.columns import kernels

        return kernels
    return None
