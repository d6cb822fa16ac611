"""What a nest of counted loops does, as assignments whose addresses are affine in the trip numbers."""

from collections import Counter
from math import prod
from typing import NamedTuple

from meshloom.ir import walk
from meshloom.ir.function import Apply, Assign, Check, Const, Expr, For, Function, If, Load, Stmt, Store, Var
from meshloom.verify.findings import Undecided

MAX_DEPTH = 64


class Linear(NamedTuple):
    """`const` plus a stride for each trip of some loops, which are numbered."""

    const: int
    strides: tuple[tuple[int, int], ...] = ()


class Element(NamedTuple):
    array: str
    address: Linear


class Running(NamedTuple):
    """A variable that is assigned more than once."""

    name: str


class Operation(NamedTuple):
    op: str
    args: tuple["Value", ...]


Value = Linear | float | Element | Running | Operation


class Effect(NamedTuple):
    """`loops` are the number and the trips of each loop around it."""

    loops: tuple[tuple[int, int], ...]
    target: Element | Running
    value: Value


class Effects:
    """`found` are the stores and the assignments to running variables, in the order of the text. Any other variable
    is replaced by its value. `fixed` are the parameters whose values were used."""

    def __init__(self, function: Function) -> None:
        self.found: list[Effect] = []
        self.fixed: dict[str, int | float] = {}
        self._shapes = {array.name: array.shape for array in function.arrays}
        self._parameters = {scalar.name: scalar.value for scalar in function.scalars}
        statements = list(walk.statements(function.body))
        assigned = Counter(each.target.name for each in statements if isinstance(each, Assign))
        assigned.update([*self._parameters, *{each.var for each in statements if isinstance(each, For)}])
        self._running = {name for name, times in assigned.items() if times > 1}
        self._stored = {each.array for each in statements if isinstance(each, Store)}
        self._loops = 0
        self._run(function.body, (), {})

    def _run(self, body: tuple[Stmt, ...], loops: tuple[tuple[int, int], ...], outer: dict[str, Value]) -> None:
        known = dict(outer)
        for statement in body:
            match statement:
                case Assign(target=Var(name=name)) if name in self._running:
                    self.found.append(Effect(loops, Running(name), self._value(statement.value, known)))
                case Assign():
                    if walk.reads(statement.value) & (self._running | self._stored):
                        raise Undecided(f"line {statement.span.line} keeps a copy of a value that changes")
                    known[statement.target.name] = self._value(statement.value, known)
                case Store():
                    self.found.append(
                        Effect(loops, self._element(statement, known), self._value(statement.value, known))
                    )
                case For() if statement.step and statement.var not in self._running and len(loops) < MAX_DEPTH:
                    start, stop = (self._linear(self._value(end, known)) for end in (statement.start, statement.stop))
                    trips = -((start.const - stop.const) // statement.step)
                    if start.strides or stop.strides or trips < 1:
                        raise Undecided(f"the loop on line {statement.span.line} has no fixed number of trips")
                    self._loops += 1
                    index = Linear(start.const, ((self._loops, statement.step),) if trips > 1 else ())
                    self._run(statement.body, (*loops, (self._loops, trips)), known | {statement.var: index})
                case If() if (holds := _constant(self._value(statement.condition, known))) is not None:
                    self._run(statement.then if holds else statement.otherwise, loops, known)
                case _ if not isinstance(statement, Check):
                    raise Undecided(f"line {statement.span.line} is no part of a product")

    def _value(self, expression: Expr, known: dict[str, Value], depth: int = 0) -> Value:
        if depth > MAX_DEPTH:
            raise Undecided(f"an expression is over {MAX_DEPTH} deep")
        match expression:
            case Const(value=value):
                return Linear(value) if isinstance(value, int) else value
            case Load():
                return self._element(expression, known, depth)
            case Apply(op=op, args=args):
                return _applied(op, tuple(self._value(arg, known, depth + 1) for arg in args))
            case Var(name=name) if name in self._running:
                return Running(name)
            case Var(name=name) if name in known:
                return known[name]
            case Var(name=name) if isinstance(self._parameters.get(name), int):
                self.fixed[name] = self._parameters[name]
                return Linear(int(self.fixed[name]))
        raise Undecided("a variable is read where it has no fixed value")

    def _element(self, access: Load | Store, known: dict[str, Value], depth: int = 0) -> Element:
        shape = self._shapes.get(access.array)
        if shape is None or len(shape) != len(access.index):
            raise Undecided(f"line {access.span.line} indexes no array of the function")
        address = Linear(0)
        for axis, index in enumerate(access.index):
            address = _plus(address, self._linear(self._value(index, known, depth + 1)), prod(shape[axis + 1 :]))
        return Element(access.array, address)

    @staticmethod
    def _linear(value: Value) -> Linear:
        if not isinstance(value, Linear):
            raise Undecided("an index or a bound is not affine")
        return value


def _plus(a: Linear, b: Linear, times: int) -> Linear:
    strides = dict(a.strides)
    for loop, stride in b.strides:
        strides[loop] = strides.get(loop, 0) + stride * times
    return Linear(a.const + b.const * times, tuple(sorted(each for each in strides.items() if each[1])))


def _constant(value: Value) -> int | None:
    return value.const if isinstance(value, Linear) and not value.strides else None


def _applied(op: str, args: tuple[Value, ...]) -> Value:
    match op, args:
        case "lt", (Linear(left, ()), Linear(right, ())):
            return Linear(int(left < right))
        case "select" | "fselect", (Linear(holds, ()), chosen, other):
            return chosen if holds else other
        case "mac" | "fmac", (a, b, c):
            prefix = op.removesuffix("mac")
            return _applied(f"{prefix}add", (_applied(f"{prefix}mul", (a, b)), c))
        case "add" | "sub", (Linear() as a, Linear() as b):
            return _plus(a, b, 1 if op == "add" else -1)
        case "mul", (Linear() as a, Linear(times, ())) | (Linear(times, ()), Linear() as a) if times.bit_length() < 64:
            return _plus(Linear(0), a, times)
    return Operation(op, args)
