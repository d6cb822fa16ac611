"""Finds the carries that need not be serial, and rewrites them so that lanes and instances can each keep their own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from meshloom.errors import Span
from meshloom.ir.ops import IDENTITIES, for_kind, identity
from meshloom.mapping.lowering.nest import NestCarry, NestLoop, NestValue, inputs, loops, upstream, walk
from meshloom.mapping.lowering.values import NestValues

T = TypeVar("T")

_INVERSE = {"sub": "add", "wsub": "wadd", "fsub": "fadd"}
_ORDERS = {"lt": "", "le": "", "flt": "py", "fle": "py"}
_KEEPS_FIRST = ("pymin", "pymax")
"""Where either operand is NaN these give the first. With the carry first they skip NaNs, in any order; with it second,
a NaN forgets all that came before it, and the order matters."""


@dataclass(frozen=True)
class Spread:
    """How reductions are taken apart. `lanes` and `instances` are by loop number; a loop in `instances` hands its
    results to another stage, even if it has just one."""

    width: int = 64
    ordered_floats: bool = False
    lanes: Mapping[int, int] = field(default_factory=dict)
    instances: Mapping[int, int] = field(default_factory=dict)


def new_carry(variable: str, loop: NestLoop, init: NestValue, span: Span) -> NestCarry:
    carry = NestCarry(variable, loop, init)
    carry.value = carry.next = NestValue("carry", (), init.kind, span, loop, carry, frozenset([carry]))
    carry.final = NestValue("final", (), init.kind, span, loop.scope, carry)
    loop.carries.append(carry)
    return carry


def results(loop: NestLoop, values: NestValues, spread: Spread | None) -> dict[str, NestValue]:
    """Each carried variable after the loop. With a `spread`, its reductions are rewritten."""
    found: dict[str, NestValue] = {}
    rewriter = _Rewriter(loop, values, spread) if spread and loop.bounds else None
    partials = rewriter.partials() if rewriter else []
    groups = rewriter.keyed() if rewriter else []
    _note_dependences(loop)
    if rewriter:
        found = {carry.variable: rewriter.merged(carry, op, init) for carry, op, init in partials}
        for group in groups:
            found |= rewriter.winners(group)
    for carry in loop.carries:
        if carry.role == "variable" and carry.variable not in found:
            found[carry.variable] = rewriter.instances(carry.final)[0] if rewriter else carry.final
    return found


def _note_dependences(loop: NestLoop) -> None:
    """A final depends on whatever outer carries reach the loop's own."""
    read = [*inputs(loop), *loop.recurring]
    outer = frozenset().union(*(value.carries for value in read)).difference(loop.carries)
    for carry in loop.carries:
        carry.final.carries = outer


@dataclass(frozen=True)
class _ConditionalCarries:
    """Carries that take these values on one `condition`. The iteration with the `best` ("min" or "max") `key` wins,
    or else the last."""

    carries: dict[NestCarry, NestValue]
    condition: NestValue
    key: NestCarry | None = None
    best: str = ""


