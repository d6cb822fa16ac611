"""Expressions over a group's dimensions, numbered so that equal ones have one number."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from meshloom.design.access import Affine
from meshloom.design.tensix_groups import FloatImmediate
from meshloom.ir.layout import Border, Digit
from meshloom.ir.ops import OPS
from meshloom.verify.strides import extremes, merged_digits

DimensionWalk = tuple[tuple[int, int, int, int], ...]
"""The digits along a dimension, as few as can be: each one's size, stride, border and step. Empty if nothing moves."""


class PointAddress(NamedTuple):
    """Where each point of the dimensions lies in a tensor."""

    tensor: str
    offset: int
    walks: tuple[DimensionWalk, ...]
    borders: tuple[Border, ...]

    @property
    def moving(self) -> set[int]:
        return {dimension for dimension, walk in enumerate(self.walks) if walk}

    def is_apart(self, other: "PointAddress") -> bool:
        """Whether all of one lies before all of the other, or in another tensor."""
        spans = [extremes(each.offset, (digit[:2] for walk in each.walks for digit in walk)) for each in (self, other)]
        return self.tensor != other.tensor or min(spans)[1] < max(spans)[0]


def walk_of(digits: Iterable[tuple[int, int, int, int]]) -> DimensionWalk:
    plain = (Digit(*each) if each[2] >= 0 and each[3] else Digit(*each[:2]) for each in digits)
    found = tuple((each.size, each.stride, each.border, each.step) for each in merged_digits(plain))
    return found if any(stride or step for _, stride, _, step in found) else ()


class FormTable:
    """A form is an operation, what else it needs, and its operands' numbers. Sums are flat, in no order.

    A "fold" is over whole dimensions, and a "part" only over the present block of one. "carried" stands for what a
    buffer holds when an iteration starts. `bounds` has the magnitudes of those that are integers, and `tests` the
    forms of places and scalars that a comparison of them needs to be no less than 0.
    """

    def __init__(self) -> None:
        self.forms: list[tuple[str, Any, tuple[int, ...]]] = []
        self.bounds: dict[int, float] = {}
        self.tests: dict[int, frozenset[Affine]] = {}
        self.carried: list[frozenset[int]] = []
        self._numbers: dict[object, int] = {}
        self.zero = self.literal(FloatImmediate())

    def form(self, op: str, detail: object = None, args: tuple[int, ...] = ()) -> int:
        if (number := self._numbers.setdefault((op, detail, args), len(self.forms))) == len(self.forms):
            self.forms.append((op, detail, args))
            self.carried.append(frozenset([number] * (op == "carried")).union(*(self.carried[each] for each in args)))
        return number

    def literal(self, value: FloatImmediate) -> int:
        return self.form("literal", value)

    def apply(self, op: str, *args: int) -> int:
        if op == "fadd":
            return self.total(sum(map(self.summands, args), Counter()))
        return args[0] if op == "round_tf32" else self.form(op, None, tuple(sorted(args)) if OPS[op].commutes else args)

    def has(self, op: str, *args: int) -> bool:
        """Whether an operation that commutes has been applied to these."""
        return (op, None, tuple(sorted(args))) in self._numbers

    def summands(self, number: int) -> Counter[int]:
        op, times, args = self.forms[number]
        return Counter(dict(zip(args, times, strict=True)) if op == "fadd" else [number] * (number != self.zero))

    def total(self, summands: Counter[int]) -> int:
        if summands.total() < 2:
            return next(iter(summands), self.zero)
        args = tuple(sorted(summands))
        number = self.form("fadd", tuple(summands[each] for each in args), args)
        if all(each in self.bounds for each in args):
            self.bounds.setdefault(number, sum(self.bounds[each] * times for each, times in summands.items()))
        return number

    def fold(self, op: str, over: frozenset[int], body: int) -> int:
        kind, detail, args = self.forms[body]
        if kind == "fold" and detail[0] == op and over.isdisjoint(detail[1]):
            over, body = over | detail[1], args[0]
        return self.form("fold", (op, over), (body,))
