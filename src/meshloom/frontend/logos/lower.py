"""Lowers a LOGOS function."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from meshloom.errors import BadInput, Span, suggest
from meshloom.frontend.core.build import Builder, build
from meshloom.frontend.core.names import Binding
from meshloom.frontend.core.values import NOTHING, ArrayView, Number, Value, describe, literal, number
from meshloom.frontend.logos import syntax as s
from meshloom.frontend.logos.entry import typed_arguments
from meshloom.frontend.logos.numbers import LogosNumbers
from meshloom.ir.function import Function, Source


def lower(program: s.Program, function: s.Definition, source: Source, args: Mapping[str, Any]) -> Function:
    arguments = typed_arguments(function, args)
    for parameter in function.parameters:
        given = arguments[parameter.name]
        if isinstance(given, np.ndarray) and not parameter.mutable and parameter.name in s.changed_names(function.body):
            # The function's own copy holds any Int, however narrow the argument's type.
            arguments[parameter.name] = given.astype(np.int64) if given.dtype.kind in "iu" else given
    return build(
        function.name,
        source,
        arguments,
        function.span,
        lambda builder: _LogosLowering(program, builder).entry(function),
    )


def _integer(value: Value, span: Span) -> Number:
    if not isinstance(value, Number) or value.type != "int":
        raise BadInput(f"an Int is needed here, but this can be {describe(value)}", span)
    return value


def _sequence(value: Value, span: Span) -> ArrayView:
    if not isinstance(value, ArrayView):
        raise BadInput(f"a Seq is needed here, not {describe(value)}", span)
    return value


class _LogosLowering:
    def __init__(self, program: s.Program, builder: Builder) -> None:
        self.program, self.builder = program, builder
        self.code, self.arrays, self.names = builder.code, builder.arrays, builder.names
        self.functions: list[s.Definition] = []

    def entry(self, function: s.Definition) -> Value:
        args: list[Value | Binding] = []
        for p in function.parameters:
            if p.type.rank and p.type.element.startswith("word"):
                raise BadInput("a Seq of Words cannot be an argument; pass Ints, and convert each", p.span)
            args.append(self.builder.parameter(p.name, p.span, writes_through=p.mutable, converts=False))
        result = self._inline(function, args, function.span, wanted=True, left={})
        if isinstance(result, ArrayView) and result.storage.element == "word64":
            raise BadInput("a Seq of Word64 cannot be a result; convert each with intOfWord64", function.span)
        return LogosNumbers(self.code, function.span).unsigned(result) if isinstance(result, Number) else result

    # Calls.

    def _call(self, node: s.Call, wanted: bool) -> Value:
        span, program = node.span, self.program
        if node.name == "args" or (node.name not in program.functions and node.name in program.natives):
            raise BadInput(f"'{node.name}' is native code, which a design cannot call; pass its value in", span)
        if fault := program.miscalled(node):
            raise BadInput(fault, span)
        function = program.functions[node.name]
        lent = [at for at, parameter in enumerate(function.parameters) if parameter.mutable]
        args: list[Value | Binding] = [*self._values(node.args, span, lent)]
        for at, (parameter, arg) in enumerate(zip(function.parameters, node.args, strict=True)):
            if parameter.mutable and isinstance(view := args[at], ArrayView) and (found := s.place(arg)):
                args[at] = Binding(view, self._binding(found[0]).key, None, self._binding(found[0]).borrows)
        left: dict[int, Binding] = {}
        result = self._inline(function, args, span, wanted, left)
        for at, binding in left.items():
            if at in lent and isinstance(binding.value, Number) and s.place(node.args[at]):
                self._set(node.args[at], binding.value, span)
        return result

    def _inline(
        self, function: s.Definition, args: list[Value | Binding], span: Span, wanted: bool, left: dict[int, Binding]
    ) -> Value:
        """A `Binding` among `args` is the caller's own sequence, lent to a mutable parameter.

        `left` gets the other parameters as the call leaves them, by position.
        """

        def body() -> None:
            for at, (parameter, arg) in enumerate(zip(function.parameters, args, strict=True)):
                if isinstance(arg, Binding):
                    self.names.bind(parameter.name, replace(arg, value=self.code.pinned(arg.value, span)))
                    continue
                binding = self.names.binding(parameter.name, self._typed(arg, parameter.type, span), parameter.span)
                binding.home = None if parameter.mutable else binding.home
                left[at] = binding
                self.names.bind(parameter.name, binding)
            with self.names.scope():
                self._run(function.body or ())
                self._return(NOTHING, function.span)

        self.functions.append(function)
        result = self.names.call(function.name, function.name, span, body, wanted)
        self.functions.pop()
        return result

    def _return(self, value: Value, span: Span) -> None:
        function = self.functions[-1]
        if self.names.frames[-1].ended:
            return
        value = self._typed(value, function.returns, span)
        if function.ensures:
            value = self.code.pinned(value, span)
            scopes = self.names.frames[-1].scopes
            inner, scopes[:] = scopes[:], [{"result": Binding(value, None, None)}, *scopes[:2]]
            self._run(function.ensures)
            scopes[:] = inner
        self.names.give_back(value, span)

    def _typed(self, value: Value, type: s.Type | None, span: Span) -> Value:
        if type and not type.rank and isinstance(value, Number):
            return LogosNumbers(self.code, span).converted(value, type.element)
        return value

    # Statements.

    def _run(self, body: s.Statements) -> None:
        for statement in self.names.until_return(body):
            self._statement(statement)

    def _block(self, body: s.Statements, name: str = "", span: Span | None = None, value: Value = NOTHING) -> None:
        with self.names.scope():
            if span:
                self.names.declare(name, value, span)
            with self.names.scope():
                self._run(body)

    def _statement(self, node: s.Stmt) -> None:
        span, code, names = node.span, self.code, self.names
        match node:
            case s.Let(name, value, type):
                self.arrays.hint = name
                is_empty = type and type.rank and isinstance(value, s.Operation) and value[:2] == ("list", ())
                made = self._value(s.Empty(type, value.span) if type and is_empty else value)
                names.declare(name, self._typed(made, type, span), span)
            case s.Set(s.Name(name), value, True) if not names.find(name):
                self._statement(s.Let(name, value, None, span))
            case s.Set(target, value):
                self._set(target, self._value(value), span)
            case s.Swap(one, other):
                first, second = (self._snapshot(self._value(place), place.span) for place in (one, other))
                self._set(one, second, one.span)
                self._set(other, first, other.span)
            case s.Push(value, target):
                item, view = code.in_order(
                    (partial(self._value, value), partial(self._written, target, resizes=True)), span
                )
                self.arrays.push(_sequence(view, span), item, span)
            case s.Pop(target, into):
                names.declare(into or "popped item", self.arrays.pop(self._written(target, resizes=True), span), span)
            case s.If(condition, then, otherwise):
                code.branch(
                    self._condition(condition), partial(self._block, then), partial(self._block, otherwise), span
                )
            case s.While(condition, body):
                code.repeat(partial(self._condition, condition), partial(self._block, body), span)
            case s.Count(name, low, high, body):
                start, last = (_integer(bound, span) for bound in self._values((low, high), span))
                stop = code.apply("add", span, last, literal(1))
                code.count(name, start.expr, stop.expr, 1, partial(self._block, body, name, span), span)
            case s.Each(name, items, body):
                with names.scope():
                    walked = names.binding("snapshot", _sequence(self._value(items), span), span)
                    names.bind("", walked)
                    self.arrays.each(_sequence(walked.value, span), "k", partial(self._block, body, name, span), span)
            case s.Break():
                names.leave_loop("break", span)
            case s.Return(value):
                self.arrays.hint = "result"
                self._return(NOTHING if value is None else self._value(value), span)
            case s.Show():
                in_main = self.functions[-1].name == s.MAIN
                advice = (
                    " except as the last statement of Main" if in_main else "; Return the value, and Show it in Main"
                )
                raise BadInput(f"a design cannot Show{advice}", span)
            case s.Assert(condition):
                code.check(self._condition(condition).expr, "this check fails", span)
            case s.Do(call):
                code.pinned(self._call(call, wanted=False) if isinstance(call, s.Call) else self._value(call), span)

    def _snapshot(self, value: Value, span: Span) -> Value:
        return self.arrays.copy(value, span) if isinstance(value, ArrayView) else self.code.pinned(value, span)

    def _binding(self, node: s.Name) -> Binding:
        if binding := self.names.find(node.name):
            return binding
        if any(isinstance(statement, s.Let) and statement.name == node.name for statement in self.program.main or ()):
            raise BadInput(f"'{node.name}' is a variable of Main, which a design does not run; pass it in", node.span)
        known = sorted({name for scope in self.names.frames[-1].scopes for name in scope if name.isidentifier()})
        raise BadInput(f"unknown name '{node.name}'; {suggest(node.name, known)}", node.span)

    def _written(self, target: s.Expr, resizes: bool = False) -> ArrayView:
        found = s.place(target)
        assert found is not None
        self.names.will_write(self._binding(found[0]), resizes)
        return _sequence(self._value(target), target.span)

    def _set(self, target: s.Expr, value: Value, span: Span) -> None:
        if isinstance(target, s.Name):
            self.names.assign(target.name, self._binding(target), value, span)
            return
        assert isinstance(target, s.Operation)
        makers = lambda: value, partial(self._written, target.args[0]), partial(self._value, target.args[1])
        value, view, index = self.code.in_order(makers, span)
        self.arrays.store(_sequence(view, span), _integer(index, span), value, target.span)

    # Expressions.

    def _values(self, nodes: tuple[s.Expr, ...], span: Span, lent: Collection[int] = ()) -> list[Value]:
        """A sequence is copied if a later operand could change it, unless it is `lent` in order to be changed."""
        last_writer = max((at for at, node in enumerate(nodes) if at and self._lends(node)), default=0)

        def operand(at: int) -> Value:
            value = self._value(nodes[at])
            is_at_risk = at < last_writer and at not in lent and isinstance(value, ArrayView) and not value.fresh
            return self._snapshot(value, nodes[at].span) if is_at_risk else value

        return self.code.in_order((partial(operand, at) for at in range(len(nodes))), span)

    def _lends(self, node: s.Expr) -> bool:
        """Whether an expression calls a function with a mutable parameter."""
        called = (self.program.functions.get(part.name) for part in s.nodes(node) if isinstance(part, s.Call))
        return any(parameter.mutable for function in called if function for parameter in function.parameters)

    def _condition(self, node: s.Expr) -> Number:
        value = self._value(node)
        if isinstance(value, ArrayView):
            value = self.arrays.length(value, node.span)
        return (
            literal(False) if value == NOTHING else LogosNumbers(self.code, node.span).truth(number(value, node.span))
        )

    def _value(self, node: s.Expr) -> Value:
        span, code = node.span, self.code
        match node:
            case s.Literal(int() | float() as constant):
                return literal(constant)
            case s.Literal(None):
                return NOTHING
            case s.Name(name):
                return literal(math.pi) if name == "pi" and not self.names.find(name) else self._binding(node).value
            case s.Empty(type):
                return self.arrays.listed([], span, type.element, type.rank)
            case s.Call():
                return self._call(node, wanted=True)
            case s.Between((one, other), (low, middle, high)):
                a, b = (number(value, span) for value in self._values((low, middle), span))
                b, at = number(code.pinned(b, span), span), LogosNumbers(code, span)
                return code.both(at.apply(one, a, b), lambda: at.apply(other, b, number(self._value(high), span)), span)
            case s.Operation("and" | "or" as op, (left, right)):
                join = code.both if op == "and" else code.either
                return join(self._condition(left), partial(self._condition, right), span)
            case s.Operation("not", (operand,)):
                return code.negation(self._condition(operand), span)
            case s.Operation("*", (s.Operation("list", items), times)):
                return self.arrays.repeated(self._values(items, span), _integer(self._value(times), span), span)
            case s.Operation(op, args) if op not in ("text", "format", "parseInt"):
                return self._operation(op, self._values(args, span), span)
        raise BadInput("a design holds numbers and sequences of them, not Text", span)

    def _operation(self, op: str, args: list[Value], span: Span) -> Value:
        arrays = self.arrays
        match op, args:
            case "list", _:
                return arrays.listed(args, span)
            case "item", [among, index]:
                return arrays.item(_sequence(among, span), _integer(index, span), span)
            case "length", [among]:
                return arrays.length(_sequence(among, span), span)
            case "copy", [value]:
                return self._snapshot(value, span)
            case "copies", [times, item]:
                return arrays.repeated([item], _integer(times, span), span)
            case ("join", _) | ("+", [ArrayView(), ArrayView()]):
                return arrays.joined([_sequence(part, span) for part in args], span)
            case "slice", [among, low, high]:
                return self._slice(_sequence(among, span), _integer(low, span), _integer(high, span), span)
            case "contains", [among, sought]:
                return self._contains(_sequence(among, span), number(sought, span), span)
        if any(isinstance(arg, ArrayView) for arg in args):
            raise BadInput(f"'{op}' on a Seq is out of reach in a design; write a loop over its items", span)
        return LogosNumbers(self.code, span).apply(op, *(number(arg, span) for arg in args))

    def _slice(self, among: ArrayView, low: Number, high: Number, span: Span) -> ArrayView:
        code, arrays = self.code, self.arrays
        low, high = code.temporary(low, span), code.temporary(high, span)
        made = arrays.listed([], span, among.storage.element, len(among.shape))
        fits = code.both(
            code.compare(">=", low, literal(1), span),
            lambda: code.compare("<=", high, arrays.length(among, span), span),
            span,
        )
        start = code.apply("max", span, code.apply("sub", span, low, literal(1)), literal(0))
        stop = code.select(fits, code.apply("min", span, high, arrays.length(among, span)), literal(0), span)
        code.count(
            "k", start.expr, stop.expr, 1, lambda k: arrays.push(made, arrays.at(among, k.expr, span), span), span
        )
        return made

    def _contains(self, among: ArrayView, sought: Number, span: Span) -> Value:
        code, at = self.code, LogosNumbers(self.code, span)
        sought, found = code.temporary(sought, span), self.names.binding("found", literal(False), span)

        def iteration(value: Value) -> None:
            item = code.reusable(number(value, span), span)
            same = at.apply("==", item, sought)
            if item.is_float and sought.is_float:
                same = at.apply("|", same, at.apply("<", at.apply("abs", at.apply("-", item, sought)), literal(2**-52)))
            self.names.assign("found", found, at.apply("|", number(found.value, span), same), span)

        self.arrays.each(among, "k", iteration, span)
        return found.value