class _Rewriter:
    def __init__(self, loop: NestLoop, values: NestValues, spread: Spread) -> None:
        self.loop, self.values, self.spread = loop, values, spread
        self.lanes = spread.lanes.get(loop.number, 1)
        read = [value for item in walk(loop.body) for value in inputs(item)]
        read += [value for inner in loops(loop.body) for value in inner.recurring]
        self.observed = frozenset().union(*(value.carries for value in read))

    def _private(self, carries: list[NestCarry]) -> bool:
        """Whether nothing else in the loop reads these carries."""
        others = (other.next.carries for other in self.loop.carries if other not in carries)
        return self.observed.union(*others).isdisjoint(carries)

    def _identity(self, op: str) -> NestValue:
        return self.values.const(identity(op, self.spread.width))

    def partials(self) -> list[tuple[NestCarry, str, NestValue]]:
        """Restarts each plain reduction from its identity. Gives its operation and its former start.

        A float product keeps its order: ordinary factors on one lane can overflow where the whole does not.
        """
        found = []
        for carry in self.loop.carries:
            update = update_of(carry, self.values, self.spread.width) if self._private([carry]) else None
            if update is None or not update[1].carries.isdisjoint(self.loop.carries):
                continue
            op, operand = update
            if op != "fmul" and not (self.spread.ordered_floats and op == "fadd"):
                found.append((carry, op, carry.init))
                carry.next = self.values.apply(op, (carry.value, operand), carry.next.span)
                carry.init, carry.role, carry.spreads = self._identity(op), "partial", True
        return found

    def keyed(self) -> list[_ConditionalCarries]:
        """The last values and arg-bests. Those that lanes or instances will keep apart are returned."""
        if self.loop.step < 0 or self.values.forms.of(self.loop.bounds[0]).terms:
            return []
        together: dict[NestValue, dict[NestCarry, NestValue]] = {}
        for carry in self.loop.carries:
            if assignment := self._assignment(carry):
                together.setdefault(assignment[0], {})[carry] = assignment[1]
        groups = [self._group(taken, condition) for condition, taken in together.items() if self._private([*taken])]
        found = [group for group in groups if group]
        for group in found:
            for carry in group.carries:
                carry.spreads = True
        return found if self.lanes > 1 or self.spread.instances.get(self.loop.number, 1) > 1 else []

    def _assignment(self, carry: NestCarry) -> tuple[NestValue, NestValue] | None:
        """The condition on which a carry takes a value that no carry feeds, and that value, if it otherwise stays."""
        select, always = self.values.select, self.values.const(1)
        known: dict[NestValue, tuple[NestValue, NestValue | None]] = {carry.value: (self.values.const(0), None)}
        for value in upstream([carry.next], lambda each: carry in each.carries):
            if value.op.endswith("select"):
                test, span = value.args[0], value.span
                (first, chosen), (second, other) = (known.get(side, (always, side)) for side in value.args[1:])
                taken = select(test, chosen, other, span) if chosen and other else chosen or other
                known[value] = select(test, first, second, span), taken
        condition, taken = known.get(carry.next, (always, carry.next))
        return (condition, taken) if taken and taken.carries.isdisjoint(self.loop.carries) else None

    def _group(self, taken: dict[NestCarry, NestValue], condition: NestValue) -> _ConditionalCarries | None:
        """A condition that reads a carry must ask, beside guards that read none, that a value beat it strictly."""
        test = condition
        while test.op == "select" and 0 in (test.args[1].constant, test.args[2].constant):
            guard, rest = test.args[0], test.args[1 + (test.args[2].constant != 0)]
            if guard.carries.isdisjoint(self.loop.carries):
                test = rest
            elif rest.carries.isdisjoint(self.loop.carries) and test.args[2].constant == 0:
                test = guard
            else:
                break
        if test.carries.isdisjoint(self.loop.carries):
            return _ConditionalCarries(taken, condition)
        for key, value in taken.items() if test.op in ("lt", "flt") else ():
            for best, args in (("max", test.args), ("min", test.args[::-1])):
                if args == (key.value, value):
                    return _ConditionalCarries(taken, condition, key, best)
        return None

    def _fold(self, op: str, args: tuple[NestValue, ...], span: Span) -> NestValue:
        if self.lanes == 1:
            return args[-1]
        return self.values.node("fold", args, args[-1].kind, span, (op, self.lanes))

    def instances(self, value: NestValue) -> list[NestValue]:
        if self.loop.number not in self.spread.instances:
            return [value]
        numbers = range(self.spread.instances[self.loop.number])
        return [self.values.node("instance", (value,), value.kind, value.span, number) for number in numbers]

    def merged(self, carry: NestCarry, op: str, init: NestValue) -> NestValue:
        span = carry.next.span
        level = self.instances(self._fold(op, (carry.final,), span))
        total = _by_pairs(level, lambda *pair: self.values.apply(op, pair, span))
        return total if init is self._identity(op) else self.values.apply(op, (init, total), span)

    def winners(self, group: _ConditionalCarries) -> dict[str, NestValue]:
        """A group's variables from the lane, and then the instance, whose iteration wins."""
        values, span = self.values, next(iter(group.carries)).value.span
        for carry, taken in group.carries.items():
            carry.next = values.select(group.condition, taken, carry.value, carry.next.span)
        stamp = self._stamp(group, span)
        kept = {carry: carry.final for carry in group.carries}
        when = stamp.final
        if self.lanes > 1:
            if key := group.key:
                best = self._fold(for_kind(group.best, key.final.kind), (key.final,), span)
                when = values.select(
                    values.apply(for_kind("eq", key.final.kind), (key.final, best), span),
                    when,
                    self._identity("min"),
                    span,
                )
            winner = self._fold("min" if key else "max", (when,), span)
            flag, when = values.apply("eq", (when, winner), span), winner
            kept = {carry: self._fold("pick", (flag, carry.final), span) for carry in kept}
        columns = [self.instances(value) for value in (*kept.values(), when)]
        level = [dict(zip([*kept, stamp], row, strict=True)) for row in zip(*columns, strict=True)]
        winning = _by_pairs(level, lambda first, second: self._better(group, stamp, [first, second], span))
        return {carry.variable: winning[carry] for carry in kept}

    def _stamp(self, group: _ConditionalCarries, span: Span) -> NestCarry:
        never = self.values.const(self.values.forms.of(self.loop.bounds[0]).const - 1)
        first = next(iter(group.carries))
        stamp = new_carry(first.variable, self.loop, never, span)
        stamp.role, stamp.spreads = "stamp", True
        stamp.next = self.values.select(group.condition, self.loop.index, stamp.value, span)
        stamp.final.carries = first.final.carries
        return stamp

    def _better(
        self, group: _ConditionalCarries, stamp: NestCarry, pair: list[dict[NestCarry, NestValue]], span: Span
    ) -> dict[NestCarry, NestValue]:
        first, second = pair
        apply = self.values.apply
        if key := group.key:
            keys = first[key], second[key]
            beats = apply(for_kind("lt", key.final.kind), keys if group.best == "max" else keys[::-1], span)
            earlier = apply("lt", (second[stamp], first[stamp]), span)
            takes = self.values.select(apply(for_kind("eq", key.final.kind), keys, span), earlier, beats, span)
        else:
            takes = apply("lt", (first[stamp], second[stamp]), span)
        return {carry: self.values.select(takes, second[carry], first[carry], span) for carry in first}


