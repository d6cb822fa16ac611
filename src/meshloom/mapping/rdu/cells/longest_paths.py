"""Earliest times under constraints of the form "this is at least so many cycles after that"."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

Constraint = tuple[Hashable, Hashable, int]
"""An earlier event, a later one, and the cycles between them, which may be negative."""


def earliest(constraints: Sequence[Constraint]) -> dict[Hashable, int] | None:
    """None if some cycle of constraints has a positive length. It is quickest with them in topological order."""
    time: dict[Hashable, int] = defaultdict(int)
    cause: dict[Hashable, Hashable] = {}
    while True:
        moved = None
        for before, after, cycles in constraints:
            if time[before] + cycles > time[after]:
                time[after], cause[after], moved = time[before] + cycles, before, [after]
        if not moved:
            return time
        # Events that set each other's times lie on such a cycle.
        event, seen = moved[0], set()
        while event in cause:
            if event in seen:
                return None
            seen.add(event)
            event = cause[event]


def slacks(constraints: Sequence[Constraint]) -> list[float]:
    """By how much each could grow before a cycle through it had a positive length. None may have one yet."""
    number = {event: at for at, event in enumerate(dict.fromkeys(end for each in constraints for end in each[:2]))}
    longest = np.where(np.eye(len(number)), 0.0, -np.inf)
    for before, after, cycles in constraints:
        longest[number[before], number[after]] = max(cycles, longest[number[before], number[after]])
    for via in number.values():
        longest = np.maximum(longest, longest[:, via, None] + longest[via])
    return [-float(cycles + longest[number[after], number[before]]) for before, after, cycles in constraints]
