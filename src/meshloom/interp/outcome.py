"""What a reference run of a function gives."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from meshloom.errors import Span
from meshloom.ir.complex_parts import joined, numbered
from meshloom.ir.formats import Array
from meshloom.ir.function import Function


@dataclass(frozen=True)
class Observed:
    """What a design may be sized by. `bits` holds every integer seen, sign included; the widest was at `widest`.

    `trip_counts` has a list for each loop, in the order of `ir.walk.loops(function.body)`, with a count for each entry.
    """

    bits: int
    widest: Span
    trip_counts: tuple[list[int], ...]


@dataclass(frozen=True)
class Outcome:
    """A function's results. `scalars` has the returned variables. `arrays` has the returned arrays, cut to their
    length, and the parameters that write through. Floats are doubles."""

    scalars: dict[str, int | float]
    arrays: dict[str, Array]
    steps: int = 0
    observed: Observed | None = None

    @classmethod
    def of(
        cls,
        function: Function,
        array: Callable[[str], Array],
        scalar: Callable[[str], Any],
        steps: int = 0,
        observed: Observed | None = None,
    ) -> "Outcome":
        """Read off a finished run, whose arrays and variables `array` and `scalar` give by name."""
        arrays, scalars = {each.name: array(each.name) for each in function.output_arrays}, {}
        for result in function.results:
            if any(each.name == result.name for each in function.arrays):
                arrays[result.name] = array(result.name)[: int(scalar(result.length)) if result.length else None]
            else:
                scalars[result.name] = scalar(result.name)
        return cls(scalars, arrays, steps, observed)

    def returned(self, function: Function) -> tuple[Any, ...]:
        """The value of each of the function's results, with truth values as booleans."""
        values: list[Any] = []
        for result in function.results:
            if result.name in self.arrays:
                array = self.arrays[result.name]
                values.append(array.astype(bool) if result.truth else array)
            elif result.infinity and abs(self.scalars[result.name]) == result.infinity:
                values.append(self.scalars[result.name] * math.inf)
            else:
                values.append(bool(self.scalars[result.name]) if result.truth else self.scalars[result.name])
        return tuple(values)

    def returned_whole(self, function: Function) -> list[Any]:
        """The same, with the two parts of a complex value as one."""
        return list(joined(dict(zip(numbered(function), self.returned(function), strict=True))).values())

    def renamed(self, ours: Function, theirs: Function) -> "Outcome":
        """With the names that another reading of the same program gives its results."""
        names = [(one.name, other.name) for one, other in zip(ours.results, theirs.results, strict=True)]
        names += [(array.name, array.name) for array in ours.output_arrays]
        scalars = {new: self.scalars[old] for old, new in names if old in self.scalars}
        arrays = {new: self.arrays[old] for old, new in names if old in self.arrays}
        return Outcome(scalars, arrays, self.steps, self.observed)
