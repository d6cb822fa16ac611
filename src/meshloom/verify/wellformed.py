"""A design names only what exists, so that the other checkers can index it without looking first."""

from collections import Counter
from collections.abc import Iterable, Sized
from itertools import groupby
from math import prod

import msgspec

from meshloom.design.access import Access, Pin, Range
from meshloom.design.blocks import Move, Product, RowFold, StreamCells
from meshloom.design.cells import Index, Input, Local
from meshloom.design.design import FORMAT, Design, Phase
from meshloom.design.program import Loop, Op, Signal, Wait, When
from meshloom.design.tensix_groups import GroupSchedule
from meshloom.ir import walk
from meshloom.ir.function import Apply, Assign, For, Function, Load, Store, Var
from meshloom.ir.gemm import Gemm
from meshloom.ir.layout import Layout
from meshloom.ir.ops import IDENTITIES, OPS
from meshloom.verify.findings import Findings, Refuted, blaming, require
from meshloom.verify.iteration_domain import accesses
from meshloom.verify.operations import reach

MAX_NESTING = 32
MAX_RANK = 16
MAX_COUNT = 2**63


def check(design: Design, findings: Findings) -> None:
    require(design.format == FORMAT, f"the design's format is not {FORMAT}")
    require(design.phases, "the design has no phase")
    if isinstance(design.workload, Gemm):
        _product(design, design.workload)
    elif isinstance(design.workload, Function):
        check_function(design.workload)
    _distinct("tensors", (tensor.name for tensor in design.tensors))
    for tensor in design.tensors:
        require(_is_shape(tensor.shape, least=0), f"tensor '{tensor.name}' has an impossible shape")
    for phase in design.phases:
        require(phase.regions, "a phase has no region")
        if isinstance(design.workload, Function):
            ops = phase.ops
            require(not any(access.gather for op in ops for access, _ in accesses(op)), "a function's design gathers")
        _netlist(design, phase)
        ranks = _memories(design, phase)
        _channels(phase)
        for number, stage in enumerate(phase.stages):
            require(_indexes(stage.units, phase.units), f"stage '{stage.name}' is on a unit that does not exist")
            with blaming(f"stage '{stage.name}'"):
                _program(stage.program, phase, number, ranks, frozenset(), 0)
        findings.steps += len(phase.units) + len(phase.nets) + len(phase.buffers) + len(phase.stages)


def _product(design: Design, gemm: Gemm) -> None:
    try:
        msgspec.msgpack.encode(design)
    except OverflowError:
        raise Refuted("the design holds a number wider than 64 bits") from None
    for operand in gemm.storage.values():
        _layout(operand.layout)


def check_function(function: Function) -> None:
    ranks = {array.name: len(array.shape) for array in function.arrays}
    _distinct(
        "parameters or arrays", [each.name for each in function.scalars] + [each.name for each in function.arrays]
    )
    require(all(_is_shape(array.shape, least=0) for array in function.arrays), "an array has an impossible shape")
    variables = {scalar.name for scalar in function.scalars} | walk.writes(function.body)
    for result in function.results:
        known = (result.name in variables or result.name in ranks) and result.length in (None, *variables)
        require(known, f"the function returns '{result.name}', which it does not have")
    for statement in walk.statements(function.body):
        require(not isinstance(statement, For) or statement.step, "a loop of the function has a step of 0")
        given = statement.target if isinstance(statement, Assign) else None
        given = Var(statement.var, "int") if isinstance(statement, For) else given
        for part in (statement, given, *walk.parts(*walk.operands(statement))):
            if isinstance(part, Var) and part.name in ranks:
                raise Refuted(f"the function uses the array '{part.name}' as a number")
            if isinstance(part, Apply) and (part.op not in OPS or len(part.args) != len(OPS[part.op].takes)):
                raise Refuted(f"the function applies '{part.op}' to {len(part.args)} operands, which means nothing")
            if isinstance(part, Load | Store) and ranks.get(part.array) != len(part.index):
                raise Refuted(f"the function has no array '{part.array}' with {len(part.index)} axes")


def _indexes(numbers: Iterable[int], table: Sized) -> bool:
    size = len(table)
    return all(0 <= number < size for number in numbers)


def _is_shape(shape: tuple[int, ...], least: int = 1) -> bool:
    return not shape or (len(shape) <= MAX_RANK and least <= min(shape) and max(shape) < MAX_COUNT)


def _distinct(what: str, names: Iterable[str]) -> None:
    for name, uses in Counter(names).items():
        require(uses == 1, f"two {what} are named '{name}'")


def _is_pin(pin: Pin, phase: Phase) -> bool:
    return 0 <= pin.unit < len(phase.units) and pin.port >= 0


