"""What the exact searches share: a formula's clauses, and a safe way to run PySAT."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from itertools import combinations
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")


class Cnf:
    """Variables count from 1, and a negative literal is a variable's negation."""

    def __init__(self) -> None:
        self.top = 0
        self.clauses: list[list[int]] = []

    def variable(self) -> int:
        self.top += 1
        return self.top

    def at_most(self, bound: int, literals: list[int]) -> None:
        """A few literals get a clause for each set that is too many, and more get a sequential counter."""
        from pysat.card import CardEnc

        if len(literals) <= max(bound + 2, 6):
            self.clauses += [[-literal for literal in group] for group in combinations(literals, bound + 1)]
        else:
            encoded = CardEnc.atmost(literals, bound, top_id=self.top)
            self.top = max(self.top, encoded.nv)
            self.clauses += encoded.clauses


def interruptible(search: Callable[Arguments, Answer]) -> Callable[Arguments, Answer]:
    """In the main thread PySAT takes Ctrl-C over and jumps out of its handler, which can leave malloc locked for good.
    So the search gets a thread of its own. Ctrl-C is then the usual KeyboardInterrupt, once its budget is spent."""

    @wraps(search)
    def in_a_thread(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Answer:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(search, *args, **kwargs).result()

    return in_a_thread
