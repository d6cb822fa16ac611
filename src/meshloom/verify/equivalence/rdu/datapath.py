"""One stage's cells as terms: the scalar program that they would be with one lane, one instance and one run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, reduce

from meshloom.design.cells import (
    Argument,
    Carry,
    Cell,
    Count,
    Fold,
    Immediate,
    Index,
    Operand,
    Position,
    Read,
    Repeat,
    Require,
    Step,
    Write,
    walk,
)
from meshloom.ir.function import Function
from meshloom.verify.equivalence.algebra import Terms
from meshloom.verify.equivalence.execution import constant
from meshloom.verify.equivalence.rdu.reductions import Parts, as_partial
from meshloom.verify.equivalence.rdu.wires import Runner, WireReader, reader
from meshloom.verify.equivalence.summary import (
    BodySummary,
    CounterSymbol,
    LoopSummary,
    Register,
    entering,
    final_symbols,
    index_symbol,
    value_after,
)
from meshloom.verify.equivalence.terms import Term
from meshloom.verify.findings import Refuted, Undecided, require


@dataclass(eq=False)
class CellLoop:
    """A loop of cells. `inside` has the symbols that may differ from one of its trips to another."""

    step: Count | Repeat
    entered: Term
    counter: CounterSymbol | None
    around: tuple["CellLoop", ...]
    inside: int = 0

    @property
    def is_outermost(self) -> bool:
        return not self.around

    @property
    def lanes(self) -> int:
        return self.step.lanes if isinstance(self.step, Count) else 1

    @property
    def name(self) -> str:
        return f"the loop at line {self.step.span.line}"


@dataclass(eq=False)
class Touch:
    """A load, or a store of `value` where `guard` holds. A store has one of `steps` for each view that gets it."""

    array: str
    index: tuple[Term, ...]
    value: Term | None
    guard: Term
    levels: tuple[CellLoop, ...]
    steps: list[Read | Write]

    @property
    def conditions(self) -> tuple[Term, ...]:
        """What must hold for the access to be made."""
        return self.guard, *(level.entered for level in self.levels)

    @property
    def key(self) -> tuple[object, ...]:
        return self.array, self.index, self.value, self.guard, tuple(level.step.loop for level in self.levels)


@dataclass
class PhaseContext:
    """What the stages of a phase share. `state` has the scalars that the host holds, and the arrays.

    Instances take their symbols from `symbols`, so that equal cells give equal terms. `split` is told of each loop
    once, to decide which of its registers come out in parts.
    """

    terms: Terms
    function: Function
    wires: WireReader
    state: dict[str, Term]
    parts: Parts
    split: Callable[[CellLoop, LoopSummary, dict[Term, list[str]], list[Touch]], None]
    symbols: dict[tuple[object, ...], Term] = field(default_factory=dict)
    finals: dict[int, list[Term]] = field(default_factory=dict)
    last: dict[int, tuple[Runner, Term]] = field(default_factory=dict)
    """The values that earlier stages made outside their loops."""


class DatapathReader:
    """`body` and `touches` are the stage's program, and `arrays` and `outputs` what it leaves."""

    def __init__(self, context: PhaseContext, runner: Runner, instance: int) -> None:
        self.context, self.runner, self.instance = context, runner, instance
        self.terms = context.terms
        self.shapes = {array.name: array.shape for array in context.function.arrays}
        self.arrays = {name: context.state[name] for name in self.shapes}
        self.touches: list[Touch] = []
        self.levels: list[CellLoop] = []
        self._values: dict[int, Term] = {}
        self._around: tuple[CellLoop, ...] = ()
        self.body = self._block(runner.compute.body)
        self.outputs = {each.name: self._operand(each.value, each.unit) for each in runner.compute.outputs}
        for output in runner.compute.outputs:
            require(self.outputs[output.name].sort == output.kind, f"the output '{output.name}' is of another kind")
        context.last |= {number: (runner, term) for number, term in self._values.items()}

    def _block(self, body: tuple[Step, ...]) -> BodySummary:
        block, parts = BodySummary(), self.context.parts
        before: Step | None = None
        for step in body:
            match step:
                case Cell():
                    args = [self._operand(arg, step.unit) for arg in step.args]
                    is_copy = step.op == "copy" and len(args) == 1
                    self._values[step.id] = args[0] if is_copy else parts.apply(step.op, args)
                case Fold():
                    require(step.args, "a fold has no operand")
                    self._values[step.id] = parts.fold(
                        step.op, step.lanes, [self._operand(x, step.unit) for x in step.args]
                    )
                case Require():
                    block.checks.append(self._condition(step.condition, step.unit))
                case Read():
                    array, index = self._element(step)
                    self.touches.append(Touch(array, index, None, self.terms.one, self._around, [step]))
                    self._values[step.id] = self._loaded(step, array, index)
                case Write():
                    self._write(step, isinstance(before, Write))
                case _:
                    block.loops.append(self._loop(step))
            before = step
        return block

    def _loaded(self, step: Read, array: str, index: tuple[Term, ...]) -> Term:
        terms, element = self.terms, self.terms.read(self.arrays[array], index)
        if step.fill is None:
            return element
        fill, tests = constant(terms, step.fill.value), []
        require(fill.sort == element.sort, f"a load of '{array}' has a fill of another kind")
        for place, size in zip(index, self.shapes[array], strict=True):
            tests += [terms.apply("le", terms.zero, place), terms.apply("lt", place, constant(terms, size))]
        inside = reduce(partial(terms.apply, "and"), [each for each in tests if each is not terms.one] or [terms.one])
        return terms.select(inside, element, fill)

    def _write(self, step: Write, follows_write: bool) -> None:
        array, index = self._element(step)
        value, guard = self._operand(step.value, step.unit), self._condition(step.guard, step.unit)
        touch = Touch(array, index, value, guard, self._around, [step])
        last = self.touches[-1] if follows_write else None
        if last and last.key == touch.key and all(other.view != step.view for other in last.steps):
            last.steps.append(step)
        else:
            self.touches.append(touch)
            self.arrays[array] = self.terms.write(self.arrays[array], index, value, guard)

    def _array(self, step: Read | Write) -> str:
        views = self.runner.compute.views
        require(0 <= step.view < len(views) and views[step.view].array in self.shapes, "an access has no array")
        return views[step.view].array

    def _element(self, step: Read | Write) -> tuple[str, tuple[Term, ...]]:
        array = self._array(step)
        require(len(step.index) == len(self.shapes[array]), f"an access to '{array}' has the wrong number of axes")
        return array, tuple(self._linear(axis, step.unit) for axis in step.index)

    def _linear(self, linear: Position, unit: int) -> Term:
        total = constant(self.terms, linear.const)
        for operand, factor in linear.terms:
            total = self.terms.apply("mac", self._operand(operand, unit), constant(self.terms, factor), total)
        return total

    def _condition(self, operand: Operand, unit: int) -> Term:
        return self.terms.apply("ne", self._operand(operand, unit), self.terms.zero)

    def _operand(self, operand: Operand, unit: int) -> Term:
        context = self.context
        match operand:
            case Immediate():
                return constant(self.terms, operand.value)
            case Argument():
                term = context.state.get(operand.name)
                if term is None or term.sort != operand.kind:
                    raise Refuted(f"the host has no {operand.kind} argument '{operand.name}'")
                return term
            case Index():
                for level in self._around:
                    if level.step.loop == operand.loop and level.counter:
                        return level.counter.seen(self.terms)
                raise Refuted(f"the index of loop {operand.loop} is read outside that loop")
        number = context.wires.arrival(operand, unit).value.id
        if number in self._values:
            return self._values[number]
        maker, term = context.last.get(number, (None, None))
        if maker is None or term is None or not context.wires.follows(self.runner, maker):
            raise Refuted(f"{context.wires.name(unit)} reads value {number} where it has not been made")
        return term

    def _shared(self, key: tuple[object, ...], make: Callable[[], Term]) -> Term:
        symbols = self.context.symbols
        if key not in symbols:
            symbols[key] = make()
        return symbols[key]

    def _entry(self, step: Count | Repeat, unit: int) -> CellLoop:
        if isinstance(step, Repeat):
            return CellLoop(step, self._condition(step.first, unit), None, self._around)
        require(step.step and step.lanes > 0, "a loop has no step or no lane")
        terms, start, stop = self.terms, self._linear(step.start, unit), self._linear(step.stop, unit)
        name = f"index {step.loop}"
        index = self._shared((name, start, stop, step.step), lambda: index_symbol(terms, name, start, stop, step.step))
        entered = entering(terms, self._condition(step.guard, unit), start, stop, step.step)
        return CellLoop(step, entered, CounterSymbol(index, start, stop, step.step), self._around)

    def _loop(self, step: Count | Repeat) -> LoopSummary:
        terms, context = self.terms, self.context
        unit, first_symbol = reader(step), terms.symbol_count
        require(all(level.step.loop != step.loop for level in self.levels), f"two loops have the number {step.loop}")
        level = self._entry(step, unit)
        self.levels.append(level)
        written = sorted({self._array(each) for each in walk(step.body) if isinstance(each, Write)})
        names = [*(carry.variable for carry in step.carries), *written]
        inits = [*(self._carried(carry, carry.init) for carry in step.carries), *(self.arrays[x] for x in written)]
        nows = [
            self._shared((step.loop, place, init.sort), lambda: terms.symbol(name, init.sort))  # noqa: B023
            for place, (name, init) in enumerate(zip(names, inits, strict=True))
        ]

        outside, first_touch = self._values, len(self.touches)
        self._values = outside | {carry.id: now for carry, now in zip(step.carries, nows, strict=False)}
        self.arrays |= zip(written, nows[len(step.carries) :], strict=True)
        self._around += (level,)
        body = self._block(step.body)
        nexts = [*(self._carried(carry, carry.next) for carry in step.carries), *(self.arrays[x] for x in written)]
        again = self._condition(step.again, unit) if isinstance(step, Repeat) else None
        self._values, self._around = outside, self._around[:-1]
        level.inside = (1 << terms.symbol_count) - (1 << first_symbol)

        is_first = step.loop not in context.finals
        if is_first:
            bounds = [level.counter.start, level.counter.stop] if level.counter else [again or terms.one]
            carried = list(zip(nows, inits, nexts, strict=True))
            context.finals[step.loop] = final_symbols(terms, [level.entered, *bounds], carried)
        if [final.sort for final in context.finals[step.loop]] != [now.sort for now in nows]:
            raise Undecided(f"the instances differ in {level.name}")
        registers = [
            Register(name, now, init, following, final, value_after(terms, level.entered, final, init))
            for name, now, init, following, final in zip(
                names, nows, inits, nexts, context.finals[step.loop], strict=True
            )
        ]
        loop = LoopSummary(step.loop, level.entered, level.counter, again, registers, body)
        partials = self._roles(step, registers)
        if is_first:
            context.split(level, loop, partials, self.touches[first_touch:])
        for carry, register in zip(step.carries, registers, strict=False):
            self._values[carry.final] = context.parts.final(register, self.instance)
        self.arrays |= {register.variable: register.after for register in registers[len(step.carries) :]}
        return loop

    def _carried(self, carry: Carry, operand: Operand) -> Term:
        term = self._operand(operand, carry.unit)
        require(term.sort == carry.kind, f"the carry of '{carry.variable}' gets a value of another kind")
        return term

    def _roles(self, step: Count | Repeat, registers: list[Register]) -> dict[Term, list[str]]:
        """Gives the operations of each register that really is the partial it claims to be. One that is not, and a
        stamp, stand for no variable."""
        partials = {}
        for carry, register in zip(step.carries, registers, strict=False):
            if carry.role == "partial" and (ops := as_partial(self.terms, register)):
                partials[register.now] = ops
            elif carry.role != "variable" or carry.variable in self.shapes:
                register.variable = ""
        return partials
