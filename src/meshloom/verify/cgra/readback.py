"""Reads a configuration back as a function, which runs one iteration at a time.

Scalar k is the variable `$k`. Around a loop, what it carries moves into the variable that its hint names and back,
which changes nothing but lets the prover pair it with the source's.
"""

from msgspec.structs import replace

from meshloom.design.cgra import ONE, CgraCell, Context, Control, Fixed, LoopRange, Modulo, OuterLoop, controls
from meshloom.design.cgra_wiring import Issue
from meshloom.errors import Span
from meshloom.ir.function import Apply, Assign, Check, Const, Expr, For, Function, If, Load, Stmt, Store, Var, While
from meshloom.ir.ops import OPS, Kind
from meshloom.verify.findings import require

_NOWHERE = Span()


def _kind(value: Const | Var) -> Kind:
    return value.kind if isinstance(value, Var) else "float" if isinstance(value.value, float) else "int"


def _assign(target: Var, value: Const | Var) -> Assign:
    require(_kind(value) == target.kind, f"an {target.kind} word gets a {_kind(value)}")
    return Assign(target, value, _NOWHERE)


def _original(value: Var, body: list[Stmt]) -> Expr:
    """What `value` is a copy of, or else itself."""
    found: Expr = value
    for statement in reversed(body):
        if isinstance(statement, Assign) and statement.target == found and isinstance(statement.value, Const | Var):
            found = statement.value
    return found