def _netlist(design: Design, phase: Phase) -> None:
    graph = design.target.graph
    for unit in phase.units:
        require(0 <= unit.site < len(graph.sites), f"unit '{unit.name}' is on no site of the target")
    for net in phase.nets:
        require(net.network in graph.capacity, f"net '{net.name}' is on a network that the target lacks")
        require(net.leaves, f"net '{net.name}' has no leaf")
        for pin in (net.root, *net.leaves):
            if not _is_pin(pin, phase):
                raise Refuted(f"net '{net.name}' has a pin that does not exist")


def _memories(design: Design, phase: Phase) -> dict[str, int]:
    """The rank of each memory that a box may name."""
    _distinct("buffers", (buffer.name for buffer in phase.buffers))
    shapes = {tensor.name: tensor.shape for tensor in design.tensors}
    ranks = {name: len(shape) for name, shape in shapes.items()}
    for name, layout in phase.windows.items():
        require(layout.tensor in shapes, f"window '{name}' is over a tensor that does not exist")
        _layout(layout)
        require(_stays_inside(layout, prod(shapes[layout.tensor])), f"window '{name}' runs outside its tensor")
    for buffer in phase.buffers:
        sizes = (buffer.depth, *buffer.banking)
        require(_is_shape(buffer.shape) and _is_shape(sizes), f"buffer '{buffer.name}' has an impossible size")
        require(buffer.units and _indexes(buffer.units, phase.units), f"buffer '{buffer.name}' is in no unit")
        require(len(set(buffer.units)) == len(buffer.units), f"buffer '{buffer.name}' lists a unit twice")
        require(buffer.name in ranks or buffer.name not in phase.windows, f"'{buffer.name}' is a buffer and a window")
        ranks.setdefault(buffer.name, len(buffer.shape))
    return ranks | {name: len(layout.axes) for name, layout in phase.windows.items()}


def _layout(layout: Layout) -> None:
    digits = layout.digits
    require(
        len(layout.axes) <= MAX_RANK
        and _is_shape(tuple(digit.size for digit in digits), least=0)
        and all(-1 <= digit.border < len(layout.borders) for digit in digits),
        f"a layout of '{layout.tensor}' has an impossible digit",
    )


def _stays_inside(layout: Layout, size: int) -> bool:
    """A layout with borders reaches past its tensor by design, where it reads zeros."""
    if layout.borders or 0 in layout.shape:
        return True
    return reach(layout).start >= 0 and reach(layout).stop <= size


def _channels(phase: Phase) -> None:
    buffers = {buffer.name for buffer in phase.buffers}
    for channel in phase.channels:
        name = f"channel '{channel.name}'"
        require(channel.readers, f"{name} has no reader")
        require(_indexes((channel.writer, *channel.readers), phase.stages), f"{name} has an end that is no stage")
        require(len(set(channel.readers)) == len(channel.readers), f"{name} lists a reader twice")
        require(buffers.issuperset(channel.buffers), f"{name} orders a buffer that does not exist")
        require(0 <= channel.credits < MAX_COUNT, f"{name} starts with an impossible number of credits")
        nets = [net for net in (channel.token, channel.credit) if net is not None]
        require(_indexes(nets, phase.nets), f"{name} is carried by a net that does not exist")


def _program(
    body: tuple[Op, ...], phase: Phase, stage: int, ranks: dict[str, int], scope: frozenset[str], depth: int
) -> None:
    require(depth <= MAX_NESTING, f"nests more than {MAX_NESTING} deep")
    for op in body:
        match op:
            case Loop():
                require(op.counter not in scope, f"has counter '{op.counter}' inside a loop of the same name")
                require(0 <= op.count < MAX_COUNT, f"runs counter '{op.counter}' an impossible number of times")
                require(not op.guards or isinstance(phase.schedule, GroupSchedule), "guards a loop outside a group")
                _program(op.body, phase, stage, ranks, scope | {op.counter}, depth + 1)
            case When():
                _condition(op.range, scope)
                _program(op.body, phase, stage, ranks, scope, depth + 1)
            case Wait() | Signal():
                _handshake(op, phase, stage)
            case Move():
                _move(op, phase, scope)
            case Product():
                _multipliers(op, phase, scope)
        for access, writing in accesses(op):
            require(not access.gather or (isinstance(op, Move) and not writing), "gathers other than for a move")
            _access(access, phase, ranks, scope)


def _condition(condition: Range | None, scope: frozenset[str]) -> None:
    if condition is not None and condition.counter not in scope:
        raise Refuted(f"tests counter '{condition.counter}' outside its loop")


