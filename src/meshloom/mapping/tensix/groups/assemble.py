"""Lays a group's plan out on the chip, and gives each engine its part of the program."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Literal

from msgspec.structs import replace

from meshloom.cost.tensix.overlap import batched
from meshloom.design.design import Phase
from meshloom.design.program import Loop, Op, leaves
from meshloom.design.tensix import Fanout, Math, Movement, NocBarrier
from meshloom.design.tensix_groups import CACHE_TILES, DstSweep, Gather, GroupSchedule, Hide, Scatter, Unpack, cache_of
from meshloom.ir.precision import Precision
from meshloom.mapping.tensix.groups.couriers import FirstBlock
from meshloom.mapping.tensix.groups.lowering import first_of
from meshloom.mapping.tensix.groups.plan import GroupPlan
from meshloom.mapping.tensix.wiring import CoreWiring, TeamCore, pop, push, receiving, reserve, sending, wait

_PROCESSORS: tuple[Literal[0, 1], ...] = (0, 1)


def assemble(plan: GroupPlan) -> Phase:
    lowering, sharing = plan.priced.lowering, plan.sharing
    terms, dimensions = lowering.terms, lowering.dimensions
    wiring = CoreWiring(terms.graph.name, terms.target, sharing.cores(terms.target))
    _add_buffers(wiring, plan)
    fanouts, receivers = _add_multicasts(wiring, plan)
    channels = [*lowering.writer.buffers, *(f"{name}.multicast" for name in lowering.writer.buffers)]
    compute = _taken(plan, lowering.program, lambda op: [] if isinstance(op, Gather | Scatter) else [op])
    steps = (step for op in leaves(lowering.program) if isinstance(op, DstSweep) for step in op.steps)
    placing = {name for step in steps if isinstance(step, Hide) for each in step.origin for name in each.unknowns}
    movement = cache(lambda processor, receives: _movement(plan, processor, receives))
    for unit, (core, engines) in enumerate(zip(wiring.cores, wiring.engines, strict=True)):
        firsts = _firsts(plan, core)
        math = Math(
            plan.priced.pricing.fidelity, Precision.Fp32, tuple(each for each in firsts.items() if each[0] in placing)
        )
        wiring.program(unit, engines.compute, (math, *compute), channels)
        for processor, stage in zip(_PROCESSORS, (engines.writer, engines.reader), strict=True):
            noc = _noc(plan, unit, processor)
            program, used = movement(processor, (unit, processor) in receivers)
            arguments = {name: first for name, first in firsts.items() if name in used}
            wiring.program(
                unit, stage, (Movement(processor, noc, arguments, fanouts.get((unit, processor))), *program), channels
            )
    blocks = tuple(block * (each < dimensions.tiled) for each, block in enumerate(plan.blocks))
    schedule = GroupSchedule(*terms.variables, dimensions.variables, blocks, plan.banked)
    return wiring.finish(schedule)


def first_blocks(plan: GroupPlan) -> Iterator[FirstBlock]:
    """Those that the plan leaves to its courier."""
    lowering, target = plan.priced.lowering, plan.priced.lowering.terms.target
    for name, (middle, _) in plan.early.rows.items():
        op, precision = plan.priced.transfers[name], lowering.writer.buffers[name].precision
        assert isinstance(op, Gather)
        for line in plan.sharing.lines(plan.sharing.along_row(op), target):
            values = dict.fromkeys(lowering.writer.loops, 0) | _firsts(plan, line[0])
            origin, slot = tuple(each.at(values) for each in op.origin), plan.shapes[name]
            sites, shares = (
                tuple(at.y * target.mesh.cols + at.x for at in line),
                (range(middle), range(middle, slot[0])),
            )
            yield from (
                FirstBlock(op, precision, slot, origin, sites, n, rows) for n, rows in enumerate(shares) if rows
            )


def _firsts(plan: GroupPlan, core: TeamCore) -> dict[str, int]:
    lowering, parts = plan.priced.lowering, plan.sharing.parts(core)
    return {first_of(each): lowering.first(each, parts[each], plan.counts[each]) for each in lowering.divisible}


def _noc(plan: GroupPlan, unit: int, processor: int) -> Literal[0, 1]:
    return _PROCESSORS[plan.reader_noc ^ (not processor) ^ (unit in plan.swapped)]


def _add_buffers(wiring: CoreWiring, plan: GroupPlan) -> None:
    transfers, slots = plan.priced.transfers, {move.buffer: move.slots for move in plan.moves}
    for name, buffer in plan.priced.lowering.writer.buffers.items():
        wiring.circular_buffer(name, buffer.precision, plan.shapes[name], slots.get(name, buffer.depth))
        for unit, (reader, compute, writer) in enumerate(wiring.engines):
            ends = compute, compute
            if name in transfers:
                mover = reader if plan.feeds[name].engine else writer
                ends = (mover, compute) if isinstance(transfers[name], Gather) else (compute, mover)
            wiring.channel(unit, name, *ends)
    for name in sorted({cache_of(plan.feeds[name].engine) for name, op in transfers.items() if op.cached}):
        wiring.circular_buffer(name, Precision.Bf16, (1, CACHE_TILES), 1)


def _add_multicasts(wiring: CoreWiring, plan: GroupPlan) -> tuple[dict[tuple[int, int], Fanout], set[tuple[int, int]]]:
    """The senders' fanouts and the receivers, by unit and processor."""
    fanouts, receivers = dict[tuple[int, int], Fanout](), set[tuple[int, int]]()
    for processor in _PROCESSORS:
        shared = [name for name, feed in plan.feeds.items() if feed.engine == processor and feed.sharers > 1]
        if not shared:
            continue
        gather = plan.priced.transfers[shared[0]]
        assert isinstance(gather, Gather)
        for line in wiring.lines(bool(plan.sharing.along_row(gather))):
            ends = {unit: (wiring.engines[unit][0 if processor else 2], _noc(plan, unit, processor)) for unit in line}
            fanouts[line[0], processor] = wiring.multicast(shared[0], ends, shared)
            receivers.update((unit, processor) for unit in line[1:])
    return fanouts, receivers


