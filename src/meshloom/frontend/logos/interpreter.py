"""The exact LOGOS interpreter. It shares nothing with the lowering but the parser.

A statement's closure gives None to go on, `BREAK`, a `_TailCall`, or a tuple that holds the value returned.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from meshloom.errors import BadInput, Span
from meshloom.frontend.logos import survey
from meshloom.frontend.logos import syntax as s
from meshloom.frontend.logos.closures import UNSET, ExpressionCompiler, failing, placed
from meshloom.frontend.logos.loops import BREAK, counted_loop, while_loop
from meshloom.frontend.logos.meter import CallFrame, Closure, Lookout, Meter
from meshloom.frontend.logos.runtime import converted, items, position
from meshloom.frontend.logos.values import Seq, UnplacedError, check_length, sequence, shown
from meshloom.interp.watchdog import FIRST_LOOK

MAX_DEPTH = 2500
_CALL_WORK = 12


class _TailCall(list[Any]):
    """The arguments with which a function starts again."""


class _Compiled(NamedTuple):
    """`ensure` checks the result, and `spare` is the slots after the parameters. The last holds the result."""

    body: Closure
    ensure: Closure
    spare: CallFrame
    work: int
    lookout: Lookout


class Interpreter(Meter):
    def __init__(self, program: s.Program, show: Callable[[str], None], steps: int, patient: bool = False) -> None:
        super().__init__(steps, patient)
        self.program = program
        self.show = show
        self.depth = 0
        self.command_line: list[str] = []  # what `args()` gives
        self.writes_main = False  # whether a function compiled so far can change a variable of Main
        self.shared: dict[str, int] = {}
        self.compiled: dict[str, _Compiled] = {}

    def run_main(self, body: s.Statements) -> None:
        compiler = _StatementCompiler(self, None, {})
        closure = compiler.sequence(body)
        self.shared.update(compiler.scopes[0])
        self.main += [UNSET] * compiler.slots
        closure(self.main)

    def invoke(self, function: s.Definition, args: list[Any], span: Span) -> tuple[Any, CallFrame]:
        """The value returned, and the frame, whose first slots are the parameters as the call left them."""
        if function.name not in self.compiled:
            self.compiled[function.name] = _StatementCompiler(self, function, self.shared).function(function)
        body, ensure, spare, work, lookout = self.compiled[function.name]
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise BadInput(f"calls are nested deeper than the limit of {MAX_DEPTH}", span)
        began, watch = self.work, None
        look = began + FIRST_LOOK
        while True:
            self.spend(1, work, span)
            frame = args + spare
            if type(left := body(frame)) is not _TailCall:
                break
            if self.work > look:
                look = lookout.look(watch := watch or lookout.watch(frame, began), frame)
            args = left
        self.depth -= 1
        frame[-1] = left and left[0]
        if function.returns and not function.returns.rank:
            frame[-1] = converted(frame[-1], function.returns.element)
        ensure(frame)
        return frame[-1], frame


def _own(holder: list[Any], at: int) -> Seq:
    """The sequence in a slot, copied first if another holder sees it."""
    found = items(holder[at])
    if found.shared:
        found = holder[at] = sequence(found, found.rank)
    return found


def _store(target: Seq, index: Any, value: Any) -> None:
    target[position(target, index)] = target.hold(value)


def _push(target: Seq, value: Any) -> None:
    check_length(len(target) + 1)
    target.append(target.hold(value))


def _pop(target: Seq) -> Any:
    if not target:
        raise UnplacedError("there is nothing left to Pop")
    return target.pop()


class _StatementCompiler(ExpressionCompiler):
    """Compiles one function, or Main."""

    def __init__(self, run: Interpreter, definition: s.Definition | None, shared: dict[str, int]) -> None:
        super().__init__(shared, run, self._call)
        self.run = run
        self.definition = definition
        self.repeats = 0

    def function(self, function: s.Definition) -> _Compiled:
        for parameter in function.parameters:
            self.declare(parameter.name)
        self.scopes.append({})
        body = self.sequence(function.body or ())
        self.scopes.insert(0, {"result": -1})
        ensure = self.sequence(function.ensures)
        spare: CallFrame = [None] * (self.slots - len(function.parameters) + 1)
        lookout = Lookout(self.run, function.span, self.comparisons)
        return _Compiled(body, ensure, spare, _CALL_WORK + survey.work(function.body), lookout)

    def sequence(self, body: Iterable[s.Stmt]) -> Closure:
        steps = [self._statement(statement) for statement in body]

        def run(frame: CallFrame) -> Any:
            for step in steps:
                if (leave := step(frame)) is not None:
                    return leave
            return None

        return steps[0] if len(steps) == 1 else run

    def _block(self, body: s.Statements) -> Closure:
        self.scopes.append({})
        closure = self.sequence(body)
        self.scopes.pop()
        return closure

    def _statement(self, node: s.Stmt) -> Closure:
        span = node.span
        match node:
            case s.Let(name, value, type):
                return self._bind(name, self._typed(self.kept(value), type))
            case s.Set(s.Name(name), value, True) if self.slot(name) is None and name not in self.shared:
                return self._bind(name, self.kept(value))
            case s.Set(target, value):
                return self._assignment(target, self.kept(value))
            case s.Swap(one, other):
                first, second = self.kept(one), self.kept(other)
                return self._swap(first, second, self._setter(one), self._setter(other))
            case s.Push(value, target):
                return self._pushing(self.kept(value), self._owner(target), placed(_push, span))
            case s.Pop(target, into):
                owner, pop = self._owner(target), placed(_pop, span)
                return self._bind(into or "", lambda frame: pop(owner(frame)))
            case s.If(condition, then, otherwise):
                test, yes, no = self.value(condition), self._block(then), self._block(otherwise)
                if not otherwise:
                    return lambda frame: yes(frame) if test(frame) else None
                return lambda frame: yes(frame) if test(frame) else no(frame)
            case s.While():
                return while_loop(self, node, self._block)
            case s.Count() | s.Each():
                return self._repeat(node)
            case s.Break():
                return lambda _: BREAK
            case s.Return():
                return self._return(node)
            case s.Show(value):
                shows, text, show = self.value(value), placed(shown, span), self.run.show
                return lambda frame: show(text(shows(frame)))
            case s.Assert(condition):
                holds, fail = self.value(condition), failing("this check fails", span)
                return lambda frame: None if holds(frame) else fail(frame)
        return self._bind("", self.value(node.call))

    # Variables and items.

    def _typed(self, value: Closure, type: s.Type | None) -> Closure:
        if type is None or type.rank or type.element in ("int", "bool", "text"):
            return value
        return lambda frame: converted(value(frame), type.element)

    def _bind(self, name: str, value: Closure) -> Closure:
        return _writing(self.declare(name), value)

    def _assignment(self, target: s.Expr, value: Closure) -> Closure:
        if isinstance(target, s.Name) and (slot := self.slot(target.name)) is not None:
            return _writing(slot, value)
        put = self._setter(target)
        return lambda frame: put(frame, value(frame))

    def _written(self, name: s.Name) -> tuple[Closure, int]:
        self.run.writes_main |= self.slot(name.name) is None
        return self.holder(name)

    def _setter(self, target: s.Expr) -> Callable[[CallFrame, Any], None]:
        if isinstance(target, s.Name):
            find, slot = self._written(target)
            return lambda frame, value: find(frame).__setitem__(slot, value)
        assert isinstance(target, s.Operation)
        owner, index, store = self._owner(target.args[0]), self.value(target.args[1]), placed(_store, target.span)

        def put(frame: CallFrame, value: Any) -> None:
            at, among = index(frame), owner(frame)
            if type(at) is int and 0 < at <= len(among) and type(value) is not Seq:
                among[at - 1] = value
            else:
                store(among, at, value)

        return put

    def _owner(self, target: s.Expr) -> Closure:
        """Finds a sequence in order to change it."""
        own = self.run.weighed(placed(_own, target.span))
        if isinstance(target, s.Name):
            find, slot = self._written(target)
            return lambda frame: (
                found if type(found := find(frame)[slot]) is Seq and not found.shared else own(find(frame), slot)
            )
        assert isinstance(target, s.Operation)
        outer, index, locate = self._owner(target.args[0]), self.value(target.args[1]), placed(position, target.span)

        def row(frame: CallFrame) -> Any:
            at, rows = index(frame), outer(frame)
            found = rows[place := locate(rows, at)]
            return found if type(found) is Seq and not found.shared else own(rows, place)

        return row

    @staticmethod
    def _pushing(value: Closure, owner: Closure, push: Callable[..., None]) -> Closure:
        def run(frame: CallFrame) -> None:
            item = value(frame)
            push(owner(frame), item)

        return run

    @staticmethod
    def _swap(one: Closure, other: Closure, set_one: Callable[..., None], set_other: Callable[..., None]) -> Closure:
        def run(frame: CallFrame) -> None:
            a, b = one(frame), other(frame)
            set_one(frame, b)
            set_other(frame, a)

        return run

    def _repeat(self, node: s.Count | s.Each) -> Closure:
        self.repeats += 1
        loop = counted_loop(self, node, self._block)
        self.repeats -= 1
        return loop

    # Calls.

    def _return(self, node: s.Return) -> Closure:
        own, value = self.definition, node.value
        if value is None:
            return lambda _: (None,)
        if own and isinstance(value, s.Call) and self._starts_again(own, value):
            args = self._arguments(own, value)
            return lambda frame: _TailCall([arg(frame) for arg in args])
        is_local = isinstance(value, s.Name) and own and (self.slot(value.name) or 0) >= max(len(own.parameters), 1)
        result = self.value(value) if is_local else self.kept(value)
        return lambda frame: (result(frame),)

    def _starts_again(self, own: s.Definition, call: s.Call) -> bool:
        """Whether a returned call of the function itself needs no frame: it passes each mutable parameter on."""
        if call.name != own.name or len(call.args) != len(own.parameters) or self.repeats or own.ensures:
            return False
        passed = [arg.name if isinstance(arg, s.Name) else None for arg in call.args]
        return all(passed[at] == p.name and self.slot(p.name) == at for at, p in enumerate(own.parameters) if p.mutable)

    def _arguments(self, function: s.Definition, node: s.Call) -> list[Closure]:
        pairs = zip(function.parameters, node.args, strict=True)
        return [self._typed(self.value(arg) if p.mutable else self.kept(arg), p.type) for p, arg in pairs]

    def _call(self, node: s.Call) -> Closure:
        program, span, invoke = self.run.program, node.span, self.run.invoke
        if node.name not in program.functions:
            if node.name == "args" and not node.args:
                return lambda _: Seq(self.run.command_line)
            if node.name in program.natives:
                return failing(f"'{node.name}' is native code, which meshloom cannot run", span)
        if fault := program.miscalled(node):
            return failing(fault, span)
        function = program.functions[node.name]
        args = self._arguments(function, node)
        lent = [at for at, p in enumerate(function.parameters) if p.mutable and s.place(node.args[at])]
        returns = [(at, self._setter(node.args[at])) for at in lent]
        for at in lent:
            if function.parameters[at].type.rank:
                args[at] = self._owner(node.args[at])

        def call(frame: CallFrame) -> Any:
            result, inner = invoke(function, [arg(frame) for arg in args], span)
            for at, put in returns:
                put(frame, inner[at])
            return result

        return call if lent else self._unsharing(function, node, call)

    def _unsharing(self, function: s.Definition, node: s.Call, call: Closure) -> Closure:
        """A call that cannot keep a sequence leaves it unshared, or the caller's next write would copy it."""
        pairs = zip(function.parameters, node.args, strict=True)
        passed = [self.value(arg) for p, arg in pairs if p.type.rank and isinstance(arg, s.Name)]
        if not passed or self.survey.has_calls(node.args):
            return call
        run = self.run

        def unsharing(frame: CallFrame) -> Any:
            own = [value for read in passed if type(value := read(frame)) is Seq and not value.shared]
            if type(result := call(frame)) is not Seq and not run.writes_main:
                for value in own:
                    value.shared = False
            return result

        return unsharing


def _writing(slot: int, value: Closure) -> Closure:
    def write(frame: CallFrame) -> None:
        frame[slot] = value(frame)

    return write
