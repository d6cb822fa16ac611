"""How often each loop turns with the sizing arguments: from its bounds where they tell, or else from a run."""

from collections.abc import Mapping
from functools import cached_property
from itertools import pairwise
from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np

from meshloom.interp.outcome import Observed
from meshloom.ir.formats import Array
from meshloom.ir.function import Function
from meshloom.ir.rounding import ceil_div
from meshloom.mapping.lowering.linear import Forms
from meshloom.mapping.lowering.nest import Loop, Value, around

COUNTING_STEPS = 20_000_000
"""The longest run that is made to count trips."""
MOST_ENTRIES = 2_000_000
"""The most entries of a triangular loop that are listed to count its trips."""
GUESSED_TRIPS = 100


class Turns(NamedTuple):
    """Each of `lengths` is the iterations of `repeats` entries. Where they differ, `owners` may say in which
    iteration of the outermost loop each entry is."""

    lengths: Array
    repeats: int
    counted: Literal["bounds", "run", "guess"]
    owners: Array | None = None

    @property
    def entries(self) -> int:
        """Those with any iteration."""
        return int(np.count_nonzero(self.lengths)) * self.repeats

    def trips(self, lanes: int = 1) -> int:
        return int(ceil_div(self.lengths, lanes).sum()) * self.repeats

    def loads(self, lanes: int, instances: Array) -> tuple[float, ...]:
        """Each instance's trips for one outermost iteration, over the mean. `instances` says which one takes each."""
        if self.owners is None or not self.entries:
            return ()
        taken = np.bincount(instances)
        trips = np.bincount(instances[self.owners], ceil_div(self.lengths, lanes), taken.size)
        return tuple((trips / taken * instances.size / trips.sum()).round(4).tolist())


class TripCounter:
    def __init__(self, function: Function, args: Mapping[str, Any]) -> None:
        self._function, self._args = function, args
        self._forms = Forms({each.name: int(each.value) for each in function.scalars if each.kind == "int"})
        self._known: dict[int, Turns] = {}

    def of(self, loop: Loop) -> Turns:
        if loop.number not in self._known:
            self._known[loop.number] = self._count(around(loop))
        return self._known[loop.number]

    def _count(self, nest: list[Loop]) -> Turns:
        plain = all(each.guard.constant and each.bounds for each in nest)
        ranges = [self._forms.values(each) for each in nest]
        counts = [
            GUESSED_TRIPS if each is None else max(0, -((each.start - each.stop) // each.step)) for each in ranges
        ]
        regular = Turns(np.array(counts[-1:], object), prod(counts[:-1]), "bounds")
        if plain and None not in ranges:
            return regular
        affine = plain and all(self._forms.of(bound).affine for each in nest for bound in each.bounds)
        if affine:
            listed = self._listed(nest)
            return _owned(listed, "bounds") if listed else self._typical(nest)
        if self.observed:
            return _owned([np.array(self.observed.trips[each.number].lengths, np.int64) for each in nest], "run")
        return regular._replace(counted="guess")

    def _typical(self, nest: list[Loop]) -> Turns:
        """For a triangle too large to list: as if each index stood at the middle of its range."""
        middles: dict[Value, int] = {}
        counts = []
        for loop in nest:
            forms = map(self._forms.of, loop.bounds)
            start, stop = (
                form.const + sum(middles[term] * each for term, each in form.terms.items()) for form in forms
            )
            middles[loop.index] = (start + stop) // 2
            counts.append(max(0, -((start - stop) // loop.step)))
        return Turns(np.array(counts[-1:], object), prod(counts[:-1]), "guess")

    def _listed(self, nest: list[Loop]) -> list[Array]:
        """The length of every entry of each loop, by listing the indexes outside it. Nothing if they are too many."""
        indexes: dict[Value, Array] = {}
        found: list[Array] = []
        entries = 1
        for loop in nest:
            forms = [self._forms.of(bound) for bound in loop.bounds]
            if any(abs(end) > 2**40 for form in forms for end in self._forms.interval(form)):
                return []
            start, stop = (
                sum((indexes[term] * each for term, each in form.terms.items()), np.full(entries, form.const))
                for form in forms
            )
            found.append(lengths := np.maximum(0, -((start - stop) // loop.step)))
            if loop is nest[-1]:
                break
            if (entries := int(lengths.sum())) > MOST_ENTRIES:
                return []
            turns = np.arange(entries) - np.repeat(lengths.cumsum() - lengths, lengths)
            indexes = {index: np.repeat(values, lengths) for index, values in indexes.items()}
            indexes[loop.index] = np.repeat(start, lengths) + turns * loop.step
        return found

    @cached_property
    def observed(self) -> Observed | None:
        """None if an array is not given, or the run is too long."""
        from meshloom.interp.evaluate import evaluate
        from meshloom.ir.limits import OutOfSteps

        if any(array.role == "parameter" and array.name not in self._args for array in self._function.arrays):
            return None
        try:
            return evaluate(self._function, self._args, steps=COUNTING_STEPS, observe=True).observed
        except OutOfSteps:
            return None


def _owned(nest: list[Array], counted: Literal["bounds", "run"]) -> Turns:
    """`nest` has the lengths of each loop from the outermost in. A loop under a condition cannot be traced to it."""
    if len(nest) == 1 or any(outer.sum() != inner.size for outer, inner in pairwise(nest)):
        return Turns(nest[-1], 1, counted)
    owners = np.arange(nest[1].size)
    for lengths in nest[1:-1]:
        owners = np.repeat(owners, lengths)
    return Turns(nest[-1], 1, counted, owners)
