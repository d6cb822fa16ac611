"""Ctrl-C inside PySAT."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

INTERRUPTED = "Caught keyboard interrupt"


@contextmanager
def interruptible() -> Iterator[None]:
    """PySAT takes Ctrl-C over, and jumps out of its handler with an error of its own. This makes that the usual
    KeyboardInterrupt, and gives the signal back to Python, so that the next Ctrl-C works too."""
    try:
        yield
    except Exception as error:
        if str(error) != INTERRUPTED:
            raise
        signal.signal(signal.SIGINT, signal.getsignal(signal.SIGINT))
        if sys.platform != "win32":
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
        raise KeyboardInterrupt from None
