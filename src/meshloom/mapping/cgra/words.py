"""Schedules the dataflow graph of one context, and writes it as configuration words."""

from collections import defaultdict
from contextlib import suppress

from msgspec.structs import replace

from meshloom.cost.activity.cgra import context_events
from meshloom.cost.objective import Objective
from meshloom.design.cgra import Bounds, CgraOperand, Context, Fixed, Instruction, LoopCounts, Place, Word
from meshloom.errors import Refused
from meshloom.ir.workload import Options
from meshloom.mapping.cgra.dfg import CellInput, Dfg
from meshloom.mapping.cgra.problem import ModuloMapping, ModuloProblem
from meshloom.mapping.cgra.scheduler import schedule
from meshloom.target.cgra import Cgra

RESTARTS = 6

MovesByWord = dict[tuple[int, int], list[tuple[Place, Place]]]


def configure(
    dfg: Dfg, problem: ModuloProblem, trip_counts: LoopCounts, target: Cgra, options: Options
) -> tuple[Context, Bounds]:
    """Schedules of one II differ in their routes and their length. Where energy counts, several are priced."""
    found, objective = [_scheduled(dfg, problem, target, options.seed)], Objective(target, options.minimize)
    if objective.is_time:
        return found[0]
    for restart in range(1, RESTARTS):
        with suppress(Refused):
            found.append(_scheduled(dfg, problem, target, options.seed + restart))
    return min(
        found,
        key=lambda each: objective.cost(each[0].cycles(trip_counts), context_events(each[0], trip_counts, target)),
    )


def _scheduled(dfg: Dfg, problem: ModuloProblem, target: Cgra, seed: int) -> tuple[Context, Bounds]:
    mapping, bounds = schedule(problem, target, seed, f"the {dfg.name}")
    cycle = {dfg.nodes[task] for task in problem.recurrence[1]}
    causes = [wire.variable for node in dfg.nodes if node in cycle for wire in node.wires if wire.node in cycle]
    causes += [order.why for order in dfg.orders if order.distance and {order.earlier, order.later} <= cycle]
    line = max((cell.span.line for node in cycle for cell, _ in node.cells), default=0)
    carried = " and ".join(dict.fromkeys(filter(None, causes))) + (f" on line {line}" if line else "")
    return _context(dfg, problem, mapping), replace(bounds, carried=carried)


def _context(dfg: Dfg, problem: ModuloProblem, mapping: ModuloMapping) -> Context:
    ii, number = mapping.ii, {node: task for task, node in enumerate(dfg.nodes)}
    places, moves = _route(problem, mapping)

    def operand(source: CellInput, site: int, time: int) -> CgraOperand:
        if isinstance(source, Fixed):
            return CgraOperand(fixed=source)
        return CgraOperand(
            places[number[source.node], site, time + source.distance * ii], source.first, source.variable
        )

    instructions = {}
    for node, site, time in zip(dfg.nodes, mapping.sites, mapping.times, strict=True):
        cells = tuple(
            replace(cell, operands=tuple(operand(each, site, time) for each in inputs)) for cell, inputs in node.cells
        )
        instructions[site, time % ii] = Instruction(
            time // ii, cells, node.capture, node.stops, node.packed, node.number
        )
    words = tuple(Word(*at, instructions.get(at), tuple(moves.get(at, ()))) for at in sorted({*instructions, *moves}))
    return Context(dfg.name, ii, problem.length(mapping.times), dfg.counter, words, dfg.loop, dfg.lanes)


def _route(problem: ModuloProblem, mapping: ModuloMapping) -> tuple[dict[tuple[int, int, int], Place], MovesByWord]:
    """Where each task's result is, by element and cycle, and the moves that take it there. A waiting value stays in
    its register for as long as no other has that register in the slot."""
    places: dict[tuple[int, int, int], Place] = {}
    moves: MovesByWord = defaultdict(list)
    taken: dict[tuple[int, int], set[int]] = defaultdict(set)
    for task, (site, start, tree) in enumerate(zip(mapping.sites, mapping.times, mapping.routes, strict=True)):
        latency = problem.tasks[task].latency
        places[task, site, start + latency - 1] = Place("result", latency)
        for time, here, there in sorted(tree):
            source, word = places[task, here, time], (here, time % mapping.ii)
            if here != there:
                moves[word].append((Place("link", there), source))
                places[task, there, time + 1] = Place("link", here)
                continue
            register = source
            if source.kind != "register" or source.number in taken[word]:
                register = Place("register", min(set(range(len(taken[word]) + 1)) - taken[word]))
                moves[word].append((register, source))
            taken[word].add(register.number)
            places[task, here, time + 1] = register
    return places, moves
