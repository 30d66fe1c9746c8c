"""TileDB's settings, and the one context that a process keeps for each choice of them."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import tiledb

from feeds.core.errors import RecipeError

Settings = tuple[tuple[str, str], ...]

DEFAULTS = {
    # Or TileDB hands its buffers back to the system after each query, and faults them in again.
    "sm.mem.malloc_trim": "false",
    "sm.enable_signal_handlers": "false",  # Ctrl-C is the program's business
    # TileDB-Py's own estimates for cells of varying length are wrong, and fail large reads.
    "py.exact_init_buffer_bytes": "true",
    "py.init_buffer_bytes": str(24 << 20),
    "py.max_incomplete_retries": "6",  # after which a read starts again with larger buffers
    # TileDB 2.30's background merge of tiles has a race that crashes sparse reads (in MergeUnit).
    "sm.query.sparse_global_order.preprocess_tile_merge": "0",
    "sm.fragment_info.preload_mbrs": "true",  # all at once, and not one fragment after another
    # Or it reads all that lies between two tiles, if they are within 20 MB of each other.
    "vfs.min_batch_size": "0",
    "vfs.gcs.request_timeout_ms": "60000",  # how long it retries; its own 3 s end at a few 503s
}
REMOTE_REQUESTS = 32
REMOTE_GAP_BYTES = 64 << 10  # fewer are fetched sooner than a request of their own is answered
CONTEXTS = 64


def context_for(config: Settings, is_remote: bool) -> Any:
    # Footers are fetched on the compute pool, so far away both pools mostly wait.
    threads = REMOTE_REQUESTS if is_remote else _threads()
    pools = {"sm.compute_concurrency_level": threads, "sm.io_concurrency_level": threads}
    settings = DEFAULTS | {key: str(count) for key, count in pools.items()}
    settings["vfs.min_batch_gap"] = str(REMOTE_GAP_BYTES if is_remote else 0)
    chosen = {key: value for key, value in settings.items() if not _in_environment(key)}
    return _context(tuple((chosen | dict(config)).items()), os.getpid())


@lru_cache(maxsize=CONTEXTS)
def files_of(context: Any) -> Any:
    """Each `tiledb.VFS` logs in and connects anew."""
    return tiledb.VFS(ctx=context)


def settings_of(config: Any, call: str) -> Settings:
    if isinstance(config, tiledb.Ctx):
        config = config.config()
    if isinstance(config, tiledb.Config):
        usual = tiledb.Config().dict()
        config = {key: value for key, value in config.dict().items() if usual.get(key) != value}
    if not isinstance(config, Mapping | None):
        raise RecipeError(
            f"{call}: config= takes a dict of TileDB settings, not a {type(config).__name__}."
        )
    settings = {
        str(key): str(value).lower() if isinstance(value, bool) else str(value)
        for key, value in (config or {}).items()
    }
    return tuple(sorted(settings.items()))


def _in_environment(key: str) -> bool:
    return f"TILEDB_{key.upper().replace('.', '_')}" in os.environ


def _threads() -> int:
    """Ray sets OMP_NUM_THREADS to a task's CPUs, so tasks on every core do not oversubscribe."""
    given = os.environ.get("OMP_NUM_THREADS", "")
    return max(int(given), 1) if given.isdecimal() else min(os.cpu_count() or 1, 16)


@lru_cache(maxsize=CONTEXTS)
def _context(settings: Settings, process: int) -> Any:
    with _starting_batch_threads():
        return tiledb.Ctx(tiledb.Config(dict(settings)))


@contextlib.contextmanager
def _starting_batch_threads() -> Iterator[None]:
    """Threads that start meanwhile never preempt the one that wakes them.

    A query runs its own pieces of work, but spins if one of TileDB's threads has taken them first.
    """
    is_changed = False
    with contextlib.suppress(AttributeError, OSError):  # not Linux, or not allowed
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            is_changed = True
    try:
        yield
    finally:
        if is_changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
