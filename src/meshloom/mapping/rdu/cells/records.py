"""Writes a timed datapath as a `Compute`."""

from collections.abc import Mapping

from meshloom.design import cells
from meshloom.design.cells import Operand, Position, Share, Step
from meshloom.ir.affine import Affine
from meshloom.mapping.lowering.nest import Assertion, Item, NestCarry, NestLoop, NestValue, Put, is_access
from meshloom.mapping.rdu.cells.modulo_schedule import Timetable
from meshloom.mapping.rdu.cells.wires import Wires


def compute(
    table: Timetable,
    wires: Wires,
    shares: Mapping[NestLoop, Share],
    outputs: Mapping[str, NestValue],
    width: int,
    fixed: dict[str, int],
) -> cells.Compute:
    path = table.path
    sources = {name: path.source(value) for name, value in outputs.items()}
    return cells.Compute(
        _StepWriter(table, wires, shares).block(None),
        width,
        table.bounds[None].ii,
        table.latency,
        tuple(send for send in wires.sends if send.unit in path.units),
        tuple(path.views),
        tuple(cells.Output(name, outputs[name].kind, cells.Local(at.id), at.unit) for name, at in sources.items()),
        fixed,
        tuple(path.partners.items()),
    )


class _StepWriter:
    def __init__(self, table: Timetable, wires: Wires, shares: Mapping[NestLoop, Share]) -> None:
        self.table = table
        self.path = table.path
        self.partition = table.partition
        self.wires = wires
        self.shares = shares

    def operand(self, value: NestValue, item: Item, unit: int) -> Operand:
        if value.op == "const":
            return cells.Immediate(value.detail)
        if value.op == "argument":
            return cells.Argument(value.detail, value.kind)
        if value.op == "index":
            return cells.Index(value.detail.number)
        value = self.partition.order.delivered(item, value)
        source = self.path.source(value)
        if source.unit == unit:
            return cells.Local(source.id)
        return self.wires.arrivals[source.id, self.partition.network(value, item), unit].input

    def linear(self, value: NestValue, item: Item, unit: int) -> Position:
        form = self.partition.forms.of(value)
        return Affine(form.const, tuple((self.operand(term, item, unit), each) for term, each in form.terms))

    def block(self, scope: NestLoop | None) -> tuple[Step, ...]:
        steps: list[Step] = []
        for item in self.partition.steps[scope]:
            if isinstance(item, NestLoop):
                steps.append(self.loop(item))
            elif is_access(item):
                steps += [self.access(item, place.view, place.unit) for place in self.path.places[item]]
            else:
                assert not isinstance(item, Put)
                steps.append(self.work(item))
        return tuple(steps)

    def access(self, item: Put | NestValue, view: int, unit: int) -> Step:
        time = self.table.time[item, unit]
        index = tuple(self.linear(each, item, unit) for each in (item.index if isinstance(item, Put) else item.args))
        if isinstance(item, NestValue):
            fill = None if item.fill is None else cells.Immediate(item.fill)
            return cells.Read(self.path.ids[item], view, index, unit, time, item.span, fill)
        value, guard = (self.operand(each, item, unit) for each in (item.value, item.guard))
        return cells.Write(view, index, value, guard, unit, time, item.span)

    def work(self, item: NestValue | Assertion) -> Step:
        unit, stage = self.path.pcu[item], self.partition.stage[item]
        place = unit, stage, self.table.time[self.table.events(item)[0]] + stage, item.span
        args = tuple(self.operand(value, item, unit) for value in self.partition.order.reads(item))
        if isinstance(item, Assertion):
            return cells.Require(args[0], item.message, *place)
        if item.op == "fold":
            return cells.Fold(self.path.ids[item], item.detail[0], args, item.detail[1], *place)
        return cells.Cell(self.path.ids[item], self.partition.order.operation(item)[0], args, *place)

    def carry(self, carry: NestCarry) -> cells.Carry:
        ids, unit = self.path.ids, self.path.pcu[carry.next]
        return cells.Carry(
            ids[carry.value],
            ids[carry.final],
            carry.value.kind,
            self.operand(carry.init, carry.next, unit),
            cells.Local(ids[carry.next]),
            unit,
            self.table.time[carry.value],
            carry.value.span,
            carry in self.partition.accumulators,
            carry.variable,
            carry.role,
        )

    def loop(self, loop: NestLoop) -> Step:
        sequencer = self.path.sequencers.get(loop)
        unit = sequencer.unit if sequencer else -1
        guard, carries = self.operand(loop.guard, loop, unit), tuple(map(self.carry, loop.carries))
        rest = carries, self.block(loop), self.table.bounds[loop].ii, self.table.time[loop], loop.span
        if loop.again:
            return cells.Repeat(loop.number, guard, self.operand(loop.again, loop, unit), *rest, sequencer)
        start, stop = (self.linear(bound, loop, unit) for bound in loop.bounds)
        lanes = self.partition.lanes.get(loop.number, 1)
        return cells.Count(loop.number, start, stop, loop.step, guard, *rest, lanes, self.shares.get(loop), sequencer)
