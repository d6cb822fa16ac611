"""The affine form: a constant plus terms, each times a coefficient."""

from collections.abc import Container, Hashable, Mapping
from typing import TYPE_CHECKING, Generic, TypeVar

from meshloom.errors import Span
from meshloom.ir.function import Apply, Const, Expr, Var
from meshloom.ir.record import Record

# Terms are names unless an annotation says otherwise. A type checker learns that from a default, msgspec from a bound.
if TYPE_CHECKING:
    import typing_extensions

    T = typing_extensions.TypeVar("T", bound=Hashable, default=str)
else:
    T = TypeVar("T", bound=str)


class Affine(Record, Generic[T], frozen=True, eq=False):
    """`const` plus each term times its coefficient. A term may be a counter's name, an operand or a value.

    Two forms are equal whatever the order of their terms. The methods leave no term twice, and none times 0.
    """

    const: int = 0
    terms: tuple[tuple[T, int], ...] = ()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Affine) or self.const != other.const:
            return False
        return self.terms == other.terms or not self.plus(other, -1).terms

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        total = self.const
        for term, coefficient in self.terms:
            total += hash(term) * coefficient
        return total

    def at(self, values: Mapping[T, int]) -> int:
        value = self.const
        for term, coefficient in self.terms:
            value += values[term] * coefficient
        return value

    @property
    def unknowns(self) -> list[T]:
        return [term for term, _ in self.terms]

    @property
    def constant(self) -> int | None:
        """Its value, if it has no terms."""
        return None if self.terms else self.const

    def coefficient(self, term: object) -> int:
        for own, coefficient in self.terms:
            if own == term:
                return coefficient
        return 0

    def plus(self, other: "Affine[T]", times: int = 1) -> "Affine[T]":
        terms: dict[T, int] = {}
        for term, coefficient in self.terms:
            terms[term] = terms.get(term, 0) + coefficient
        for term, coefficient in other.terms:
            terms[term] = terms.get(term, 0) + times * coefficient
        return Affine(self.const + times * other.const, tuple(item for item in terms.items() if item[1]))

    def times(self, factor: int) -> "Affine[T]":
        return Affine(self.const * factor, tuple((term, each * factor) for term, each in self.terms if factor))

    def shifted(self, by: int) -> "Affine[T]":
        return Affine(self.const + by, self.terms)

    def without(self, dropped: Container[T]) -> "Affine[T]":
        return Affine(self.const, tuple(item for item in self.terms if item[0] not in dropped))

    def substituted(self, forms: Mapping[T, "Affine[T]"]) -> "Affine[T]":
        total: Affine[T] = Affine(self.const)
        for term, coefficient in self.terms:
            total = total.plus(forms.get(term, single(term)), coefficient)
        return total


def single(term: T) -> Affine[T]:
    return Affine(0, ((term, 1),))


def combine(op: str, left: Affine[T], right: Affine[T]) -> Affine[T] | None:
    """The result of "add", "sub" or "mul", if it is affine."""
    if op != "mul":
        return left.plus(right, 1 if op == "add" else -1)
    if not left.terms:
        return right.times(left.const)
    return None if right.terms else left.times(right.const)


def linear(expression: Expr) -> Affine | None:
    """An expression as a form over the names of its variables, if it is one."""
    match expression:
        case Const(int(value)):
            return Affine(value)
        case Var(name, "int"):
            return single(name)
        case Apply("add" | "sub" | "mul" as op, (a, b)):
            left, right = linear(a), linear(b)
            return left and right and combine(op, left, right)
    return None


def spelled(form: Affine, span: Span) -> Expr:
    """The plain expression of a form: what is added first, and the constant last."""
    parts: list[tuple[Expr, int]] = []
    for name, coefficient in form.terms:
        term = Var(name, "int")
        scaled = term if abs(coefficient) == 1 else Apply("mul", (term, Const(abs(coefficient))), span)
        parts.append((scaled, coefficient))
    if not parts:
        return Const(form.const)
    parts += [(Const(abs(form.const)), form.const)] if form.const else []
    parts.sort(key=lambda part: part[1] < 0)
    total = parts.pop(0)[0] if parts[0][1] > 0 else Const(0)
    for part, sign in parts:
        total = Apply("add" if sign > 0 else "sub", (total, part), span)
    return total
