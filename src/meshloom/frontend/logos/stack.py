"""Room on Python's stack for a deep program."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

_FRAMES = 400_000


@contextmanager
def deep_stack() -> Iterator[None]:
    """Calls between Python functions use no C stack, so only the interpreter's count needs lifting."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, _FRAMES))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
