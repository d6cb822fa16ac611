"""How many iterations each loop has with the sizing arguments.

The statements that steer the loops are worked out for all entries at once, as arrays. Where they read data, a run
with the given arguments counts the iterations; and where that cannot be had either, they are guessed.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import pairwise, zip_longest
from typing import Any, Literal, NamedTuple

import numpy as np

from meshloom import progress
from meshloom.analysis import variables
from meshloom.interp.outcome import Observed
from meshloom.ir import walk
from meshloom.ir.formats import Array
from meshloom.ir.function import Apply, Assign, Const, Expr, For, Function, If, Stmt, Var, While
from meshloom.ir.limits import OutOfSteps
from meshloom.ir.ops import OPS
from meshloom.ir.rounding import ceil_div

COUNTING_STEPS = 20_000_000
"""The longest run that is made to count iterations."""
MAX_ENTRIES = 2_000_000
"""The most entries of a loop that are listed. Past that, each outer index is taken at the middle of its range."""
MAX_FOLLOWED_ITERATIONS = 64
"""How far a While is followed without a run."""
GUESSED_ITERATIONS = 100

HowCounted = Literal["bounds", "run", "guess"]
Owners = tuple[Array | None, ...]
"""None for a loop whose iterations are all alike."""

ON_ARRAYS: dict[str, Any] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "shr": np.right_shift,
    "select": np.where,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
}
_LARGEST_LISTED = 2**31
"""Below this no operation on two listed values can wrap."""


class TripCounts(NamedTuple):
    """Each of `groups` has the lengths of some entries of a loop, and how often each is repeated. Where lengths
    differ, `owners` may say in which iteration of each loop around it, outermost first, each entry is."""

    groups: tuple[tuple[Array, int], ...]
    counted: HowCounted
    owners: Owners = ()

    @property
    def entries(self) -> int:
        """Those with any iteration."""
        return sum(int(np.count_nonzero(lengths)) * repeats for lengths, repeats in self.groups)

    @property
    def longest(self) -> int:
        return max((int(lengths.max(initial=0)) for lengths, repeats in self.groups if repeats), default=0)

    def total(self, lanes: int = 1) -> int:
        """The iterations of all entries, taken `lanes` at a time."""
        return sum(int(ceil_div(lengths, lanes).sum()) * repeats for lengths, repeats in self.groups)

    def loads(self, lanes: int, dealt: Sequence[Array]) -> tuple[float, ...]:
        """Each instance's work for one of its iterations, over the mean. The instances form a grid with an axis for
        each outer loop, and `dealt` gives each iteration's place along its axis. Empty if the work is even."""
        takers, taken = np.zeros(len(self.groups[0][0]) if self.groups else 0, np.int64), np.ones(())
        for places, owners in zip_longest(dealt, self.owners[: len(dealt)]):
            counts = np.ones(1) if owners is None else np.bincount(places)
            takers = takers * counts.size + (0 if owners is None else places[owners])
            taken = np.multiply.outer(taken, counts)
        if taken.size == 1 or not self.entries:
            return ()
        work = np.bincount(takers, ceil_div(self.groups[0][0], lanes), taken.size).reshape(taken.shape)
        loads = np.broadcast_to(work / taken * taken.sum() / work.sum(), [int(each.max()) + 1 for each in dealt])
        return tuple(loads.ravel().round(4).tolist())


class _Entries(NamedTuple):
    """The times that a block is run: `size` that are listed, each `repeats` times. A variable's value is one
    integer, or one for each; it is missing if data decide it."""

    values: dict[str, Any]
    size: int = 1
    repeats: int = 1
    counted: HowCounted = "bounds"
    owners: Owners = ()

    @property
    def alike(self) -> Owners:
        """For the block inside a further loop, where no iteration is told from another."""
        return (None,) * (len(self.owners) + 1)

    def taken(self, places: Array) -> "_Entries":
        values = {name: each[places] if isinstance(each, np.ndarray) else each for name, each in self.values.items()}
        owners = tuple(None if each is None else each[places] for each in self.owners)
        return self._replace(values=values, size=places.size, owners=owners)


