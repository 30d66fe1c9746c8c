"""What a job says when it is stopped."""

import contextlib
import signal
import sys
from collections.abc import Iterator

INTERRUPTED = 128 + signal.SIGINT


@contextlib.contextmanager
def resumable(how: str) -> Iterator[None]:
    """After Ctrl-C, says that the same command goes on, and `how`.

    Ray Train's own handler exits with status 0 and no word, and stays in place after `fit`.
    """
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except (KeyboardInterrupt, SystemExit) as stop:
        if isinstance(stop, SystemExit) and stop.code:
            raise
        print(f"\nStopped. Run the same command again to go on {how}.", file=sys.stderr, flush=True)
        sys.exit(INTERRUPTED)
    finally:
        signal.signal(signal.SIGINT, handler)
