"""What a loop's text shows of its end. The rules know no syntax: each interpreter reads the names off its own."""

from collections.abc import Callable, Set
from typing import Any, NamedTuple


class SureIterations(NamedTuple):
    """With some variables, a loop has at least `count_in(variables)` iterations, and each runs the loops `inner`."""

    count_in: Callable[[Any], int]
    inner: tuple["SureIterations", ...]

    def steps(self, variables: Any) -> int:
        iterations = self.count_in(variables)
        return iterations * (1 + sum(each.steps(variables) for each in self.inner)) if iterations > 0 else 0


def is_endless(tested: Set[str], written: Set[str], may_leave: bool, recedes: bool = False) -> bool:
    """Whether a loop that is entered never ends: its test is fixed, or its counter `recedes` from its bound."""
    return not may_leave and (recedes or tested.isdisjoint(written))
