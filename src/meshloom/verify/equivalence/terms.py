"""Interned terms in a normal form, so that most equal values are one object.

An integer term is a signed word of `Terms.width` bits, and an operation means what `ir.ops.OPS` says, wrapped to that
width. Sums and products are polynomials modulo 2^width over atoms: the terms that are neither. A truth value is an
integer of 0 or 1. A float operation is opaque. An array is a symbol under a chain of guarded writes.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

Sort = Literal["int", "float", "int array", "float array"]

MAX_SUMMANDS = 1024
MAX_PRODUCTS = 128
MAX_DEGREE = 12
"""Past these, a sum or a product is an atom. That loses normal forms, and never soundness."""

Monomial = tuple[int, ...]
"""The numbers of the atoms that are multiplied, in order."""
Polynomial = dict[Monomial, int]


@dataclass(eq=False, slots=True, repr=False)
class Term:
    """`op` is an operation's name, or one of const, symbol, poly, all (a conjunction), read, write and filled.

    `data` is a constant's value, a symbol's name or a polynomial. An integer lies from `low` to `high`. `symbols` has
    a bit for each symbol that the term mentions. Arguments have a lower `number` than their term.
    """

    number: int
    op: str
    args: tuple["Term", ...]
    data: Any
    sort: Sort
    low: int
    high: int
    symbols: int

    @property
    def is_truth(self) -> bool:
        return self.sort == "int" and self.low >= 0 and self.high <= 1

    def mentions(self, other: "Term") -> bool:
        return bool(self.symbols & other.symbols)

    def __repr__(self) -> str:
        return _text(self, 4)


def _text(term: Term, depth: int) -> str:
    if not term.args:
        return str(term.data)
    if not depth:
        return "..."
    names = {arg.number: _text(arg, depth - 1) for arg in term.args}
    if term.op != "poly":
        return f"{term.op}({', '.join(names[arg.number] for arg in term.args)})"
    products = (
        "*".join(([str(factor)] if factor != 1 or not monomial else []) + [names[atom] for atom in monomial])
        for monomial, factor in term.data.items()
    )
    return f"({' + '.join(products)})"


def reachable(roots: Iterable[Term], symbols: int = -1) -> list[Term]:
    """The terms under `roots`, arguments first. With `symbols`, only those that mention one of them."""
    seen: dict[int, Term] = {}
    stack = list(roots)
    while stack:
        term = stack.pop()
        if term.number not in seen and (symbols < 0 or term.symbols & symbols):
            seen[term.number] = term
            stack.extend(term.args)
    return [seen[number] for number in sorted(seen)]


class Ring:
    """The table of terms, and polynomial arithmetic over it."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.least, self.most = -(1 << width - 1), (1 << width - 1) - 1
        self.table: list[Term] = []
        self.symbol_count = 0
        self._interned: dict[tuple[Any, ...], Term] = {}
        self.zero, self.one = self.const(0), self.const(1)

    def wrap(self, value: int) -> int:
        return (value - self.least) % (1 << self.width) + self.least

    def const(self, value: int | float) -> Term:
        if isinstance(value, float):
            return self._intern(("float", value.hex()), "const", (), value, "float")
        value = self.wrap(value)
        return self.within(self._intern(("int", value), "const", (), value, "int"), value, value)

    def symbol(self, name: str, sort: Sort = "int", low: int | None = None, high: int | None = None) -> Term:
        """A new unknown. The name is for messages alone: two calls never give the same symbol."""
        term = self._intern(("symbol", self.symbol_count), "symbol", (), name, sort)
        term.symbols = 1 << self.symbol_count
        self.symbol_count += 1
        return self.within(term, self.least if low is None else low, self.most if high is None else high)

    def atom(self, op: str, args: tuple[Term, ...], sort: Sort) -> Term:
        """An operation as it stands, with no rewriting."""
        return self._intern((op, *args), op, args, None, sort)

    def within(self, term: Term, low: int, high: int) -> Term:
        """Records bounds that hold for all values of the symbols. They say nothing if the word could wrap."""
        if self.least <= low <= high <= self.most:
            term.low, term.high = max(term.low, low), min(term.high, high)
        return term

    def polynomial(self, term: Term) -> Polynomial:
        if term.op == "poly":
            return term.data  # type: ignore[no-any-return]
        if term.op == "const":
            return {(): term.data} if term.data else {}
        return {(term.number,): 1}

    def of_polynomial(self, polynomial: Polynomial) -> Term:
        wrapped = ((monomial, self.wrap(factor)) for monomial, factor in sorted(polynomial.items()))
        items = tuple(item for item in wrapped if item[1])
        if not items:
            return self.zero
        if len(items) == 1:
            monomial, factor = items[0]
            if not monomial:
                return self.const(factor)
            if len(monomial) == 1 and factor == 1:
                return self.table[monomial[0]]
        if known := self._interned.get(("poly", items)):
            return known
        atoms = tuple(self.table[number] for number in sorted({atom for monomial, _ in items for atom in monomial}))
        term = self._intern(("poly", items), "poly", atoms, dict(items), "int")
        return self.within(term, *self.bounds(term.data))

    def bounds(self, polynomial: Polynomial) -> tuple[int, int]:
        """The range of a polynomial over the integers, with no wrapping."""
        total_low = total_high = 0
        for monomial, factor in polynomial.items():
            low = high = factor
            for number in monomial:
                atom = self.table[number]
                corners = (low * atom.low, low * atom.high, high * atom.low, high * atom.high)
                low, high = min(corners), max(corners)
            total_low, total_high = total_low + low, total_high + high
        return total_low, total_high

    def is_exact(self, term: Term) -> bool:
        """Whether a term's polynomial, read over the integers, is its value."""
        low, high = self.bounds(self.polynomial(term))
        return self.least <= low and high <= self.most

    def add(self, a: Term, b: Term, factor: int = 1) -> Term:
        """a + factor * b."""
        total = combined(self.polynomial(a), self.polynomial(b), factor)
        if len(total) > MAX_SUMMANDS:
            return self.atom("add", in_order((a, self.mul(b, self.const(factor)))), "int")
        return self.of_polynomial(total)

    def sub(self, a: Term, b: Term) -> Term:
        return self.add(a, b, -1)

    def mul(self, a: Term, b: Term) -> Term:
        left, right = self.polynomial(a), self.polynomial(b)
        degree = max(map(len, left), default=0) + max(map(len, right), default=0)
        spreads = min(len(left), len(right)) > 1 and len(left) * len(right) > MAX_PRODUCTS
        if spreads or degree > MAX_DEGREE:
            return self.atom("mul", in_order((a, b)), "int")
        product: Polynomial = {}
        for first, x in left.items():
            for second, y in right.items():
                # A truth value is its own square.
                extra = (atom for atom in second if atom not in first or not self.table[atom].is_truth)
                monomial = tuple(sorted((*first, *extra)))
                product[monomial] = product.get(monomial, 0) + x * y
        return self.of_polynomial(product)

    def _intern(self, key: tuple[Any, ...], op: str, args: tuple[Term, ...], data: Any, sort: Sort) -> Term:
        term = self._interned.get(key)
        if term is None:
            symbols = symbols_of(args)
            term = self._interned[key] = Term(len(self.table), op, args, data, sort, self.least, self.most, symbols)
            self.table.append(term)
        return term


def combined(a: Polynomial, b: Polynomial, factor: int) -> Polynomial:
    """a + factor * b, over the integers."""
    total = dict(a)
    for monomial, coefficient in b.items():
        total[monomial] = total.get(monomial, 0) + factor * coefficient
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def symbols_of(terms: Iterable[Term]) -> int:
    symbols = 0
    for term in terms:
        symbols |= term.symbols
    return symbols


def own_symbol(symbol: Term) -> int:
    """A symbol's bit, without those of the older symbols that it depends on."""
    return 1 << symbol.symbols.bit_length() - 1


def in_order(terms: Iterable[Term]) -> tuple[Term, ...]:
    return tuple(sorted(terms, key=lambda term: term.number))
