"""How many of the loads and stores that a nest issues reach the heap.

A store does not where its guard is 0, nor a speculated load whose address is outside its array. What decides those is
cut out of the nest as a function that counts them, and run on the given arguments.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from math import gcd, inf, prod
from typing import Any, NamedTuple

import numpy as np

from meshloom.design.cgra import Context, LoopCounts
from meshloom.ir import walk
from meshloom.ir.arguments import ArgumentValue
from meshloom.ir.expressions import NOWHERE, assignment, scalar
from meshloom.ir.function import (
    Apply,
    ArrayVar,
    Const,
    Expr,
    For,
    Function,
    If,
    Load,
    Returned,
    Stmt,
    Store,
    Var,
    While,
)
from meshloom.ir.ops import for_kind
from meshloom.mapping.cgra.addresses import Address, HeapAccess
from meshloom.mapping.cgra.dfg import in_order
from meshloom.mapping.lowering.linear import Forms
from meshloom.mapping.lowering.nest import Item, Nest, NestLoop, NestValue, Put, around, inputs

SAMPLED_ABOVE, LONGEST_RUN = 2_000_000, 10_000_000
"""In operations. A count that takes more than the first is sampled. One whose iterations depend on each other cannot
be, and is not made if it takes more than the second."""
_FAULT = Const(-(2**32))
"""Stands for a fault, since no address that is made from it is inside an array."""
_DIVISIONS = ("div", "rem", "floordiv", "mod")


class HeapAccesses(NamedTuple):
    """The elements of each array that are loaded and stored, and what those counts assume."""

    loaded: dict[str, int]
    stored: dict[str, int]
    assumed: list[str]


class AccessCounter:
    """Counts the heap accesses of one nest, whose loops run as often as `trip_counts` say."""

    def __init__(
        self,
        function: Function,
        nest: Nest,
        addresses: Mapping[HeapAccess, Address],
        forms: Forms,
        trip_counts: Mapping[NestLoop | None, LoopCounts],
        args: Mapping[str, ArgumentValue],
    ) -> None:
        self.function, self.addresses, self.forms = function, addresses, forms
        self.trip_counts, self.args = trip_counts, args
        self.steps = in_order(nest).steps
        self.arrays = {array.name: array for array in function.arrays}
        self.ahead: dict[HeapAccess, int] = {}
        """For a load in an open loop, the iterations past the last in which it is issued before they are cancelled."""

    def counted(self, contexts: Sequence[Context]) -> HeapAccesses:
        self.ahead = dict(self._running_ahead(contexts))
        issued = {
            access: self.trip_counts[access.scope].total
            + self.trip_counts[access.scope].entered * self.ahead.get(access, 0)
            for access in self.addresses
        }
        speculated, shares = _speculated(self.function), dict[HeapAccess, float]()
        doubtful = [each for each in self.addresses if issued[each] and self._may_miss(each, speculated)]
        deciding = {access: self._deciding(access) for access in doubtful}
        given = [access for access in doubtful if self._is_given(deciding[access])]
        sampled = []
        for serial in (False, True):
            accesses = [access for access in given if _is_serial(deciding[access]) == serial]
            items = set[Item]().union(*map(deciding.__getitem__, accesses))
            strides, thinned = ({}, False) if serial else self._strides(items)
            if accesses and self._length(items, strides) <= LONGEST_RUN:
                shares |= _CountingFunction(self, accesses, items, strides).shares()
                sampled += accesses * thinned
        totals = Counter[str](), Counter[str]()
        for access, address in self.addresses.items():
            totals[isinstance(access, Put)][address.array] += round(issued[access] * shares.get(access, 1))
        bounded = [access for access in doubtful if access not in shares]
        notes = {
            "are all taken to reach the heap, which is an upper bound: no run counted them": bounded,
            "reach the heap as often as in a sample of their iterations": sampled,
        }
        assumed = [f"the guarded accesses to {self._names(each)} {how}" for how, each in notes.items() if each]
        return HeapAccesses(dict(totals[0]), dict(totals[1]), assumed)

    def _names(self, accesses: Iterable[HeapAccess]) -> str:
        return ", ".join(dict.fromkeys(self.addresses[access].array for access in accesses))

    def _running_ahead(self, contexts: Sequence[Context]) -> Iterator[tuple[HeapAccess, int]]:
        for context in (context for context in contexts if context.counter is None):
            issues = [(each, each.stage * context.ii + w.slot) for w in context.words if (each := w.instruction)]
            stop = max(time for instruction, time in issues if instruction.stops)
            times = {(cell.array, cell.offset, cell.span): time for each, time in issues for cell in each.cells}
            for access, address in self.addresses.items():
                if isinstance(access, NestValue) and access.scope and access.scope.number == context.loop:
                    yield access, max(0, stop - times[address.array, address.offset, access.span]) // context.ii

    def _may_miss(self, access: HeapAccess, speculated: set[str]) -> bool:
        if isinstance(access, Put):
            return not access.guard.constant
        address = self.addresses[access]
        if address.array not in speculated:
            return bool(self.ahead.get(access))
        low, high = self.forms.interval(address.form)
        return bool(address.checked) or not 0 <= low <= high < prod(self.arrays[address.array].shape)

    def _deciding(self, access: HeapAccess) -> set[Item]:
        """All that decides whether an access is issued and reaches the heap."""
        found: set[Item] = set()
        pending: list[Item] = [*around(access.scope), *([access.guard] if isinstance(access, Put) else access.args)]
        while pending:
            if (item := pending.pop()) in found:
                continue
            found.add(item)
            assert isinstance(item, NestValue | Put | NestLoop)
            pending += [*inputs(item), *around(item.scope)]
            if isinstance(item, NestLoop):
                pending += filter(None, [item.again])
            elif isinstance(item, NestValue) and item.op in ("carry", "final"):
                pending += [item.detail.value, item.detail.init, item.detail.next]
            elif isinstance(item, NestValue) and item.op == "load":
                pending += (each for each in self.addresses if isinstance(each, Put) and each.array == item.detail)
        return found

    def _is_given(self, items: set[Item]) -> bool:
        return all(name in self.args or self.arrays[name].role == "local" for name in _read(items))

    def _length(self, items: set[Item], strides: Mapping[NestLoop, int]) -> float:
        return sum(
            self.trip_counts[scope].total / prod(strides.get(loop, 1) for loop in around(scope)) * work
            for scope, steps in self.steps.items()
            if (work := sum(item in items for item in steps) + (scope in items))
        )

    def _strides(self, items: set[Item]) -> tuple[dict[NestLoop, int], bool]:
        """One iteration does for a loop whose index decides nothing. While the count is too long, the longest loop is
        sampled, at a stride that shares no factor with its length or another's stride. Says whether any is."""
        loops = [loop for loop in self.steps if loop and loop in items and self.trip_counts[loop].entered]
        lengths = {loop: self.trip_counts[loop].total // self.trip_counts[loop].entered for loop in loops}
        strides = {loop: lengths[loop] for loop in loops if loop.index not in items and self.forms.values(loop)}
        thinned = False
        while self._length(items, strides) > SAMPLED_ABOVE:
            loop = max(loops, key=lambda loop: lengths[loop] / strides.get(loop, 1), default=None)
            if loop is None or lengths[loop] < 4 * strides.get(loop, 1):
                break
            avoided = 30 * lengths[loop] * prod(strides.values())
            strides[loop] = next(each for each in count(strides.get(loop, 1) * 3 // 2 + 1) if gcd(each, avoided) == 1)
            thinned = True
        return strides, thinned


class _CountingFunction:
    """The `items` of a nest as a function, which returns how often each access is issued and how often it arrives."""

    def __init__(
        self, counter: AccessCounter, accesses: list[HeapAccess], items: set[Item], strides: Mapping[NestLoop, int]
    ) -> None:
        self.counter, self.items, self.strides = counter, items, strides
        self.counts = {each: (Var(f"issued{n}", "int"), Var(f"arrived{n}", "int")) for n, each in enumerate(accesses)}
        self.scalars: dict[str, Any] = {each.name: each.value for each in counter.function.scalars} | dict(counter.args)

    def shares(self) -> dict[HeapAccess, float]:
        """The share of each access's issues that reach the heap. Empty if the run faults or is too long."""
        from meshloom.interp.arithmetic import Arithmetic
        from meshloom.interp.vm import Mode, VirtualMachine

        read = [self.counter.arrays[name] for name in sorted(_read(self.items))]
        arrays = tuple(ArrayVar(each.name, each.precision, (prod(each.shape),), each.role) for each in read)
        results = tuple(Returned(each.name) for pair in self.counts.values() for each in pair)
        function = Function("accesses", (), arrays, self._block(None, Const(0)), results)
        args = {each.name: np.ravel(self.counter.args[each.name]) for each in arrays if each.role == "parameter"}
        if not (ran := VirtualMachine(function, Arithmetic()).run(args, Mode.NEAREST, steps=LONGEST_RUN)):
            return {}
        found = {access: [ran.scalars[each.name] for each in pair] for access, pair in self.counts.items()}
        return {access: arrived / issued for access, (issued, arrived) in found.items() if issued}

    def _of(self, value: NestValue) -> Expr:
        if value.op not in ("const", "argument"):
            return _variable(value)
        number = value.detail if value.op == "const" else self.scalars[value.detail]
        return Const(float(np.float32(number)) if value.kind == "float" else int(number))

    def _block(self, scope: NestLoop | None, past: Expr) -> tuple[Stmt, ...]:
        """`past` is how many iterations this one is past its loop's last."""
        body: list[Stmt] = []
        for item in self.counter.steps[scope]:
            if isinstance(item, NestValue | Put) and item in self.counts:
                issued, arrived = self.counts[item]
                happens = scalar("ne", self._of(item.guard), 0) if isinstance(item, Put) else self._inside(item)
                both = (
                    assignment(issued, scalar("add", issued, 1)),
                    assignment(arrived, scalar("add", arrived, happens)),
                )
                body.append(_when(scalar("le", past, self.counter.ahead.get(item, 0)), *both))
            if item not in self.items:
                continue
            if isinstance(item, NestLoop):
                body += self._loop(item)
            elif isinstance(item, Put):
                store = Store(item.array, (self._address(item),), self._of(item.value), NOWHERE)
                body.append(_when(scalar("select", past, 0, self._of(item.guard)), store))
            elif isinstance(item, NestValue):
                body.append(assignment(_variable(item), self._computed(item)))
        return tuple(body)

    def _address(self, access: HeapAccess) -> Expr:
        base, index = map(self._of, access.index if isinstance(access, Put) else access.args)
        return scalar("add", scalar("add", base, index), self.counter.addresses[access].offset)

    def _inside(self, load: NestValue) -> Expr:
        return _below(self._address(load), Const(prod(self.counter.arrays[load.detail].shape)))

    def _computed(self, value: NestValue) -> Expr:
        args = [self._of(each) for each in value.args]
        if value.op == "load":
            loaded = Load(value.detail, (self._address(value),), NOWHERE)
            fault = Const(inf) if value.kind == "float" else _FAULT
            return scalar(for_kind("select", value.kind), self._inside(value), loaded, fault)
        if value.op == "bound":
            return scalar("select", _below(*args), args[0], _FAULT)
        result = scalar(value.op, *args)
        return scalar("select", args[1], result, _FAULT) if value.op in _DIVISIONS else result

    def _loop(self, loop: NestLoop) -> list[Stmt]:
        carries = [carry for carry in loop.carries if carry.value in self.items]
        past, nexts = Var(f"past{loop.number}", "int"), [_variable(carry.value, "next") for carry in carries]
        first = [
            assignment(_variable(end), self._of(carry.init)) for carry in carries for end in (carry.value, carry.final)
        ]
        body = [*self._block(loop, past), *map(assignment, nexts, (self._of(carry.next) for carry in carries))]
        body.append(
            _when(scalar("eq", past, 0), *map(assignment, (_variable(carry.final) for carry in carries), nexts))
        )
        if loop.again:
            body.append(
                assignment(past, scalar("select", past, scalar("add", past, 1), scalar("eq", self._of(loop.again), 0)))
            )
        body += map(assignment, (_variable(carry.value) for carry in carries), nexts)
        if loop.again:
            most = max((ahead for load, ahead in self.counter.ahead.items() if load.scope is loop), default=0)
            repeated: Stmt = While(scalar("le", past, most), tuple(body), NOWHERE)
        else:
            (start, stop), stride = map(self._of, loop.bounds), self.strides.get(loop, 1)
            middle = scalar("add", start, stride // 2 * loop.step)
            repeated = For(_variable(loop.index).name, middle, stop, stride * loop.step, tuple(body), NOWHERE)
        return [*first, assignment(past, Const(0)), _when(self._of(loop.guard), repeated)]


def _speculated(function: Function) -> set[str]:
    """The arrays that the source reads under a condition."""
    parts = walk.parts(*walk.expressions(function.body))
    roots = [part for part in parts if isinstance(part, Apply) and part.op.endswith("select")]
    operands = walk.expressions(each for each in walk.statements(function.body) if isinstance(each, If))
    return {part.array for part in walk.parts(*roots, *operands) if isinstance(part, Load)}


def _read(items: set[Item]) -> set[str]:
    return {item.detail for item in items if isinstance(item, NestValue) and item.op == "load"}


def _is_serial(items: set[Item]) -> bool:
    """Whether an iteration may depend on those before it."""
    return any(
        isinstance(item, Put) or (item.again if isinstance(item, NestLoop) else getattr(item, "op", "") == "carry")
        for item in items
    )


def _variable(value: NestValue, prefix: str = "value") -> Var:
    return Var(f"{prefix}{value.serial}", value.kind)


def _below(index: Expr, size: Expr) -> Expr:
    return scalar("and", scalar("le", 0, index), scalar("lt", index, size))


def _when(condition: Expr, *body: Stmt) -> Stmt:
    return If(condition, body, (), NOWHERE)