def _by_pairs(level: list[T], combine: Callable[[T, T], T]) -> T:
    """Combines neighbours, in a tree."""
    while len(level) > 1:
        pairs = (level[at : at + 2] for at in range(0, len(level), 2))
        level = [combine(*pair) if len(pair) == 2 else pair[0] for pair in pairs]
    return level[0]


def update_of(carry: NestCarry, values: NestValues, width: int) -> tuple[str, NestValue] | None:
    """The `op` and the `x` for which the carry's next value is op(carry, x), if there are such."""
    known: dict[NestValue, tuple[str, NestValue | None]] = {carry.value: ("", None)}
    for value in upstream([carry.next], lambda each: carry in each.carries):
        if step := _step(value, known, carry, values, width):
            known[value] = step
    op, operand = known.get(carry.next, ("", None))
    return (op, operand) if operand else None


def _step(
    value: NestValue,
    known: dict[NestValue, tuple[str, NestValue | None]],
    carry: NestCarry,
    values: NestValues,
    width: int,
) -> tuple[str, NestValue] | None:
    op, args = _as_extreme(value) or (value.op, value.args)
    dependent = [arg for arg in args if carry in arg.carries]
    if not dependent or any(arg not in known for arg in dependent):
        return None
    so_far = {known[arg][0] for arg in dependent} - {""}
    if op in ("select", "fselect"):
        if dependent != list(args[1:]) or len(so_far) != 1:
            return None
        (op,) = so_far
        chosen, other = (known[arg][1] or values.const(identity(op, width)) for arg in dependent)
        return op, values.select(args[0], chosen, other, value.span)
    reducing = _INVERSE.get(op, op)
    listed = reducing in IDENTITIES
    comes_late = op in (*_INVERSE, *_KEEPS_FIRST) and args[0] not in dependent
    if not listed or len(dependent) > 1 or so_far - {reducing} or comes_late:
        return None
    before, operand = known[dependent[0]][1], args[args[0] is dependent[0]]
    if before and op in _KEEPS_FIRST:
        before = values.apply(op, (values.const(identity(op, width)), before), value.span)
    if before is None and op == "fsub":
        return reducing, values.apply("fneg", (operand,), value.span)
    if before is None and op not in _INVERSE:
        return op, operand
    return reducing, values.apply(op, (before or values.const(identity(reducing, width)), operand), value.span)


def _as_extreme(value: NestValue) -> tuple[str, tuple[NestValue, ...]] | None:
    """A select between the two sides of its own comparison, as a minimum or a maximum. The side that it takes when
    the comparison fails comes first."""
    if not value.op.endswith("select") or value.args[0].op not in _ORDERS:
        return None
    comparison, sides = value.args[0], value.args[1:]
    if comparison.args not in (sides, sides[::-1]):
        return None
    return _ORDERS[comparison.op] + ("min" if comparison.args == sides else "max"), sides[::-1]
