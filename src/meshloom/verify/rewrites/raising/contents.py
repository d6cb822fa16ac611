"""What each array holds, as the regions that have been written over its first contents."""

from collections.abc import Hashable, Mapping, Sequence

from meshloom.verify.findings import Undecided
from meshloom.verify.rewrites.raising.array_terms import ArrayTerm, ArrayTerms

MAX_SEARCH = 10_000


class Contents:
    """An array's state is a term: "given", "zeros", what a "call" left, or a region "written" over an earlier state.

    A state is closed, so it holds its parts as data, where no substitution reaches them.
    """

    def __init__(self, terms: ArrayTerms, states: dict[str, ArrayTerm], is_float: Mapping[str, bool]) -> None:
        self.terms, self.states, self.is_float = terms, states, is_float

    def element(
        self, array: str, address: ArrayTerm, borders: Sequence[ArrayTerm] = (), lookups: Sequence[ArrayTerm] = ()
    ) -> ArrayTerm:
        state = self.states[array]
        if state.op == "zeros" and not borders:
            return self.terms.literal(0.0 if state.data else 0)
        return self.terms.make("element", (address, *lookups, *borders), state)

    def write(self, array: str, address: ArrayTerm, sizes: Mapping[Hashable, int], value: ArrayTerm) -> None:
        """Stores `value` at each point of the address's variables. A region that is written again leaves no trace."""
        strides = sorted(address.data[1], key=lambda each: each[1])
        if collides([(stride, 1 - sizes[each], sizes[each] - 1) for each, stride in strides], [], 0):
            raise Undecided(f"two iterations store to one element of '{array}'")
        if not value.free <= address.free:
            raise Undecided(f"an element of '{array}' keeps the last of several values")
        axes = {each: self.terms.linear(0, {("axis", number): 1}) for number, (each, _) in enumerate(strides)}
        place, value = (self.terms.substituted(term, axes) for term in (address, value))
        region, under = (place, tuple(sizes[each] for each, _ in strides)), self.states[array]
        if under.op == "written" and under.data[0] == region:
            value = self.terms.substituted(value, {self.element(array, place): under.data[1]})
            under = under.data[2]
        self.states[array] = self.terms.make("written", data=(region, value, under))

    def written_value(self, array: str, address: ArrayTerm, sizes: Mapping[Hashable, int]) -> ArrayTerm:
        """An element of a dense array that one region has filled, as the value that was stored there."""
        state = self.states[array]
        if state.op != "written":
            raise Undecided(f"the temporary '{array}' is read before it is written")
        (place, extents), value, _ = state.data
        axes = sorted(place.data[1], key=lambda each: -each[1])
        left, places = dict(address.data[1]), dict[Hashable, ArrayTerm]()
        for axis, stride in axes:
            along = [each for each in left if left[each] == stride and sizes[each] == extents[axis[1]]]
            if along:
                places[axis] = self.terms.linear(0, {along[0]: 1})
                del left[along[0]]
        if left or len(places) < len(axes) or address.data[0] != place.data[0]:
            raise Undecided(f"the temporary '{array}' is read in another shape than it was written")
        return self.terms.substituted(value, places)


StrideRange = tuple[int, int, int]
"""A stride, and the least and the greatest number of times that it is taken."""


def collides(apart: Sequence[StrideRange], others: Sequence[StrideRange], gap: int) -> bool:
    """Whether the steps can add up to `gap` with at least one of those in `apart` taken. In doubt, they can."""
    merged: dict[int, tuple[int, int]] = {}
    for stride, low, high in others:
        low, high = (low, high) if stride > 0 else (-high, -low)
        before = merged.get(abs(stride), (0, 0))
        merged[abs(stride)] = before[0] + low, before[1] + high
    steps = [(abs(stride), low, high, True) for stride, low, high in apart]
    steps = sorted([*steps, *((stride, *ends, False) for stride, ends in merged.items())], reverse=True)
    pending = [(0, gap, False)]
    for _ in range(MAX_SEARCH):
        if not pending:
            return False
        depth, left, moved = pending.pop()
        if depth == len(steps):
            if moved and not left:
                return True
            continue
        stride, low, high, counts = steps[depth]
        least, most = (sum(step[0] * step[end] for step in steps[depth + 1 :]) for end in (1, 2))
        times = range(max(low, -((most - left) // stride)), min(high, (left - least) // stride) + 1) if stride else (1,)
        if len(times) > MAX_SEARCH:
            return True
        pending += [(depth + 1, left - each * stride, moved or (counts and each != 0)) for each in times]
    return True