def _handshake(op: Wait | Signal, phase: Phase, stage: int) -> None:
    require(0 <= op.channel < len(phase.channels), "uses a channel that does not exist")
    channel = phase.channels[op.channel]
    require(0 < op.count < MAX_COUNT, f"passes an impossible number of {op.side}s on channel '{channel.name}'")
    as_writer = isinstance(op, Wait) == (op.side == "credit")
    if not (stage == channel.writer if as_writer else stage in channel.readers):
        raise Refuted(f"acts as the {'writer' if as_writer else 'reader'} of channel '{channel.name}', which it is not")


def _move(move: Move, phase: Phase, scope: frozenset[str]) -> None:
    require(move.reads and move.writes, "has a move with no read or no write")
    require(0 < move.lanes < MAX_COUNT, "moves over an impossible number of lanes")
    if move.through:
        _stream_cells(move.through, phase, scope)


def _stream_cells(through: StreamCells, phase: Phase, scope: frozenset[str]) -> None:
    require(through.cells and _indexes(through.units, phase.units), "moves through a unit that does not exist")
    runs = [unit for unit, _ in groupby(cell.unit for cell in through.cells)]
    require(len(runs) == len(through.units), "lists a unit's cells apart")
    require(through.width in (32, 64), "has cells of an impossible width")
    makers: dict[int, int] = {}
    for cell in through.cells:
        require(cell.op in OPS or cell.op == "copy", f"has a cell with the unknown operation '{cell.op}'")
        operands = len(OPS[cell.op].takes) if cell.op in OPS else 1
        if isinstance(cell, RowFold):
            require(cell.op in IDENTITIES and OPS[cell.op].gives == "float", f"cannot fold rows by '{cell.op}'")
            operands = 1
        require(len(cell.args) == operands, f"gives '{cell.op}' the wrong number of operands")
        require(
            cell.id not in makers and (isinstance(cell, RowFold) or cell.time == cell.stage),
            f"has cell {cell.id} twice, or out of time",
        )
        for arg in cell.args:
            match arg:
                case Local(id):
                    require(makers.get(id) == cell.unit, f"uses value {id} before its unit has it")
                case Input(network, port, word):
                    require((network, word) == ("vector", 0) and port >= 0, "has a cell with an impossible input")
                case Index(number):
                    require(_indexes([number], through.positions), "has a cell that reads a position that it lacks")
        makers[cell.id] = cell.unit
    for send in through.sends:
        own = send.network == "vector" and [makers.get(value) for value in send.values] == [send.unit]
        require(own, "sends a value that its unit does not make")
    require(len({(send.unit, send.port) for send in through.sends}) == len(through.sends), "sends twice on one port")
    for position in through.positions:
        _layout(position.layout)
        counters = {counter for axis in position.origin for counter, _ in axis.terms}
        require(len(position.origin) == len(position.layout.axes) == 3 and counters <= scope, "has a lost position")


def _multipliers(product: Product, phase: Phase, scope: frozenset[str]) -> None:
    require(product.multipliers and product.writes, "has a product with no multiplier or no write")
    require(_is_shape(product.lanes), "multiplies over an impossible number of lanes")
    require(0 <= product.skip < MAX_COUNT, "skips an impossible number of steps")
    _condition(product.drain, scope)
    _condition(product.short, scope)
    for unit in product.multipliers:
        ports = (*unit.a, *unit.b, unit.addend or 0)
        require(0 <= unit.unit < len(phase.units), "multiplies on a unit that does not exist")
        require(unit.a and unit.b and min(ports) >= 0, "has a multiplier that lacks a port")
    for access, _ in accesses(product):
        require(len(access.box.extent) == 3, f"multiplies a box of '{access.box.memory}' that has not three axes")


def _access(access: Access, phase: Phase, ranks: dict[str, int], scope: frozenset[str]) -> None:
    box = access.box
    if box.memory not in ranks:
        raise Refuted(f"names the memory '{box.memory}', which does not exist")
    if not len(box.origin) == len(box.extent) == ranks[box.memory] or len(access.offset) not in (0, len(box.extent)):
        raise Refuted(f"has a box with another rank than '{box.memory}'")
    if not (_is_shape(box.extent) and _is_shape(access.offset, least=0)):
        raise Refuted(f"has a box of '{box.memory}' with an impossible size")
    if not _is_pin(access.pin, phase):
        raise Refuted(f"reaches '{box.memory}' through a pin that does not exist")
    _condition(access.when, scope)
    addresses = [*box.origin, box.slot]
    if gather := access.gather:
        seen = gather.box.memory in phase.windows and ranks[gather.box.memory] == len(box.extent) == 3
        require(seen and box.memory not in phase.windows and 0 < gather.slots < MAX_COUNT, "has an impossible gather")
        _access(Access(gather.box, access.pin), phase, ranks, scope)
        addresses.append(gather.first)
    for address in addresses:
        for counter, _ in address.terms:
            if counter not in scope:
                raise Refuted(f"addresses '{box.memory}' with counter '{counter}' outside its loop")
