"""What a loop's text shows of its end. The rules know no syntax: each interpreter reads the names off its own."""

from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple


class Effect(NamedTuple):
    """The names that a statement may change, itself or in its blocks, and those that it reads itself."""

    written: Set[str]
    read: Set[str]


class SureIterations(NamedTuple):
    """With some variables, a loop turns at least `count_in(variables)` times, and each turn runs the loops `inner`."""

    count_in: Callable[[Any], int]
    inner: tuple["SureIterations", ...]

    def steps(self, variables: Any) -> int:
        turns = self.count_in(variables)
        return turns * (1 + sum(each.steps(variables) for each in self.inner)) if turns > 0 else 0


def is_endless(tested: Set[str], written: Set[str], may_leave: bool, recedes: bool = False) -> bool:
    """Whether a loop that turns once turns for ever: its test is fixed, or its counter `recedes` from its bound."""
    return not may_leave and (recedes or tested.isdisjoint(written))


def deciders(tested: Set[str], effects: Sequence[Effect]) -> set[str]:
    """The names whose values can reach those that a loop tests."""
    names = set(tested)
    while not (more := {name for written, read in effects if written & names for name in read}) <= names:
        names |= more
    return names
