"""Integer values as affine forms, and the ranges that loops give them."""

from collections.abc import Mapping
from typing import Any

from meshloom.analysis.symbols import PIECEWISE, Symbols, TermDefinition
from meshloom.ir.affine import Affine, combine, single
from meshloom.mapping.lowering.nest import NestLoop, NestValue, around, depth, upstream

Form = Affine[NestValue]
"""A term is a loop's index, or any value that is not affine."""

_LARGEST = 2**40
"""A larger coefficient stays a cell, where its overflow is seen."""


def on_indexes(form: Form) -> bool:
    """Whether a form depends on nothing but loop indexes."""
    return all(term.op == "index" for term in form.unknowns)


def is_data_in(term: NestValue, loop: NestLoop) -> bool:
    """Whether a term changes inside the loop, and is no index."""
    return term.op != "index" and loop in around(term.scope)


class Forms(Symbols[NestValue]):
    """Affine forms under the `fixed` arguments."""

    def __init__(self, fixed: Mapping[str, int]) -> None:
        super().__init__(self._defined)
        self._fixed = fixed
        self._forms: dict[NestValue, Form] = {}
        self._names: dict[NestValue, str] = {}
        self.answers: dict[tuple[str, str, int, bool], int | None] = {}
        """What the dependence tests have said of two patterns of access."""
        self.hindered: dict[tuple[NestLoop, bool], Any] = {}
        """What they have found to keep a loop in order."""

    def of(self, value: NestValue) -> Form:
        if value not in self._forms:
            for each in upstream([value], lambda each: each not in self._forms):
                self._forms[each] = self._make(each)
        return self._forms[value]

    def _make(self, value: NestValue) -> Form:
        args = [self._forms[arg] for arg in value.args]
        form = None
        if value.op == "const" and value.kind == "int":
            return Affine(value.detail)
        if value.op == "argument" and value.detail in self._fixed:
            return Affine(self._fixed[value.detail])
        if value.op in ("add", "sub", "mul"):
            form = combine(value.op, *args)
        elif value.op == "mac" and (product := combine("mul", *args[:2])):
            form = args[2].plus(product)
        if form is None or any(abs(number) > _LARGEST for number in (form.const, *dict(form.terms).values())):
            return single(value)
        return form

    def _defined(self, term: NestValue) -> TermDefinition:
        if term.op == "index":
            return TermDefinition(depth(term.scope), "index", tuple(map(self.of, term.detail.bounds)), term.detail.step)
        if term.op in PIECEWISE:
            return TermDefinition(depth(term.scope), term.op, tuple(map(self.of, term.args)))
        return TermDefinition(depth(term.scope))

    def text(self, form: Form) -> str:
        """The same for equal forms in equal loops, however often those are lowered."""
        return "".join(f"{each}*{self.name(term)}+" for term, each in form.terms) + str(form.const)

    def name(self, term: NestValue) -> str:
        if term not in self._names:
            known = self.definition(term)
            what = f"{known.op}({','.join(map(self.text, known.args))};{known.step})" if known.op else term.serial
            self._names[term] = f"{'' if term.op == 'iteration' else what}@{known.depth}"
        return self._names[term]

    def values(self, loop: NestLoop) -> range | None:
        """What a loop's index runs over, if that is the same on every entry."""
        ends = [self.of(bound) for bound in loop.bounds]
        return range(ends[0].const, ends[1].const, loop.step) if ends and not any(end.terms for end in ends) else None
