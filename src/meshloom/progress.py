"""Slow steps: each sends a progress line to the `meshloom` logger, and is seldom stopped to collect garbage."""

import gc
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("meshloom")

RARE_COLLECTIONS = 400_000, 100
"""Thresholds for `gc`. A run makes many small objects and few cycles, so most collections would find nothing."""


@contextmanager
def step(doing: str, after_seconds: float = 1.0) -> Iterator[None]:
    """Log `doing` if the body is still running after a second."""
    timer = threading.Timer(after_seconds, log.info, ["%s ...", doing])
    timer.daemon = True
    timer.start()
    try:
        with _seldom_collecting():
            yield
    finally:
        timer.cancel()


@contextmanager
def _seldom_collecting() -> Iterator[None]:
    """The caller's own thresholds hold again afterwards."""
    thresholds = gc.get_threshold()
    if not 0 < thresholds[0] < RARE_COLLECTIONS[0]:
        yield
        return
    gc.set_threshold(*RARE_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def show() -> None:
    """Prints progress on standard error."""
    log.handlers = [logging.StreamHandler()]
    log.setLevel(logging.INFO)