class CgraReadback:
    """`function` is what the configuration does, and `numbers` the source's number for each of its loops."""

    def __init__(self, source: Function, op: Modulo, traces: list[list[Issue]]) -> None:
        self.numbers: list[int] = []
        self._op, self._traces = op, traces
        self._arrays = {array.name: array for array in source.arrays}
        self._kinds = {scalar.name: scalar.kind for scalar in source.scalars}
        require(op.arguments.keys() == self._kinds.keys(), "the configuration does not take the source's parameters")
        body: list[Stmt] = [_assign(self._scalar(k), Var(name, self._kinds[name])) for name, k in op.arguments.items()]
        body += self._program(op.program)
        returned = set(source.result_names)
        require(op.results.keys() == returned - self._arrays.keys(), "the configuration does not give the results")
        body += [_assign(self._named(name, op.scalars[k].kind), self._scalar(k)) for name, k in op.results.items()]
        require(len(set(self.numbers)) == len(self.numbers), "two loops claim one number")
        self.function = replace(source, body=tuple(body))

    def _scalar(self, number: int | float) -> Var:
        return Var(f"${number}", self._op.scalars[int(number)].kind)

    def _named(self, name: str, kind: Kind) -> Var:
        require(name[:1] not in "$" and name not in self._arrays, f"'{name}' cannot name a carried variable")
        require(self._kinds.setdefault(name, kind) == kind, f"'{name}' is both an integer and a float")
        return Var(name, kind)

    def _fixed(self, fixed: Fixed) -> Const | Var:
        return self._scalar(fixed.value) if fixed.kind == "scalar" else Const(fixed.value)

    def _integer(self, fixed: Fixed) -> Const | Var:
        require(_kind(self._fixed(fixed)) == "int", "a float steers the sequencer")
        return self._fixed(fixed)

    def _program(self, program: tuple[Control, ...]) -> list[Stmt]:
        body = []
        for step in program:
            if isinstance(step, OuterLoop):
                body += self._outer(step)
            else:
                body += self._context(self._op.contexts[step.context], step.context, step.guard)
        return body

    def _loop(self, counter: LoopRange | None, guard: Fixed, control: Var, body: list[Stmt]) -> list[Stmt]:
        """`control` is the index, or without a counter the value that the body leaves to say whether it goes on."""
        if counter is None:
            going = Var(f"$going{control.name}", "int")
            iteration = (*body, _assign(going, control))
            return [_assign(going, self._integer(guard)), While(going, iteration, _NOWHERE)]
        ends = self._integer(counter.start), self._integer(counter.stop)
        loop = For(control.name, *ends, counter.step, tuple(body), _NOWHERE)
        return [loop if guard == ONE else If(self._integer(guard), (loop,), (), _NOWHERE)]

    def _outer(self, loop: OuterLoop) -> list[Stmt]:
        self.numbers.append(loop.loop)
        scalars, control = self._op.scalars, self._scalar(loop.scalar)
        carried = {self._named(scalars[k].variable, scalars[k].kind): self._scalar(k) for k in loop.carries}
        if loop.counter:
            self._check_counter(loop, loop.counter)
        enter = [_assign(scalar, named) for named, scalar in carried.items()]
        leave = [_assign(named, scalar) for named, scalar in carried.items()]
        body = [*enter, *self._program(loop.body), *leave]
        return [*leave, *self._loop(loop.counter, loop.guard, control, body), *enter]

    def _check_counter(self, loop: OuterLoop, counter: LoopRange) -> None:
        """The sequencer reads the index and the stop again after each iteration, and a For does not."""
        inner = list(controls(loop.body))
        contexts = [step.context for step in inner if not isinstance(step, OuterLoop)]
        written = {step.scalar for step in inner if isinstance(step, OuterLoop) and step.counter}
        written |= {
            issue.instruction.capture
            for n in contexts
            for issue in self._traces[n]
            if issue.instruction.capture is not None
        }
        moving = counter.stop.kind == "scalar" and counter.stop.value in {*written, loop.scalar}
        require(loop.scalar not in written and not moving, "an outer loop's index or end changes inside it")
        require(loop.scalar not in self._outside(loop), "an outer loop's index is used outside it")
        require(self._op.scalars[loop.scalar].kind == "int", "an outer loop counts in a float")

    def _outside(self, loop: OuterLoop) -> set[int | float | None]:
        """The scalars that anything names but the loop's body."""
        inside = {id(step) for step in controls(loop.body)}
        named: set[int | float | None] = {*self._op.arguments.values(), *self._op.results.values()}
        for step in (step for step in controls(self._op.program) if id(step) not in inside):
            fixed: list[Fixed | None] = [step.guard]
            if isinstance(step, OuterLoop):
                counter = step.counter
                named |= {*step.carries, None if step is loop else step.scalar}
            else:
                counter = self._op.contexts[step.context].counter
                for instruction in (issue.instruction for issue in self._traces[step.context]):
                    named.add(instruction.capture)
                    fixed += [operand.fixed for operand in instruction.operands]
            fixed += [counter.start, counter.stop] if counter else []
            named |= {each.value for each in fixed if each and each.kind == "scalar"}
        return named

    def _context(self, context: Context, number: int, guard: Fixed) -> list[Stmt]:
        issues, index = self._traces[number], Var(f"$index{number}", "int")
        carries: dict[tuple[int, Fixed, str], Var] = {}
        results: dict[int, Var] = {}
        body: list[Stmt] = []
        stores_last = sorted(enumerate(issues), key=lambda at: (at[1].time, at[1].instruction.cells[0].op == "store"))
        for at, issue in stores_last:
            for place, cell in enumerate(issue.instruction.cells):
                args: list[Const | Var] = []
                for operand in cell.operands:
                    producer, fixed = issue.origins[operand.routed].producer if operand.routed else at, operand.fixed
                    if fixed is None or fixed.kind == "chain":
                        args.append(results[producer])
                    elif operand.routed:
                        named = self._named(operand.variable, _kind(self._fixed(fixed)))
                        args.append(carries.setdefault((producer, fixed, named.name), named))
                    else:
                        args.append(index if fixed.kind == "index" else self._fixed(fixed))
                results[at] = self._cell(cell, args, f"${number}.{at}.{place}", body)
        captures = {k: results[at] for at, each in enumerate(issues) if (k := each.instruction.capture) is not None}
        if context.loop is None:
            require(guard == ONE and not carries, "straight-line code is guarded, or carries a value")
            return [
                _assign(index, Const(0)),
                *body,
                *(_assign(self._scalar(k), value) for k, value in captures.items()),
            ]
        self.numbers.append(context.loop)
        require(len(set(carries.values())) == len(carries), "one variable names two carried values")
        firsts = {named: self._fixed(fixed) for (_, fixed, _), named in carries.items()}
        nexts = {named: results[producer] for (producer, _, _), named in carries.items()}
        after = []
        for k, value in captures.items():
            scalar = self._scalar(k)
            named = self._named(self._op.scalars[k].variable, scalar.kind)
            same = _original(nexts.setdefault(named, value), body) == _original(value, body)
            require(same, f"'{named.name}' is captured from another instruction than the one that carries it")
            kept = firsts.setdefault(named, scalar) == scalar
            require(
                kept or self._is_always_entered(context, guard), f"'{named.name}' is lost if the loop has no iteration"
            )
            after.append(_assign(scalar, named))
        stop = next((results[at] for at, issue in enumerate(issues) if issue.instruction.stops), index)
        body += [_assign(named, value) for named, value in nexts.items()]
        before = [_assign(named, value) for named, value in firsts.items()]
        return [*before, *self._loop(context.counter, guard, stop, body), *after]

    def _is_always_entered(self, context: Context, guard: Fixed) -> bool:
        if guard.kind != "const" or not guard.value or context.counter is None:
            return guard.kind == "const" and bool(guard.value)
        start, stop = context.counter.start, context.counter.stop
        return start.kind == stop.kind == "const" and (stop.value - start.value) * context.counter.step > 0

    def _cell(self, cell: CgraCell, args: list[Const | Var], name: str, body: list[Stmt]) -> Var:
        """Appends a cell's statement, and gives the variable that holds its result."""
        span, value = cell.span, args[0]
        element: Kind = "float" if cell.array and self._arrays[cell.array].precision.is_float else "int"
        own = {"copy": _kind(value)[0], "store": f"ii{element[0]}i"}.get(cell.op, "i" * len(args))
        takes = OPS[cell.op].takes if cell.op in OPS else own
        require("".join(_kind(arg)[0] for arg in args) == takes, f"'{cell.op}' on line {span.line} mixes up its kinds")
        if cell.op in OPS:
            body.append(Assign(result := Var(name, OPS[cell.op].gives), Apply(cell.op, tuple(args), span), span))
            return result
        if cell.array:
            address = (Apply("add", (Apply("add", tuple(args[:2]), span), Const(cell.offset)), span),)
            if cell.op == "load":
                body.append(Assign(result := Var(name, element), Load(cell.array, address, span), span))
                return result
            body.append(If(args[3], (Store(cell.array, address, args[2], span),), (), span))
            value = Const(0)
        elif cell.op == "check":
            body.append(Check(value, cell.message, span))
        elif cell.op == "bound":
            axes = [Const(size) for array in self._arrays.values() for size in array.shape[1:]]
            require(args[1] in axes, f"an index on line {span.line} is held to the size of no axis")
        body.append(_assign(result := Var(name, _kind(value)), value))
        return result
