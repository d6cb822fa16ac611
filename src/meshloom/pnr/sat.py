"""Ctrl-C inside PySAT."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")


def interruptible(search: Callable[Arguments, Answer]) -> Callable[Arguments, Answer]:
    """In the main thread PySAT takes Ctrl-C over and jumps out of its handler, which can leave malloc locked for good.
    So the search gets a thread of its own. Ctrl-C is then the usual KeyboardInterrupt, once its budget is spent."""

    @wraps(search)
    def in_a_thread(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Answer:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(search, *args, **kwargs).result()

    return in_a_thread
