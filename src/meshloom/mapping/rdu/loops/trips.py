"""How often each loop turns with the sizing arguments: from its bounds where they tell, or else from a run."""

from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np

from meshloom.ir.formats import Array
from meshloom.ir.function import Function
from meshloom.ir.outcome import Trips
from meshloom.mapping.lowering.linear import Forms
from meshloom.mapping.lowering.nest import Loop, Value, around

COUNTING_STEPS = 20_000_000
"""The longest run that is made to count trips."""
MOST_ENTRIES = 2_000_000
"""The most entries of a triangular loop that are listed to count its trips."""
GUESSED_TRIPS = 100


class Turns(NamedTuple):
    """`lengths` has the number of entries for each count of iterations, but for 0."""

    lengths: Mapping[int, int]
    counted: Literal["bounds", "run", "guess"]

    def trips(self, lanes: int = 1) -> int:
        return sum(-(-length // lanes) * entries for length, entries in self.lengths.items())


def _spread(trips: Trips) -> dict[int, int]:
    each, extra = divmod(trips.total, trips.entries or 1)
    return {each: trips.entries - extra, each + 1: extra}


class TripCounter:
    def __init__(self, function: Function, args: Mapping[str, Any]) -> None:
        self._function, self._args = function, args
        self._forms = Forms({each.name: int(each.value) for each in function.scalars if each.kind == "int"})
        self._known: dict[int, Turns] = {}

    def of(self, loop: Loop) -> Turns:
        if loop.number not in self._known:
            lengths, counted = self._count(loop)
            self._known[loop.number] = Turns({each: n for each, n in lengths.items() if each > 0 and n}, counted)
        return self._known[loop.number]

    def _count(self, loop: Loop) -> Turns:
        nest = around(loop)
        plain = all(each.guard.constant and each.bounds for each in nest)
        ranges = [self._forms.values(each) for each in nest]
        counts = [
            GUESSED_TRIPS if each is None else max(0, -((each.start - each.stop) // each.step)) for each in ranges
        ]
        regular = {counts[-1]: prod(counts[:-1])}
        if plain and None not in ranges:
            return Turns(regular, "bounds")
        affine = plain and all(self._forms.of(bound).affine for each in nest for bound in each.bounds)
        if affine and (lengths := self._listed(nest)) is not None:
            return Turns(lengths, "bounds")
        return Turns(_spread(self._run[loop.number]), "run") if self._run else Turns(regular, "guess")

    def _listed(self, nest: list[Loop]) -> Counter[int] | None:
        """Lists the outer loops' indexes, and works out the last loop's length for each."""
        indexes: dict[Value, Array] = {}
        entries = 1
        for loop in nest:
            forms = [self._forms.of(bound) for bound in loop.bounds]
            if any(abs(end) > 2**40 for form in forms for end in self._forms.interval(form)):
                return None
            start, stop = (
                sum((indexes[term] * each for term, each in form.terms.items()), np.full(entries, form.const))
                for form in forms
            )
            lengths = np.maximum(0, -((start - stop) // loop.step))
            if loop is nest[-1]:
                break
            if (entries := int(lengths.sum())) > MOST_ENTRIES:
                return None
            turns = np.arange(entries) - np.repeat(lengths.cumsum() - lengths, lengths)
            indexes = {index: np.repeat(values, lengths) for index, values in indexes.items()}
            indexes[loop.index] = np.repeat(start, lengths) + turns * loop.step
        return Counter(lengths.tolist())

    @cached_property
    def _run(self) -> tuple[Trips, ...]:
        from meshloom.ir.evaluate import evaluate
        from meshloom.ir.limits import OutOfSteps

        if any(array.role == "parameter" and array.name not in self._args for array in self._function.arrays):
            return ()
        try:
            observed = evaluate(self._function, self._args, steps=COUNTING_STEPS, observe=True).observed
        except OutOfSteps:
            return ()
        return observed.trips if observed else ()
