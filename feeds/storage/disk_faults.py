"""What an error from the operating system means, and waiting out those that pass."""

import errno
import os
import time
from collections.abc import Callable
from typing import TypeVar

from feeds.core.errors import DataError, StorageError
from feeds.storage.base import AccessError

T = TypeVar("T")

PAUSES = (0.02, 0.2, 2.0)  # seconds; a network mount does the longer waiting itself
FULL = {errno.ENOSPC, errno.EDQUOT}
PASSING = {
    *(errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.EBUSY, errno.ENOLCK),
    *(errno.ENOTCONN, errno.ECONNABORTED, errno.ECONNREFUSED, errno.ECONNRESET),
    *(errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH),
    *(errno.EMFILE, errno.ENFILE, errno.ENOMEM),
}


def disk_error(verb: str, path: str, error: OSError) -> DataError:
    failed = f"Cannot {verb} {path}: {os.strerror(error.errno) if error.errno else error}."
    if error.errno in FULL:
        return StorageError(f"{failed} Free some space there, and try again.")
    if error.errno in PASSING:
        return StorageError(f"{failed} Check the disk or its mount, and try again.")
    return AccessError(f"{failed} Check the path and its permissions.")


def retried(verb: str, path: str, action: Callable[[], T]) -> T:
    """The result of `action`, which must be safe to repeat."""
    pauses = iter(PAUSES)
    while True:
        try:
            return action()
        except OSError as error:
            if error.errno not in PASSING or (pause := next(pauses, None)) is None:
                raise disk_error(verb, path, error) from None
        time.sleep(pause)
