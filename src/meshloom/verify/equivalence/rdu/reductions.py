"""Carries that lanes and instances each keep apart, and the cells that put the parts together again.

A part is what one carry holds after some of the iterations. Two arguments let parts be merged in any grouping:

- A partial takes op(itself, x) on each trip and starts at op's identity, and x reads no such carry. The operation
  associates and commutes, so op of the parts of disjoint sets of iterations is the part of their union.
- A keyed carry takes y on the trips where a condition holds, and a stamp then takes the index. If the condition reads
  no carry, the part with the later stamp is the union's. If it also says that y strictly beats the key, the part with
  the better key is, and between equal keys the one with the earlier stamp.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from meshloom.verify.equivalence.algebra import ORDERED, Terms, conjuncts, unwrapped
from meshloom.verify.equivalence.cases import equal
from meshloom.verify.equivalence.summary import CounterSymbol, Register
from meshloom.verify.equivalence.terms import Term

_ASSOCIATIVE = {"int": ("add", "mul", "and", "or", "xor", "min", "max"), "float": ("fadd", "fmul", "fmin", "fmax")}


def as_partial(terms: Terms, register: Register) -> list[str]:
    """The operations under which a register is a partial: several only if it gathers nothing. Sets its element."""
    ops = [op for op in _ASSOCIATIVE[register.now.sort] if terms.identity(op) is register.init]
    element = terms.substitute(register.next, {register.now: register.init})
    ops = [
        op
        for op in ops
        if not element.mentions(register.now) and terms.apply(op, register.now, element) is register.next
    ]
    if ops:
        register.reduces, register.element = ops[0], element
        register.after = register.init if element is register.init else register.after
    return ops


class Update(NamedTuple):
    """A register takes `value` on the trips where `condition` holds, and otherwise stays."""

    condition: Term
    value: Term


def as_update(terms: Terms, register: Register) -> Update:
    now, following = register.now, register.next
    if following is now:
        return Update(terms.zero, register.init)
    if following.op == "select" and now in following.args[1:]:
        condition, taken, otherwise = following.args
        return Update(condition, taken) if otherwise is now else Update(terms.negation(condition), otherwise)
    if following.op in ("min", "max", "fmin", "fmax") and now in following.args:
        rest = tuple(arg for arg in following.args if arg is not now)
        value = rest[0] if len(rest) == 1 else terms.rebuilt(following, rest)
        return Update(_beats(terms, following.op[-3:], value, now), value)
    return Update(terms.one, following)


def _beats(terms: Terms, best: str, a: Term, b: Term) -> Term:
    return terms.apply("lt" if a.sort == "int" else "flt", *((b, a) if best == "max" else (a, b)))


@dataclass
class Keyed:
    """The `members` change on just the trips that `stamp` records. If there is a `key`, its `best` (min, max) wins."""

    stamp: Register
    members: list[Register]
    key: Register | None = None
    best: str = ""


def keyed_groups(terms: Terms, registers: Sequence[Register], counter: CounterSymbol, carried: int) -> list[Keyed]:
    """`carried` has the symbols of all the loop's scalar registers."""
    updates = [(register, as_update(terms, register)) for register in registers]
    updates = [(register, update) for register, update in updates if not update.value.symbols & carried]
    groups = []
    for stamp, (condition, value) in updates:
        before_first = counter.step > 0 and stamp.init.sort == "int" and stamp.init.high < counter.start.low
        if stamp.variable or not before_first or (value is not counter.seen(terms) and condition is not terms.zero):
            continue
        members = [(register, update.value) for register, update in updates if update.condition is condition]
        group = Keyed(stamp, [register for register, _ in members])
        on_carries = [part for part in conjuncts(condition) if part.symbols & carried]
        for register, candidate in members:
            for best in ("min", "max") if condition.mentions(register.now) else ():
                if on_carries == [_beats(terms, best, candidate, register.now)]:
                    group.key, group.best = register, best
        if group.key or not on_carries:
            groups.append(group)
    return groups


@dataclass(eq=False)
class Split:
    """A register that `instances` keep apart, each in `lanes`. It is a partial of `ops`, or else in `groups`."""

    register: Register
    lanes: int
    instances: int
    ops: list[str] = field(default_factory=list)
    groups: list[Keyed] = field(default_factory=list)


