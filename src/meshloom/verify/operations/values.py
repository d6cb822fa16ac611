"""Symbolic values, each made once, so that equal ones are the same number."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from math import inf

from meshloom.ir.ops import OPS

ValueWeights = Mapping[int, int]
"""An integer as a coefficient for each value. The constant's key is `ONE`."""

ONE = -1


class LinearValues:
    """Integer sums are kept as linear forms, and tests that the loops' ranges decide become constants. Unless
    `ordered`, a nest of one associative operation is its multiset of operands."""

    def __init__(self, ordered: bool) -> None:
        self.ordered = ordered
        self._numbers: dict[tuple[object, ...], int] = {}
        self._sums: dict[int, ValueWeights] = {}
        self._folds: dict[int, tuple[str, Counter[int]]] = {}
        self._sizes: dict[int, int] = {}

    def make(self, *parts: object) -> int:
        return self._numbers.setdefault(parts, len(self._numbers))

    def counter(self, depth: int, size: int) -> int:
        """The variable of a loop from 0 to `size`."""
        if size == 1:
            return self.constant(0)
        self._sizes[value := self.make("counter", depth, size)] = size
        return value

    def constant(self, number: int | float) -> int:
        return self.of_sum({ONE: number}) if isinstance(number, int) else self.make("float", repr(number))

    def sum(self, value: int) -> ValueWeights:
        return self._sums.get(value, {value: 1})

    def of_sum(self, terms: ValueWeights) -> int:
        terms = {key: factor for key, factor in terms.items() if factor}
        if list(terms.values()) == [1] and ONE not in terms:
            return next(iter(terms))
        self._sums[value := self.make("sum", *sorted(terms.items()))] = terms
        return value

    def weighted(self, terms: Iterable[tuple[int, int]], constant: int = 0) -> int:
        """The sum of each value times its weight."""
        total = Counter({ONE: constant})
        for value, weight in terms:
            for key, factor in self.sum(value).items():
                total[key] += factor * weight
        return self.of_sum(total)

    def number(self, value: int) -> int | None:
        terms = self.sum(value)
        return terms.get(ONE, 0) if terms.keys() <= {ONE} else None

    def ends(self, value: int) -> tuple[float, float]:
        """The least and the most that it can be."""
        terms = self.sum(value)
        if terms.keys() - self._sizes.keys() - {ONE}:
            return -inf, inf
        steps = [factor * (self._sizes[key] - 1) for key, factor in terms.items() if key != ONE]
        return tuple(terms.get(ONE, 0) + sum(end(0, each) for each in steps) for end in (min, max))  # type: ignore[return-value]

    def apply(self, op: str, args: Sequence[int]) -> int:
        numbers = [self.number(arg) for arg in args]
        match op, *numbers:
            case "add" | "sub", _, _:
                return self.weighted(zip(args, (1, 1 if op == "add" else -1), strict=True))
            case "mul", _, int(factor):
                return self.weighted([(args[0], factor)])
            case "mul", int(factor), _:
                return self.weighted([(args[1], factor)])
            case "lt" | "le", _, _:
                return self.at_least_zero(self.weighted(zip(args, (-1, 1), strict=True), -(op == "lt")))
            case "select" | "fselect", int(truth), _, _:
                return args[1 if truth else 2]
        if OPS[op].associates and not (self.ordered and OPS[op].gives == "float"):
            operands = Counter[int]()
            for arg in args:
                inner, theirs = self._folds.get(arg, ("", operands))
                operands.update(theirs if inner == op else [arg])
            self._folds[value := self.make(op, *sorted(operands.items()))] = op, operands
            return value
        return self.make(op, *args)

    def at_least_zero(self, value: int) -> int:
        low, high = self.ends(value)
        return self.constant(int(low >= 0)) if low >= 0 or high < 0 else self.make(">= 0", value)

    def all_of(self, tests: Iterable[int]) -> int:
        """The conjunction of truth values."""
        found = self.constant(1)
        for test in tests:
            if 0 in (self.number(test), self.number(found)):
                found = self.constant(0)
            elif self.number(test) is None:
                found = test if self.number(found) else self.apply("and", (found, test))
        return found
