"""Closed forms for what an array holds. Terms are interned and normalised, so equal forms are the same object.

A variable is a loop's number, ("axis", n) for a place in a written region, or ("bound", height) under a fold.
"""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from meshloom.ir.ops import IDENTITIES, OPS, ORDER_DEPENDENT

_SUMS = {"fadd": "fmul", "add": "mul", "wadd": "wmul"}
"""Each sum, and the product that distributes over it."""


@dataclass(frozen=True, eq=False)
class ArrayTerm:
    """`free` are the variables that it depends on, and `height` is how deeply its folds nest."""

    op: str
    args: tuple["ArrayTerm", ...]
    data: Any
    number: int
    free: frozenset[Hashable]
    height: int


class ArrayTerms:
    """With `ordered`, float sums and products keep their order."""

    def __init__(self, ordered: bool) -> None:
        self.ordered = ordered
        self._known: dict[Hashable, ArrayTerm] = {}

    def __len__(self) -> int:
        return len(self._known)

    def make(
        self, op: str, args: Iterable[ArrayTerm] = (), data: Any = None, free: Iterable[Hashable] = ()
    ) -> ArrayTerm:
        key = op, (args := tuple(args)), data
        if key not in self._known:
            inside = frozenset(free).union(*(arg.free for arg in args))
            height = max((arg.height for arg in args), default=0)
            if op == "fold":
                inside, height = inside - {("bound", height + 1)}, height + 1
            self._known[key] = ArrayTerm(op, args, data, len(self._known), inside, height)
        return self._known[key]

    def literal(self, value: int | float) -> ArrayTerm:
        return self.make("float", data=value.hex()) if isinstance(value, float) else self.linear(value)

    def linear(self, const: int, strides: Mapping[Hashable, int] | None = None) -> ArrayTerm:
        moving = {variable: stride for variable, stride in (strides or {}).items() if stride}
        return self.make("linear", data=(const, frozenset(moving.items())), free=moving)

    def weighted(self, *parts: tuple[ArrayTerm, int]) -> ArrayTerm:
        """A sum of linear terms, each times its weight."""
        strides: dict[Hashable, int] = {}
        for term, weight in parts:
            for variable, stride in term.data[1]:
                strides[variable] = strides.get(variable, 0) + stride * weight
        return self.linear(sum(term.data[0] * weight for term, weight in parts), strides)

    def apply(self, op: str, *args: ArrayTerm) -> ArrayTerm:
        prefix = op[0] if op[0] in "fw" else ""
        kind = op.removeprefix(prefix)
        if kind == "mac":
            return self.apply(f"{prefix}add", self.apply(f"{prefix}mul", *args[:2]), args[2])
        if kind in ("sub", "neg"):
            negative = self.apply(f"{prefix}mul", self.literal(-1.0 if prefix == "f" else -1), args[-1])
            return negative if kind == "neg" else self.apply(f"{prefix}add", args[0], negative)
        if kind == "select":
            return self._select(op, *args)
        if op in ("lt", "le", "eq", "ne", "min", "max") and all(is_number(arg) for arg in args):
            return self.linear(OPS[op].meaning(*(arg.data[0] for arg in args)))
        if kind in ("add", "mul"):
            return self._ring(op, args)
        if op in IDENTITIES and args[0] is self.literal(IDENTITIES[op]) and args[1].op == "fold":
            return args[1]
        # The first operand of Python's maximum wins against a NaN, so its order matters.
        commutes = OPS[op].commutes and op not in ("pymin", "pymax")
        return self.make(op, sorted(args, key=lambda arg: arg.number) if commutes else args)

    def _select(self, op: str, condition: ArrayTerm, chosen: ArrayTerm, other: ArrayTerm) -> ArrayTerm:
        if is_number(condition) or chosen is other:
            return chosen if chosen is other or condition.data[0] else other
        if condition.op == ("flt" if op == "fselect" else "lt") and condition.args in (
            (other, chosen),
            (chosen, other),
        ):
            extreme = "max" if condition.args[0] is other else "min"
            return self.apply(("py" if op == "fselect" else "") + extreme, other, chosen)
        if chosen.op in _SUMS and other.op == "carried" and (rest := self.without(chosen, other)):
            return self.apply(chosen.op, other, self._select(op, condition, rest, self.literal(IDENTITIES[chosen.op])))
        return self.make(op, (condition, chosen, other))

    def _ring(self, op: str, args: Iterable[ArrayTerm]) -> ArrayTerm:
        if not (self.ordered and op[0] == "f"):
            args = (part for arg in args for part in (arg.args if arg.op == op else (arg,)))
        parts = list(args)
        if op in ("add", "mul"):
            merged = [part for part in parts if (part.op == "linear" if op == "add" else is_number(part))]
            parts = [part for part in parts if part not in merged]
            if op == "add":
                parts.append(self.weighted(*((part, 1) for part in merged)))
            else:
                scaled = parts.pop() if [part.op for part in parts] == ["linear"] else self.linear(1)
                for number in merged:
                    scaled = self.weighted((scaled, number.data[0]))
                parts.append(scaled)
        identity = self.literal(IDENTITIES[op])
        parts = sorted((part for part in parts if part is not identity), key=lambda part: part.number)
        return self.make(op, parts) if len(parts) > 1 else parts[0] if parts else identity

    def without(self, update: ArrayTerm, total: ArrayTerm) -> ArrayTerm | None:
        """What an associative operation combines with `total`, if that is its first operand or may be."""
        if update.op not in IDENTITIES or total not in update.args[: 1 if update.op in ("pymin", "pymax") else None]:
            return None
        rest = list(update.args)
        rest.remove(total)
        return rest[0] if len(rest) == 1 else self.make(update.op, rest)

    def fold(self, op: str, variable: Hashable, size: int, body: ArrayTerm) -> ArrayTerm:
        """`body` combined over the variable's range. Factors that do not depend on it come out of a sum."""
        if size == 1 or body is self.literal(IDENTITIES[op]):
            return body
        if (product := _SUMS.get(op)) and not (self.ordered and op == "fadd"):
            factors = body.args if body.op == product else (body,)
            inside = self._ring(product, (arg for arg in factors if variable in arg.free))
            if inside is not body:
                outside = (arg for arg in factors if variable not in arg.free)
                return self._ring(product, (*outside, self.fold(op, variable, size, inside)))
        bound = self.linear(0, {("bound", body.height + 1): 1})
        return self.make("fold", [self.substituted(body, {variable: bound})], (op, size))

    def started(self, op: str, first: ArrayTerm, fold: ArrayTerm) -> ArrayTerm:
        """A fold that starts from `first`. Where order matters, that differs from combining the two afterwards."""
        if fold is self.literal(IDENTITIES[op]):
            return first
        if self.ordered and op in ORDER_DEPENDENT:
            return self.make("started", (first, fold), op)
        return fold if first is self.literal(IDENTITIES[op]) else self.apply(op, first, fold)

    def substituted(self, term: ArrayTerm, changes: Mapping[Any, ArrayTerm]) -> ArrayTerm:
        """The term with linear terms in place of some variables, and other terms in place of some of its parts."""
        done: dict[ArrayTerm, ArrayTerm] = {old: new for old, new in changes.items() if isinstance(old, ArrayTerm)}
        everywhere = bool(done)

        def visit(part: ArrayTerm) -> ArrayTerm:
            if part not in done:
                done[part] = rebuilt(part) if everywhere or not part.free.isdisjoint(changes) else part
            return done[part]

        def rebuilt(part: ArrayTerm) -> ArrayTerm:
            if part.op == "linear":
                moved = ((changes.get(each) or self.linear(0, {each: 1}), stride) for each, stride in part.data[1])
                return self.weighted((self.linear(part.data[0]), 1), *moved)
            if part.op == "fold":
                fresh = object()
                opened = {**changes, ("bound", part.height): self.linear(0, {fresh: 1})}
                return self.fold(part.data[0], fresh, part.data[1], self.substituted(part.args[0], opened))
            args = [visit(arg) for arg in part.args]
            if part.op == "started":
                return self.started(part.data, *args)
            return self.apply(part.op, *args) if part.op in OPS else self.make(part.op, args, part.data)

        return visit(term)


def is_number(term: ArrayTerm) -> bool:
    return term.op == "linear" and not term.free


def parts(*terms: ArrayTerm) -> set[ArrayTerm]:
    found, pending = set(terms), list(terms)
    while pending:
        fresh = set(pending.pop().args) - found
        found |= fresh
        pending += fresh
    return found
