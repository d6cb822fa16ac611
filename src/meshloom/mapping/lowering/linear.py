"""Integer values as linear forms, and the ranges that loops give them."""

from collections.abc import Mapping
from math import inf
from typing import NamedTuple

from meshloom.mapping.lowering.nest import Loop, Value, upstream

Interval = tuple[float, float]
"""Inclusive ends: integers, or infinite."""


class Form(NamedTuple):
    """`const` plus each term times its coefficient. A term is an index, or any value that is not linear."""

    const: int
    terms: dict[Value, int]

    def plus(self, other: "Form", times: int = 1) -> "Form":
        terms = dict(self.terms)
        for term, coefficient in other.terms.items():
            terms[term] = terms.get(term, 0) + times * coefficient
        return Form(self.const + times * other.const, {term: each for term, each in terms.items() if each})

    def without(self, dropped: list[Value]) -> "Form":
        return Form(self.const, {term: each for term, each in self.terms.items() if term not in dropped})

    @property
    def affine(self) -> bool:
        """Whether it depends on nothing but loop indexes."""
        return all(term.op == "index" for term in self.terms)


ZERO = Form(0, {})
_LARGEST = 2**40
"""A larger coefficient stays a cell, where its overflow is seen."""


class Forms:
    """Linear forms under the `fixed` arguments."""

    def __init__(self, fixed: Mapping[str, int]) -> None:
        self._fixed = fixed
        self._known: dict[Value, Form] = {}
        self._indexes: dict[Value, Interval] = {}

    def of(self, value: Value) -> Form:
        if value not in self._known:
            for each in upstream([value], lambda each: each not in self._known):
                self._known[each] = self._make(each)
        return self._known[value]

    def _make(self, value: Value) -> Form:
        args = [self._known[arg] for arg in value.args]
        form = None
        if value.op == "const" and value.kind == "int":
            return Form(value.detail, {})
        if value.op == "argument" and value.detail in self._fixed:
            return Form(self._fixed[value.detail], {})
        if value.op in ("add", "sub"):
            form = args[0].plus(args[1], 1 if value.op == "add" else -1)
        elif value.op in ("mul", "mac") and not (args[0].terms and args[1].terms):
            factor, other = sorted(args[:2], key=lambda each: len(each.terms))
            form = (args[2] if value.op == "mac" else ZERO).plus(other, factor.const)
        if form is None or any(abs(number) > _LARGEST for number in (form.const, *form.terms.values())):
            return Form(0, {value: 1})
        return form

    def values(self, loop: Loop) -> range | None:
        """What a loop's index runs over, if that is the same on every entry."""
        ends = [self.of(bound) for bound in loop.bounds]
        return range(ends[0].const, ends[1].const, loop.step) if ends and not any(end.terms for end in ends) else None

    def interval(self, form: Form) -> Interval:
        low: float = form.const
        high: float = form.const
        for term, coefficient in form.terms.items():
            if term.op == "index" and term not in self._indexes:
                self._indexes[term] = self._index(term.detail)
            least, most = self._indexes.get(term, (-inf, inf))
            low += coefficient * (least if coefficient > 0 else most)
            high += coefficient * (most if coefficient > 0 else least)
        return low, high

    def _index(self, loop: Loop) -> Interval:
        if values := self.values(loop):
            return min(values[0], values[-1]), max(values[0], values[-1])
        start, stop = (self.interval(self.of(bound)) for bound in loop.bounds)
        low, high = (start[0], stop[1] - 1) if loop.step > 0 else (stop[0] + 1, start[1])
        return (-inf, inf) if inf in (-low, high) else (low, max(low, high))
