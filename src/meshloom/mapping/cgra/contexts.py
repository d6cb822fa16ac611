"""Cuts a nest into contexts: one for each innermost loop, and one for each straight run between loops."""

from collections.abc import Callable, Container

from meshloom.design.cgra import (
    ONCE,
    ONE,
    CgraCell,
    Control,
    Fixed,
    LoopRange,
    OuterLoop,
    RunContext,
    ScalarWord,
    timing_of,
)
from meshloom.errors import BadInput, Span
from meshloom.ir.function import Function
from meshloom.ir.ops import Kind
from meshloom.mapping.cgra.addresses import Address, HeapAccess, conflicts
from meshloom.mapping.cgra.dfg import CellInput, Dfg, DfgNode, Precedence, Wire, in_order
from meshloom.mapping.cgra.scheduler import MAX_TASKS
from meshloom.mapping.lowering.nest import Assertion, Item, Nest, NestCarry, NestLoop, NestValue, Put, is_access
from meshloom.target.cgra import Cgra

LaneChooser = Callable[[NestLoop, list[Item]], set[Item]]
"""Chooses the items of an innermost loop that work on packed lanes."""


class ContextCutter:
    """Cuts the nest as it is constructed. An innermost loop in `serial` runs as an outer loop, an iteration at a time.

    `dfgs` then has each context, with the loop that it runs in. `program` is the sequencer's, and `outer` has each of
    its loops, with the one of `scalars` that the loop counts in or tests.
    """

    def __init__(
        self,
        function: Function,
        nest: Nest,
        addresses: dict[HeapAccess, Address],
        target: Cgra,
        choose_packed: LaneChooser,
        serial: Container[NestLoop],
    ) -> None:
        self.dfgs: dict[Dfg, NestLoop | None] = {}
        self.outer: dict[NestLoop, int] = {}
        self.scalars = [ScalarWord(scalar.kind, scalar.name) for scalar in function.scalars]
        self.arguments = {scalar.name: number for number, scalar in enumerate(function.scalars)}
        self.results: dict[str, int] = {}
        self._target, self._addresses, self._choose_packed = target, addresses, choose_packed
        self._outputs, self._serial = nest.outputs, serial
        ordered = in_order(nest)
        self._steps, self._read = ordered.steps, ordered.uses
        self._made: dict[Item, tuple[Dfg, DfgNode]] = {}
        self._scalar_of: dict[NestValue, int] = {}
        self._carried: dict[NestValue, Wire] = {}
        self.program = self._scope(None)

    def _scalar(self, kind: Kind, variable: str = "") -> int:
        self.scalars.append(ScalarWord(kind, variable))
        return len(self.scalars) - 1

    def _fitting(self, constant: int, span: Span) -> int:
        if not self._target.holds(constant):
            raise BadInput(f"a constant here does not fit the target's {self._target.word_bits} bits", span)
        return constant

    def _fixed(self, value: NestValue, span: Span) -> Fixed:
        """A value as another context sees it. One that a context makes is captured on first demand."""
        if value.op == "const":
            return Fixed("const", value.detail if value.kind == "float" else self._fitting(value.detail, span))
        if value.op == "argument":
            return Fixed("scalar", self.arguments[value.detail])
        if value not in self._scalar_of:
            self._scalar_of[value] = self._scalar(value.kind)
            self._tap(self._made[value][0], value, value.span).capture = self._scalar_of[value]
        return Fixed("scalar", self._scalar_of[value])

    def _input(self, dfg: Dfg, value: NestValue, span: Span) -> CellInput:
        if value in self._made and self._made[value][0] is dfg:
            return Wire(self._made[value][1])
        if value.op == "index" and value.detail.number == dfg.loop:
            return Fixed("index")
        return self._carried.get(value) or self._fixed(value, span)

    def _tap(self, dfg: Dfg, value: NestValue, span: Span, fresh: bool = False) -> DfgNode:
        """An instruction of one cycle that gives `value` and captures nothing yet."""
        source = self._input(dfg, value, span)
        if isinstance(source, Wire) and not (fresh or source.distance):
            node = source.node
            if node.capture is None and timing_of(node.op, self._target)[0] == 1:
                return node
        return dfg.add(CgraCell("copy", (), span), [source])

    def _scope(self, scope: NestLoop | None) -> tuple[Control, ...]:
        """A long straight run is cut where it would fill half of the array's words."""
        most = max(1, min(MAX_TASKS, self._target.elements * self._target.config_words) // 2)
        program: list[Control] = []
        run: list[Item] = []
        for item in self._steps[scope]:
            if not isinstance(item, NestLoop):
                if len(run) == most:
                    program += self._issue(self._block(run), scope)
                    run = []
                run.append(item)
                continue
            block = self._block(run)
            innermost = item not in self._serial and not any(isinstance(each, NestLoop) for each in self._steps[item])
            for carry in item.carries:
                if not innermost or not self._is_always_entered(item):
                    self._scalar_of[carry.value] = self._scalar_of[carry.final] = self._scalar(
                        carry.init.kind, carry.variable
                    )
                    self._tap(block, carry.init, item.span).capture = self._scalar_of[carry.value]
            program += self._issue(block, scope)
            program += self._pipeline(item) if innermost else [self._outer(item)]
            run = []
        block = self._block(run)
        self._close(block, scope)
        return (*program, *self._issue(block, scope))

    def _close(self, block: Dfg, scope: NestLoop | None) -> None:
        """Passes an iteration's values to the next, or the function's to the host."""
        if scope is None:
            for name, value in self._outputs.items():
                if value.op == "const":
                    self.results[name] = self._tap(block, value, value.span).capture = self._scalar(value.kind)
                else:
                    self.results[name] = int(self._fixed(value, value.span).value)
            return
        if scope.again:
            self._tap(block, scope.again, scope.span).capture = self.outer[scope]
        for carry in scope.carries:
            self._tap(block, carry.next, carry.value.span).capture = self._scalar_of[carry.value]

    def _is_always_entered(self, loop: NestLoop) -> bool:
        start, stop = [bound.constant for bound in loop.bounds] or (0, loop.step)
        return bool(loop.guard.constant) and start is not None and stop is not None and (stop - start) * loop.step > 0

    def _issue(self, dfg: Dfg, scope: NestLoop | None, guard: Fixed = ONE) -> list[Control]:
        if not dfg.nodes:
            return []
        self.dfgs[dfg] = scope
        return [RunContext(len(self.dfgs) - 1, guard)]

    def _counter(self, loop: NestLoop) -> LoopRange | None:
        if not loop.bounds:
            return None
        start, stop = (self._fixed(bound, loop.span) for bound in loop.bounds)
        return LoopRange(start, stop, self._fitting(loop.step, loop.span))

    def _outer(self, loop: NestLoop) -> OuterLoop:
        scalar = self.outer[loop] = self._scalar("int")
        if loop.bounds:
            self._scalar_of[loop.index] = scalar
        guard, carries = self._fixed(loop.guard, loop.span), tuple(self._scalar_of[each.value] for each in loop.carries)
        return OuterLoop(loop.number, guard, self._counter(loop), scalar, self._scope(loop), carries)

    def _block(self, items: list[Item]) -> Dfg:
        line = next((item.span.line for item in items if item.span.line), 0)
        dfg = Dfg(f"code at line {line}" if line else "code", ONCE)
        self._fill(dfg, items, None, set())
        return dfg

    def _pipeline(self, loop: NestLoop) -> list[Control]:
        """A carry is read from a stand-in, until the instruction that gives its next value is known."""
        items, name = self._steps[loop], f"loop at line {loop.span.line}" if loop.span.line else "loop"
        packed = self._choose_packed(loop, items)
        dfg = Dfg(name, self._counter(loop), loop.number, self._target.lanes if packed else 1)
        for carry in loop.carries:
            first = self._fixed(carry.value if carry.value in self._scalar_of else carry.init, loop.span)
            self._carried[carry.value] = Wire(DfgNode([]), 1, first, carry.variable)
        self._fill(dfg, items, loop, packed)
        stop = self._tap(dfg, loop.again, loop.span) if loop.again else None
        givers = {self._carried[each.value].node: self._giver(dfg, each) for each in loop.carries}
        for _, inputs in (cell for node in dfg.nodes for cell in node.cells):
            inputs[:] = [e._replace(node=givers.get(e.node, e.node)) if isinstance(e, Wire) else e for e in inputs]
        if stop:
            stop.stops = True
            effects = [node for node in dfg.nodes if node.capture is not None or node.op in ("store", "check")]
            dfg.orders += [Precedence(stop, node, 1, 1, "the loop's condition") for node in effects]
        return self._issue(dfg, loop, self._fixed(loop.guard, loop.span))

    def _giver(self, dfg: Dfg, carry: NestCarry) -> DfgNode:
        """The instruction behind a carry's next value, which is captured too if anything later reads it. A capture
        waits for an open loop's condition, so there a copy does the waiting and the recurrence runs ahead."""
        source, span = self._input(dfg, carry.next, carry.value.span), carry.value.span
        direct = isinstance(source, Wire) and not source.distance
        giver = source.node if direct and isinstance(source, Wire) else self._tap(dfg, carry.next, span)
        if carry.final in self._read:
            if carry.final not in self._scalar_of:
                self._scalar_of[carry.final] = self._scalar(carry.final.kind, carry.variable)
            tap = self._tap(dfg, carry.next, span, fresh=dfg.counter is None) if direct else giver
            tap.capture = self._scalar_of[carry.final]
        return giver

    def _fill(self, dfg: Dfg, items: list[Item], loop: NestLoop | None, packed: set[Item]) -> None:
        for item in items:
            cell, reads = self._cell(item)
            inputs = [self._input(dfg, value, item.span) for value in reads]
            for place, value in enumerate(reads):
                if value in packed and item not in packed:
                    inputs[place] = Wire(dfg.add(CgraCell("lanesum", (), item.span), [inputs[place]], packed=True))
            self._made[item] = dfg, dfg.add(cell, inputs, item in packed)
        accesses = list(filter(is_access, items))
        for earlier, later, distance in conflicts(accesses, self._addresses, loop):
            nodes, why = (self._made[earlier][1], self._made[later][1]), f"the array {self._addresses[later].array}"
            dfg.orders.append(Precedence(*nodes, distance // dfg.lanes, int(isinstance(earlier, Put)), why))

    def _cell(self, item: Item) -> tuple[CgraCell, tuple[NestValue, ...]]:
        assert not isinstance(item, NestLoop)
        if isinstance(item, Assertion):
            return CgraCell("check", (), item.span, message=item.message), (item.condition,)
        op, reads = ("store", (*item.index, item.value, item.guard)) if isinstance(item, Put) else (item.op, item.args)
        if is_access(item):
            address = self._addresses[item]
            return CgraCell(op, (), item.span, address.array, self._fitting(address.offset, item.span)), reads
        return CgraCell(op, (), item.span), reads
