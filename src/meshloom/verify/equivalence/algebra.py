"""The operations of the table on terms. Each rewrite here holds for all words, or records what it assumes."""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

from meshloom.ir.ops import IDENTITIES, OPS
from meshloom.verify.equivalence.terms import Ring, Sort, Term, combined, in_order, reachable, symbols_of
from meshloom.verify.findings import Refuted

FUSED = "a float multiply and the add that takes it may be one operation"
ORDERED = "no float that is compared is NaN, and the sign of a zero is of no account"

_ALIASES = {"pymin": "fmin", "pymax": "fmax", "wadd": "add", "wsub": "sub", "wmul": "mul", "fselect": "select"}
_FLOAT_IDENTITIES = {op: IDENTITIES[op] for op in ("fadd", "fmul", "fmin", "fmax")}


class Terms(Ring):
    """Builds terms in normal form. `assumed` collects what the rewrites of floats relied on, and `rewrites` has the
    result for each (operation, *operands) that was applied."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.assumed: dict[str, None] = {}
        self.rewrites: dict[tuple[Any, ...], Term] = {}

    def apply(self, op: str, *args: Term) -> Term:
        """An operation of `ir.ops.OPS`. Refutes one that is unknown or has the wrong operands."""
        if op not in OPS or OPS[op].takes != "".join(arg.sort[0] for arg in args):
            raise Refuted(f"there is no operation {op}({', '.join(arg.sort for arg in args)})")
        key = (op, *args)
        if key not in self.rewrites:
            self.rewrites[key] = self._rewrite(op, args)
        return self.rewrites[key]

    def choose(self, condition: Term, a: Term, b: Term) -> Term:
        """A program's choice between two integers or two floats."""
        return self.apply("select" if a.sort == "int" else "fselect", condition, a, b)

    def identity(self, op: str) -> Term:
        """The value that an associative operation ignores."""
        integers = {"add": 0, "mul": 1, "and": -1, "or": 0, "xor": 0, "min": self.most, "max": self.least}
        return self.const((integers | _FLOAT_IDENTITIES)[unwrapped(op)])

    def truth(self, term: Term) -> Term:
        return term if term.is_truth else self.negation(self.equals(term, self.zero))

    def negation(self, term: Term) -> Term:
        return self.within(self.sub(self.one, self.truth(term)), 0, 1)

    def all(self, conditions: Iterable[Term]) -> Term:
        parts = {part for condition in conditions for part in conjuncts(self.truth(condition))} - {self.one}
        if self.zero in parts or any(part.op == "poly" and self.negation(part) in parts for part in parts):
            return self.zero
        if len(parts) <= 1:
            return parts.pop() if parts else self.one
        return self.within(self.atom("all", in_order(parts), "int"), 0, 1)

    def any(self, conditions: Iterable[Term]) -> Term:
        return self.negation(self.all(map(self.negation, conditions)))

    def equals(self, a: Term, b: Term) -> Term:
        gap = self.sub(a, b)
        if gap is self.zero:
            return self.one
        if gap.low > 0 or gap.high < 0 or a.high < b.low or b.high < a.low:
            return self.zero
        for side, other in ((a, b), (b, a)):
            if side.is_truth and other.op == "const":
                return side if other.data else self.negation(side)
        if gap.op == "select" and self.zero in gap.args[1:]:
            return self.select(gap.args[0], *(self.equals(side, self.zero) for side in gap.args[1:]))
        if self._leads_negative(gap):
            gap = self.sub(b, a)
        return self.within(self.atom("eq", (gap, self.zero), "int"), 0, 1)

    def _leads_negative(self, term: Term) -> bool:
        """Whether its first unknown has a negative factor. Of a comparison and its mirror image, one is kept."""
        return next(factor for monomial, factor in self.polynomial(term).items() if monomial) < 0

    def less(self, a: Term, b: Term) -> Term:
        if a.high < b.low:
            return self.one
        if a is b or a.low >= b.high:
            return self.zero
        if b.is_truth and a is self.zero:
            return b
        # Terms may cross the comparison only where nothing wraps.
        if self.is_exact(a) and self.is_exact(b):
            gap = combined(self.polynomial(a), self.polynomial(b), -1)
            low, high = self.bounds(gap)
            if high < 0 or low >= 0:
                return self.const(int(high < 0))
            if self.least < low and high < self.most and all(self.wrap(factor) == factor for factor in gap.values()):
                a, b = self.of_polynomial(gap), self.zero
                if self._leads_negative(a):
                    mirrored = self.sub(self.const(-1), a)
                    return self.negation(self.within(self.atom("lt", (mirrored, b), "int"), 0, 1))
        return self.within(self.atom("lt", (a, b), "int"), 0, 1)

    def select(self, condition: Term, a: Term, b: Term) -> Term:
        """Chooses between two terms of any one sort."""
        condition = self.truth(condition)
        if condition.op == "const":
            return a if condition.data else b
        if condition.op == "poly" and self.negation(condition).op != "poly":
            condition, a, b = self.negation(condition), b, a
        a = a.args[1] if a.op == "select" and a.args[0] is condition else a
        b = b.args[2] if b.op == "select" and b.args[0] is condition else b
        if a is b:
            return a
        if a.sort == "int":
            return self.within(self._select_word(condition, a, b), min(a.low, b.low), max(a.high, b.high))
        if condition.op == "flt" and condition.args in ((a, b), (b, a)):
            return self._float("fmin" if condition.args == (a, b) else "fmax", (a, b))
        return self.atom("select", (condition, a, b), a.sort)

    def filled(self, value: Term) -> Term:
        """An array with one value everywhere."""
        return self.atom("filled", (value,), "int array" if value.sort == "int" else "float array")

    def write(self, array: Term, index: Sequence[Term], value: Term, guard: Term) -> Term:
        if value.sort != element_sort(array):
            raise Refuted(f"a value of kind {value.sort} is stored in an {array.sort}")
        guard = self.truth(guard)
        return array if guard is self.zero else self.atom("write", (array, guard, value, *index), array.sort)

    def read(self, array: Term, index: Sequence[Term]) -> Term:
        """An element, as a choice among the writes that may have made it."""
        hits = []
        while array.op == "write":
            array, guard, value, *where = array.args
            hit = self.all([guard, *(self.equals(a, b) for a, b in zip(where, index, strict=True))])
            hits.append((hit, value))
        found = array.args[0] if array.op == "filled" else self.atom("read", (array, *index), element_sort(array))
        for hit, value in reversed(hits):
            found = self.select(hit, value, found)
        return found

    def substitute(self, term: Term, values: Mapping[Term, Term]) -> Term:
        """A term with some of its atoms replaced, in normal form again."""
        done = dict(values)
        for node in reachable([term], symbols_of(values)):
            if node not in done:
                done[node] = self.rebuilt(node, tuple(done.get(arg, arg) for arg in node.args))
        return done.get(term, term)

    def rebuilt(self, term: Term, args: tuple[Term, ...]) -> Term:
        """The same operation on other arguments."""
        if args == term.args:
            return term
        match term.op:
            case "poly":
                atoms = {old.number: new for old, new in zip(term.args, args, strict=True)}
                total = self.zero
                for monomial, factor in term.data.items():
                    total = self.add(total, reduce(self.mul, (atoms[atom] for atom in monomial), self.one), factor)
                return total
            case "all":
                return self.all(args)
            case "filled":
                return self.filled(*args)
            case "read":
                return self.read(args[0], args[1:])
            case "write":
                return self.write(args[0], args[3:], args[2], args[1])
            case "and" | "or" | "xor" | "min" | "max":
                return reduce(lambda a, b: self._rewrite(term.op, (a, b)), args)
        return self._rewrite(term.op, args)

    def _rewrite(self, op: str, args: tuple[Term, ...]) -> Term:
        op = unwrapped(op)
        match op:
            case "add" | "sub":
                return self.add(args[0], args[1], 1 if op == "add" else -1)
            case "mul":
                return self.mul(*args)
            case "mac":
                return self.add(self.mul(args[0], args[1]), args[2])
            case "select":
                return self.select(*args)
            case "eq":
                return self.equals(*args)
            case "ne":
                return self.negation(self.equals(*args))
            case "lt":
                return self.less(*args)
            case "le":
                return self.negation(self.less(args[1], args[0]))
        if all(arg.op == "const" for arg in args) and (folded := self._folded(op, args)):
            return folded
        if op in ("and", "or", "xor", "min", "max"):
            return self._lattice(op, *args)
        if "f" in OPS[op].takes or OPS[op].gives == "float":
            return self._float(op, args)
        return self._word(op, args)

    def _folded(self, op: str, args: tuple[Term, ...]) -> Term | None:
        if op in ("pow", "shl") and args[1].data > self.width:
            return None
        try:
            return self.const(OPS[op].meaning(*(arg.data for arg in args)))
        except (ArithmeticError, ValueError):
            return None

    def _select_word(self, condition: Term, a: Term, b: Term) -> Term:
        if a.is_truth and b.is_truth:
            return self.any([self.all([condition, a]), self.all([self.negation(condition), b])])
        for op, ordering in (("min", (a, b)), ("max", (b, a))):
            if condition.op == "lt" and condition is self.less(*ordering):
                return self._lattice(op, a, b)
        left, right = self.polynomial(a), self.polynomial(b)
        shared = self.of_polynomial({key: factor for key, factor in left.items() if right.get(key) == factor})
        if shared is not self.zero:
            return self.add(shared, self.select(condition, self.sub(a, shared), self.sub(b, shared)))
        return self.atom("select", (condition, a, b), "int")

    def _lattice(self, op: str, a: Term, b: Term) -> Term:
        """An associative and commutative operation, flattened to the set of its operands."""
        if a.is_truth and b.is_truth:
            if op == "xor":
                return self.select(a, self.negation(b), b)
            return self.all([a, b]) if op in ("and", "min") else self.any([a, b])
        if op in ("min", "max"):
            for small, large in ((a, b), (b, a)):
                if small.high <= large.low:
                    return small if op == "min" else large
        operands = [part for side in (a, b) for part in (side.args if side.op == op else (side,))]
        identity = self.identity(op)
        constant = self.const(reduce(OPS[op].meaning, (x.data for x in operands if x.op == "const"), identity.data))
        parts = {x for x in operands if x.op != "const" and (op != "xor" or operands.count(x) % 2)}
        if not parts or (op, constant.data) in (("and", 0), ("or", -1)):
            return constant
        parts |= {constant} - {identity}
        term = parts.pop() if len(parts) == 1 else self.atom(op, in_order(parts), "int")
        if op in ("min", "max"):
            return self.within(term, OPS[op].meaning(a.low, b.low), OPS[op].meaning(a.high, b.high))
        if op == "and" and max(a.low, b.low) >= 0:
            return self.within(term, 0, min(side.high for side in (a, b) if side.low >= 0))
        return term

    def _word(self, op: str, args: tuple[Term, ...]) -> Term:
        """Shifts, divisions, powers and the bit count."""
        if op == "popcount":
            return self.within(self.atom(op, args, "int"), 0, 64)
        a, b = args
        if b.op != "const":
            return self.atom(op, args, "int")
        n = b.data
        if op == "wshl" or (op == "shl" and n >= 0):
            return self.mul(a, self.const(1 << (n % 64 if op == "wshl" else min(n, self.width))))
        if op == "pow" and 0 <= n <= 8:
            return reduce(self.mul, [a] * n, self.one)
        if op == "shr" and 0 <= n < self.width - 1:
            op, n = "floordiv", 1 << n
        if op in ("div", "rem") and n > 0 and a.low >= 0:
            op = "floordiv" if op == "div" else "mod"
        if op in ("div", "floordiv") and n == 1:
            return a
        if op == "mod" and n > 0 and n & (n - 1) == 0:
            return self._lattice("and", a, self.const(n - 1))
        term = self.atom(op, (a, self.const(n)), "int")
        if n > 0 and op == "floordiv":
            return self.within(term, a.low // n, a.high // n)
        return self.within(term, 0 if op == "mod" else 1 - n, n - 1) if n > 0 and op in ("mod", "rem") else term

    def _float(self, op: str, args: tuple[Term, ...]) -> Term:
        """Only rewrites that keep every rounding: the order of a sum stays as it is."""
        match op:
            case "fmac":
                self.assumed[FUSED] = None
                return self._rewrite("fadd", (self._rewrite("fmul", args[:2]), args[2]))
            case "fsub":
                return self._rewrite("fadd", (args[0], self._rewrite("fneg", args[1:])))
            case "fne":
                return self.negation(self._rewrite("feq", args))
            case "fle":
                self.assumed[ORDERED] = None
                return self.negation(self._rewrite("flt", args[::-1]))
            case "flt" if args[0] is args[1]:
                return self.zero
            case "fneg" if args[0].op == "fneg":
                return args[0].args[0]
            case "fmin" | "fmax":
                self.assumed[ORDERED] = None
                if args[0] is args[1]:
                    return args[0]
        for kept, other in (args, args[::-1]) if op in _FLOAT_IDENTITIES else ():
            if other.op == "const" and other.data == _FLOAT_IDENTITIES[op]:
                if op == "fadd":
                    self.assumed[ORDERED] = None
                return kept
        term = self.atom(op, in_order(args) if OPS[op].commutes else args, OPS[op].gives)
        return self.within(term, 0, 1) if op in ("flt", "feq") else term


def unwrapped(op: str) -> str:
    """The operation's name among terms, where every word wraps and a select is of any sort."""
    return _ALIASES.get(op, op)


def conjuncts(condition: Term) -> tuple[Term, ...]:
    return condition.args if condition.op == "all" else (condition,)


def element_sort(array: Term) -> Sort:
    return "int" if array.sort == "int array" else "float"
