"""Progress lines for slow steps, sent to the `meshloom` logger."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("meshloom")


@contextmanager
def step(doing: str, after_seconds: float = 1.0) -> Iterator[None]:
    """Log `doing` if the body is still running after a second."""
    timer = threading.Timer(after_seconds, log.info, ["%s ...", doing])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def show() -> None:
    """Prints progress on standard error."""
    log.handlers = [logging.StreamHandler()]
    log.setLevel(logging.INFO)
