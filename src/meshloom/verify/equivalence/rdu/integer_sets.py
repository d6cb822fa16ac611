"""The exact test of whether two accesses meet, as a question about integer points that isl answers.

Each product of atoms is a variable, bound by what its term is known to be. Leaving a fact out only adds points.
"""

from functools import lru_cache
from typing import TYPE_CHECKING

from meshloom.verify.equivalence.algebra import Terms
from meshloom.verify.equivalence.rdu.datapath import Touch
from meshloom.verify.equivalence.summary import CounterSymbol
from meshloom.verify.equivalence.terms import Monomial, Term

if TYPE_CHECKING:
    import islpy


def can_meet(terms: Terms, a: Touch, b: Touch, varying: int, later: CounterSymbol | None = None) -> bool:
    """The symbols in `varying` may differ between the two. With `later`, `b` is in a later iteration of that loop."""
    moving = any(index.symbols & varying for index in a.index)
    if a.index == b.index and not (later and moving):
        return True
    points = _Points(terms, varying)
    for side, touch in enumerate((a, b)):
        for counter in filter(None, (level.counter for level in touch.levels)):
            points.count(counter, side)
    for first, second in zip(a.index, b.index, strict=True):
        gap = f"{points.text(first, 0)} - ({points.text(second, 1)})"
        exact = terms.is_exact(first) and terms.is_exact(second)
        points.facts.append(f"{gap} = 0" if exact else f"({gap}) mod {1 << terms.width} = 0")
    if later:
        points.facts.append(
            f"{points.text(later.index, 0)} {'<' if later.step > 0 else '>'} {points.text(later.index, 1)}"
        )
    return not _where(", ".join(points.names.values()), *points.facts).is_empty()


class _Points:
    def __init__(self, terms: Terms, varying: int) -> None:
        self.terms, self.varying = terms, varying
        self.names: dict[tuple[Monomial, int], str] = {}
        self.facts: list[str] = []

    def text(self, term: Term, side: int) -> str:
        """A term's polynomial, read over the integers."""
        items = self.terms.polynomial(term).items()
        return (
            " + ".join(f"{factor}*{self._name(each, side)}" if each else str(factor) for each, factor in items) or "0"
        )

    def count(self, counter: CounterSymbol, side: int) -> None:
        index, step = self.text(counter.index, side), counter.step
        if self.terms.is_exact(counter.start):
            start = self.text(counter.start, side)
            self.facts.append(f"{index} {'>=' if step > 0 else '<='} {start}")
            if abs(step) > 1:
                self.facts.append(f"({index} - ({start})) mod {abs(step)} = 0")
        if self.terms.is_exact(counter.stop):
            self.facts.append(f"{index} {'<' if step > 0 else '>'} {self.text(counter.stop, side)}")

    def _name(self, monomial: Monomial, side: int) -> str:
        atoms = [self.terms.table[number] for number in monomial]
        key = monomial, side if any(atom.symbols & self.varying for atom in atoms) else 0
        if key not in self.names:
            name = self.names[key] = f"x{len(self.names)}"
            low, high = self.terms.bounds({monomial: 1})
            self.facts.append(f"{low} <= {name} <= {high}")
            if len(atoms) == 1 and (value := self._definition(atoms[0], side)):
                self.facts.append(f"{name} = {value}")
        return self.names[key]

    def _definition(self, atom: Term, side: int) -> str:
        if atom.op not in ("min", "max", "floordiv", "mod", "and") or not all(map(self.terms.is_exact, atom.args)):
            return ""
        if atom.op in ("min", "max"):
            return f"{atom.op}({', '.join(self.text(arg, side) for arg in atom.args)})"
        if len(atom.args) != 2:
            return ""
        value, number = sorted(atom.args, key=lambda arg: arg.op == "const") if atom.op == "and" else atom.args
        if number.op != "const" or number.data <= 0:
            return ""
        text, size = self.text(value, side), number.data
        if atom.op == "and":
            return "" if size & size + 1 else f"({text}) mod {size + 1}"
        return f"floor(({text})/{size})" if atom.op == "floordiv" else f"({text}) mod {size}"


@lru_cache(maxsize=2**13)
def _where(names: str, *facts: str) -> "islpy.Set":
    """Reading a fact is most of isl's work, so questions share what they have in common."""
    import islpy

    if len(facts) > 1:
        return _where(names, *facts[:-1]).intersect(_where(names, facts[-1]))
    return islpy.Set(f"{{ [{names}] : {''.join(facts)} }}")