class PartialResult(NamedTuple):
    """A split register over the iterations of some instances: a value for each lane, until it is `folded`."""

    split: Split
    instances: frozenset[int]
    folded: bool


class Parts:
    """Gives each part a symbol, and knows the cells that merge parts. The part of all iterations is the register's
    own value after a serial loop; no other part is ever equal to anything in the source."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.splits: dict[Term, Split] = {}
        self._symbols: dict[PartialResult, Term] = {}
        self._parts: dict[Term, PartialResult] = {}
        self._folds: dict[tuple[object, ...], Term] = {}

    def final(self, register: Register, instance: int) -> Term:
        """What a register holds on one instance after its loop."""
        split = self.splits.get(register.now)
        if split is None:
            return register.after
        own = frozenset([instance if split.instances > 1 else 0])
        lanes, folded = (self._symbol(register, own, state) for state in (split.lanes == 1, True))
        if split.lanes > 1:
            for op in split.ops:
                self._folds[op, split.lanes, lanes] = folded
            for group in split.groups:
                self._folds["pick", split.lanes, self._winning_lanes(group, own, split.lanes), lanes] = folded
        return lanes

    def fold(self, op: str, lanes: int, args: Sequence[Term]) -> Term:
        return self._folds.get((unwrapped(op), lanes, *args)) or self.terms.symbol(f"{op} over lanes", args[-1].sort)

    def apply(self, op: str, args: Sequence[Term]) -> Term:
        """A cell's value."""
        parts = self._parts
        if op in ("mac", "fmac") and len(args) == 3 and args[0] in parts and args[1] in parts:
            return self.apply(op[:-3] + "add", [self.apply(op[:-3] + "mul", args[:2]), args[2]])
        result = self.terms.apply(op, *args)
        a, b = (parts.get(arg) for arg in args[-2:]) if len(args) > 1 else (None, None)
        if a and b and a.split is b.split and a.folded and b.folded and a.instances.isdisjoint(b.instances):
            chooses = unwrapped(op) == "select" and any(
                equal(self.terms, self.terms.truth(args[0]), self._wins(group, a.instances, b.instances))
                for group in a.split.groups
            )
            if chooses or unwrapped(op) in a.split.ops:
                return self._symbol(a.split.register, a.instances | b.instances, folded=True)
        return result

    def _symbol(self, register: Register, instances: frozenset[int], folded: bool) -> Term:
        part = PartialResult(self.splits[register.now], instances, folded)
        if folded and len(instances) == part.split.instances:
            return part.split.register.after
        if part not in self._symbols:
            symbol = self._symbols[part] = self.terms.symbol(f"part of {register.now.data}", register.now.sort)
            symbol.symbols |= register.after.symbols
            self._parts[symbol] = part
        return self._symbols[part]

    def _winning_lanes(self, group: Keyed, instances: frozenset[int], lanes: int) -> Term:
        """The flag of the lanes whose trip wins. Notes the folds that lead up to it."""
        terms = self.terms
        stamps, stamp = (self._symbol(group.stamp, instances, folded) for folded in (False, True))
        if group.key:
            keys, key = (self._symbol(group.key, instances, folded) for folded in (False, True))
            self._folds[group.best if key.sort == "int" else f"f{group.best}", lanes, keys] = key
            stamps = terms.choose(self._tied(keys, key), stamps, terms.identity("min"))
        self._folds["min" if group.key else "max", lanes, stamps] = stamp
        return terms.apply("eq", stamps, stamp)

    def _wins(self, group: Keyed, a: frozenset[int], b: frozenset[int]) -> Term:
        """Whether the part of instances `a` is also that of both."""
        terms = self.terms
        first, second = (self._symbol(group.stamp, side, folded=True) for side in (a, b))
        if group.key is None:
            return terms.apply("lt", second, first)
        keys = self._symbol(group.key, a, folded=True), self._symbol(group.key, b, folded=True)
        return terms.choose(self._tied(*keys), terms.apply("lt", first, second), _beats(terms, group.best, *keys))

    def _tied(self, a: Term, b: Term) -> Term:
        if a.sort == "float":
            self.terms.assumed[ORDERED] = None
        return self.terms.apply("eq" if a.sort == "int" else "feq", a, b)