class TripCounter:
    """Loops are numbered from 0 in the order of the text. A function that was transformed from another may be given
    that `source`'s counter, whose run then also serves the statements that the two share."""

    def __init__(self, function: Function, args: Mapping[str, Any], source: "TripCounter | None" = None) -> None:
        self._function, self._args, self._source = function, args, source
        self._loops = walk.loops(function.body)
        self._listed: list[list[TripCounts]] = [[] for _ in self._loops]
        self._open: set[int] = set()
        self._known: dict[int, TripCounts] = {}
        values = {each.name: int(each.value) for each in function.scalars if each.kind == "int"}
        self._block(function.body, _Entries(values), 0)

    def of(self, number: int) -> TripCounts:
        if number not in self._known:
            found = self._listed[number]
            if number in self._open and self._source and (same := self._in_source(number)) is not None:
                self._known[number] = self._source.of(same)
            elif number in self._open and self.observed:
                self._known[number] = self._from_run(number, self.observed)
            elif len(found) == 1:
                self._known[number] = found[0]
            else:
                counted: HowCounted = "guess" if any(each.counted == "guess" for each in found) else "bounds"
                self._known[number] = TripCounts(tuple(group for each in found for group in each.groups), counted)
        return self._known[number]

    def by_longer_steps(self, function: Function) -> "TripCounter":
        """For a function with the same loops over the same ranges, which then needs no run of its own."""
        counter = TripCounter(function, self._args, self._source)
        for number in counter._open:
            old, new, counts = self._loops[number], counter._loops[number], self.of(number)
            factor = new.step // old.step if isinstance(old, For) and isinstance(new, For) else 1
            groups = tuple((ceil_div(lengths, factor), repeats) for lengths, repeats in counts.groups)
            counter._known[number] = counts._replace(groups=groups)
        return counter

    def _in_source(self, number: int) -> int | None:
        """The source's number for a loop whose top-level statement stands once in both."""
        assert self._source
        own, others, first = self._function.body, self._source._function.body, 0
        for statement in own:
            if number < first + (inside := len(walk.loops([statement]))):
                if own.count(statement) == others.count(statement) == 1:
                    return len(walk.loops(others[: others.index(statement)])) + number - first
                break
            first += inside
        return None

    @cached_property
    def observed(self) -> Observed | None:
        """None if an array is not given, or the run is too long."""
        from meshloom.interp.evaluate import evaluate

        if all(array.name in self._args for array in self._function.parameter_arrays):
            with suppress(OutOfSteps), progress.step("counting the loops' iterations"):
                return evaluate(self._function, self._args, steps=COUNTING_STEPS, observe=True).observed
        return None

    def _from_run(self, number: int, observed: Observed) -> TripCounts:
        """A loop under a condition cannot be traced to the outermost one."""
        around = [at for at in range(number + 1) if at + len(walk.loops([self._loops[at]])) > number]
        nest = [np.array(observed.trip_counts[at], np.int64) for at in around]
        if len(nest) == 1 or any(outer.sum() != inner.size for outer, inner in pairwise(nest)):
            return TripCounts(((nest[-1], 1),), "run")
        owners = np.arange(nest[1].size)
        for lengths in nest[1:-1]:
            owners = np.repeat(owners, lengths)
        return TripCounts(((nest[-1], 1),), "run", (owners,))

    def _block(self, body: tuple[Stmt, ...], at: _Entries, number: int) -> None:
        """`number` is that of the block's first loop."""
        for statement in body:
            inside = len(walk.loops([statement]))
            if isinstance(statement, Assign):
                at.values[statement.target.name] = _value(statement.value, at.values)
            elif isinstance(statement, If):
                self._branch(statement, at, number)
            elif isinstance(statement, For):
                self._counted(statement, at, number)
            elif isinstance(statement, While):
                self._uncounted(statement, at, number)
            number += inside

    def _branch(self, branch: If, at: _Entries, number: int) -> None:
        condition = _value(branch.condition, at.values)
        sides = (branch.then, number, True), (branch.otherwise, number + len(walk.loops(branch.then)), False)
        for body, first, holds in sides:
            if isinstance(condition, int):
                self._block(body if bool(condition) == holds else (), at, first)
            elif condition is None:
                self._open.update(range(first, first + len(walk.loops(body))))
                self._block(body, at._replace(values=dict(at.values), counted="guess"), first)
            elif walk.loops(body):
                self._block(body, at.taken(np.flatnonzero((condition != 0) == holds)), first)
        if not isinstance(condition, int):
            at.values.update(dict.fromkeys(walk.writes([branch])))

    def _counted(self, loop: For, at: _Entries, number: int) -> None:
        start, stop = _value(loop.start, at.values), _value(loop.stop, at.values)
        at.values.update(dict.fromkeys(walk.writes(loop.body)))
        if start is None or stop is None:
            self._guess(loop, at, number)
            return
        counts = -((start - stop) // loop.step)
        even = isinstance(counts, int)
        lengths = np.array([max(0, counts)], object) if even else np.maximum(0, counts)
        group = lengths, at.repeats * (at.size if even else 1)
        self._listed[number].append(TripCounts((group,), at.counted, () if even else at.owners))
        if not walk.loops(loop.body):
            return
        inner, total = at._replace(values=at.values | {loop.var: None}), int(lengths.sum()) * (at.size if even else 1)
        if even and loop.var not in variables.steering(loop.body):
            inner = inner._replace(repeats=at.repeats * lengths[0], owners=(*at.owners, None))
        elif total > MAX_ENTRIES or np.max(abs(start) + abs(stop), initial=0) >= _LARGEST_LISTED:
            middle = {name: int(np.median(each)) for name, each in inner.values.items() if isinstance(each, np.ndarray)}
            middle[loop.var] = (start + stop) // 2 if even else int(np.median(start + stop)) // 2
            inner = _Entries(inner.values | middle, 1, at.repeats * total, "guess", at.alike)
        else:
            lengths = np.broadcast_to(lengths.astype(np.int64), at.size)
            places = np.repeat(np.arange(at.size), lengths)
            ahead = np.arange(total) - (lengths.cumsum() - lengths)[places]
            inner = inner.taken(places)
            inner = inner._replace(owners=(*inner.owners, ahead))
            inner.values[loop.var] = np.broadcast_to(start, at.size)[places] + ahead * loop.step
        self._block(loop.body, inner, number + 1)

    def _uncounted(self, loop: While, at: _Entries, number: int) -> None:
        """Follows a While that every entry runs alike, such as one that doubles a width."""
        inside, inner = range(number, number + len(walk.loops([loop]))), at._replace(values=dict(at.values))
        before = [len(self._listed[each]) for each in inside]
        for done in range(MAX_FOLLOWED_ITERATIONS + 1):
            if not isinstance(goes := _value(loop.condition, inner.values), int):
                break
            if not goes:
                self._listed[number].append(TripCounts(((np.array([done]), at.size * at.repeats),), at.counted))
                at.values.update(inner.values)
                return
            self._block(loop.body, inner, number + 1)
        for each, length in zip(inside, before, strict=True):
            del self._listed[each][length:]
        at.values.update(dict.fromkeys(walk.writes(loop.body)))
        self._guess(loop, at, number)

    def _guess(self, loop: For | While, at: _Entries, number: int) -> None:
        self._open.update(range(number, number + len(walk.loops([loop]))))
        self._listed[number].append(TripCounts(((np.array([GUESSED_ITERATIONS]), at.size * at.repeats),), "guess"))
        values = at.values | ({loop.var: None} if isinstance(loop, For) else {})
        inner = _Entries(values, at.size, at.repeats * GUESSED_ITERATIONS, "guess", at.alike)
        self._block(loop.body, inner, number + 1)


def _value(expression: Expr, values: Mapping[str, Any]) -> Any:
    """An integer, an array with one for each entry, or None if data decide it."""
    if isinstance(expression, Const | Var):
        found = expression.value if isinstance(expression, Const) else values.get(expression.name)
        return None if isinstance(found, float) else found
    if not isinstance(expression, Apply) or OPS[expression.op].gives != "int":
        return None
    args = [_value(arg, values) for arg in expression.args]
    if any(arg is None for arg in args):
        return None
    with suppress(ArithmeticError, ValueError), np.errstate(divide="raise"):
        if all(isinstance(arg, int) for arg in args):
            return OPS[expression.op].meaning(*args)
        if expression.op in ON_ARRAYS and all(np.max(abs(arg), initial=0) < _LARGEST_LISTED for arg in args):
            return ON_ARRAYS[expression.op](*args).astype(np.int64)
    return None