def _movement(plan: GroupPlan, processor: int, receives: bool) -> tuple[tuple[Op, ...], set[str]]:
    """A movement engine's program, and the names that its addresses use."""
    buffers, unlanded = list(plan.priced.lowering.writer.buffers), list[Op]()
    unfinished = batched(plan.moves, plan.feeds)

    def moved(op: Op, names: set[str]) -> list[Op]:
        if not isinstance(op, Gather | Scatter) or op.buffer not in names or plan.feeds[op.buffer].engine != processor:
            return []
        own, handshake = buffers.index(op.buffer), buffers.index(op.buffer) + len(buffers)
        if isinstance(op, Scatter):
            return [wait(own), op, NocBarrier("flush"), pop(own)]
        if op.buffer in unfinished or (op.in_place and unlanded):
            unlanded.append(push(own))
            return [reserve(own), op]
        filling: list[Op] = [op, NocBarrier("read")]
        if plan.feeds[op.buffer].sharers > 1:
            received = [*receiving(handshake), *filling[1:] * bool(unlanded)]
            filling = received if receives else [*filling, *sending(op.buffer, handshake)]
        landed, unlanded[:] = [*unlanded], []
        return [reserve(own), *filling, *landed, push(own)]

    sends = not processor or any(feed.engine and feed.sharers > 1 for feed in plan.feeds.values())
    late = {move.buffer for move in plan.moves if move.is_late}
    first, last = (
        _taken(plan, plan.priced.lowering.program, partial(moved, names=each))
        for each in (plan.feeds.keys() - late, late)
    )
    program = (*first, *last, *[NocBarrier("all")] * sends)
    origins = (each for op in leaves(program) if isinstance(op, Gather | Scatter) for each in op.origin)
    return program, {name for origin in origins for name, _ in origin.terms}


def _taken(plan: GroupPlan, program: Iterable[Op], own: Callable[[Op], list[Op]]) -> list[Op]:
    """An engine's operations, in the loops that have any."""
    ops: list[Op] = []
    for op in program:
        if isinstance(op, Gather) and op.buffer in plan.preloaded:
            ops += own(replace(op, preloaded=True))
        elif isinstance(op, Gather | Scatter):
            ops += own(replace(op, plane=plan.planes.get(op.buffer, 0), in_place=op.buffer in plan.in_place))
        elif isinstance(op, DstSweep) and op.tilizes:
            steps = (replace(s, plane=plan.planes.get(s.buffer, 0)) if isinstance(s, Unpack) else s for s in op.steps)
            ops += own(replace(op, steps=tuple(steps)))
        elif isinstance(op, DstSweep) and op.flatten:
            ops += own(replace(op, plane=plan.planes.get(op.buffer, 0)))
        elif not isinstance(op, Loop):
            ops += own(op)
        elif body := _taken(plan, op.body, own):
            count = plan.counts[plan.priced.lowering.writer.loops[op.counter]]
            ops.append(Loop(op.counter, count, tuple(body), plan.guards.get(op.counter, ())))
    return ops
