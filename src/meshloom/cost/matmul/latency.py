"""The fixed delays of a product's stages: guessed before placement, and read from the routes after it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from meshloom.cost.links import chain_latency, move_latency, net_latency
from meshloom.cost.matmul.homes import busiest_unit, chain, most_streams
from meshloom.cost.matmul.problem import Many, MatmulProblem, Tiling, Units
from meshloom.cost.traffic import preloaded_bursts, window_bursts
from meshloom.design.access import Pin
from meshloom.design.blocks import Move, Product
from meshloom.design.design import Phase
from meshloom.design.gemm_schedule import GemmSchedule
from meshloom.design.program import leaves
from meshloom.design.roles import LINES
from meshloom.design.wiring import Wiring


@dataclass(frozen=True)
class Latencies:
    """Cycles from the end of a load, a product or a store until the next stage may start, and of a credit's way
    back. `bursts` are those of one pass over each operand, where a built design has been counted."""

    load: Many
    product: Many
    funnel: Many
    store: Many
    credit: Many
    spill: Many
    leads: Mapping[str, Many]
    """How much shorter than `load` A's and B's own latencies are, where they come from different tiers."""
    lines: Many = 0
    """From the end of a fill to the end of a load that reads what it brought, less the time that both stream."""
    doubt: float = 0.0
    """A load that a store only just catches is held up for most of that store. Before placement, a load that would
    get clear by less than this share of its time is taken to be caught."""
    bursts: dict[str, Many] = field(default_factory=dict)


def _access(problem: MatmulProblem, s: GemmSchedule, units: Units, name: str) -> Many:
    """The latency of writing a result, or of reading another operand, where it lives."""
    target = problem.target
    if dram := target.drams.get(problem.tiers[name]):
        return dram.write_latency if name in problem.results else dram.read_latency
    return 1 if name in problem.results else chain_latency(target, chain(problem, s, units, name))


def _read(problem: MatmulProblem, s: GemmSchedule, units: Units) -> Many:
    return np.maximum(_access(problem, s, units, "A"), _access(problem, s, units, "B"))


def _leads(problem: MatmulProblem, s: GemmSchedule, units: Units) -> dict[str, Many]:
    reads = {name: _access(problem, s, units, name) for name in "AB"} | (
        {"A": problem.target.pmu.stages} if problem.lines else {}
    )
    return {name: np.maximum(reads["A"], reads["B"]) - read for name, read in reads.items()}


def unplaced(problem: MatmulProblem, s: GemmSchedule) -> Latencies:
    """Latencies before placement: a net is taken to cross the patch of mesh that the grid fills, and much of the
    chip where the address generators of one edge are too few."""
    target = problem.target
    units = Units(problem, s)
    across = target.mesh.cols * (2 * units.ags > target.ag.count)
    hops = np.maximum(1 + np.sqrt(2 * units.multipliers), 0.6 * across)
    token = hops + target.timing.handover_cycles
    read, write = _read(problem, s, units), _access(problem, s, units, "C")
    product = target.pmu.stages + hops + 0.3 * across + s.groups * (target.pcu.stages + 2) + 1
    funnel = s.funnels * (target.pmu.stages + 7 + target.timing.handover_cycles)
    fetches = 1 - s.holds * (problem.held.keys() == set(problem.extras))
    cells = ((target.pcu.stages + 2) * problem.epilogue.depth - 2 + read * fetches) * bool(problem.epilogue.cells)
    store = target.pmu.stages + hops / 2 + write + cells
    load = read + hops + 1 + token
    lines = load + target.pmu.stages + hops
    return Latencies(
        load, product + token / 2, funnel, store, hops, product + 1, _leads(problem, s, units), lines, doubt=0.15
    )


def routed(problem: MatmulProblem, phase: Phase, s: GemmSchedule, wiring: Wiring) -> Latencies:
    """The latencies of the design's own routes, and the bursts of its own addresses."""
    target, drivers = problem.target, wiring.drivers["vector"]
    handover, units = target.timing.handover_cycles, Units(problem, s)

    def hops(pins: Iterable[Pin]) -> int:
        return max((drivers[pin].hops for pin in pins if pin in drivers), default=0)

    def longest(levels: Iterable[int], operand: str = "") -> int:
        """Of the tokens that stages of these levels send, for any buffers or for an `operand`'s."""
        chosen, channels = set(levels), (each for each in phase.channels if each.buffers[0].startswith(operand))
        tokens = (each.token for each in channels if phase.stages[each.writer].level in chosen)
        return max((net_latency(wiring, token) for token in tokens), default=0)

    multiply = next(op for op in phase.ops if isinstance(op, Product))
    leaves_at: dict[int, int] = {}
    for each in multiply.multipliers:
        inputs = [drivers.get(Pin(each.unit, port)) for port in (*each.a, *each.b, each.addend) if port is not None]
        arrivals = [leaves_at.get(driver.pin.unit, target.pmu.stages) + driver.hops for driver in inputs if driver]
        leaves_at[each.unit] = max(arrivals, default=0) + target.pcu.stages
    drains = [drivers[write.pin] for write in multiply.writes if write.pin in drivers]
    product = 1 + max((leaves_at.get(driver.pin.unit, 0) + driver.hops for driver in drains), default=0)

    stores = (leaves(stage.program) for stage in phase.stages if stage.level == 2 + s.funnels)
    moves = (next(op for op in ops if isinstance(op, Move)) for ops in stores)
    access = {name: int(_access(problem, s, units, name)) for name in problem.windows}
    store = max(move_latency(move, wiring, target, access) for move in moves)
    funnel = sum(
        target.pmu.stages
        + 1
        + handover
        + longest([level])
        + hops(
            Pin(stage.units[1], port)
            for stage in phase.stages
            if stage.level == level
            for port in range(problem.widest_funnel)
        )
        for level in range(2, 2 + s.funnels)
    )
    load, leads = int(_read(problem, s, units)) + 2 * longest([0]), _leads(problem, s, units)
    if problem.tiers["A"] != problem.tiers["B"] and not problem.lines:
        ways = {name: access[name] + 2 * longest([0], name) for name in "AB"}
        load = max(ways.values())
        leads = {name: load - way for name, way in ways.items()}
    return Latencies(
        load=load + 1 + handover,
        product=product + longest([1]) + handover,
        funnel=funnel,
        store=store,
        credit=longest([0]),
        spill=product + 1,
        leads=leads,
        lines=_access(problem, s, units, "A") + _through_lines(problem, phase, wiring),
        bursts=_bursts(problem, phase, s),
    )


def _through_lines(problem: MatmulProblem, phase: Phase, wiring: Wiring) -> int:
    """The longest way of a block and its token into a line buffer, and on into a feed buffer."""
    target, units = problem.target, {buffer.name: len(buffer.units) for buffer in phase.buffers}
    onward = {each.writer: net_latency(wiring, each.token) for each in phase.channels}
    ways = (
        2 * (net_latency(wiring, each.token) + onward[reader]) + (target.pmu.stages + 2) * units[each.buffers[0]]
        for each in phase.channels
        if each.buffers[0].endswith(LINES)
        for reader in each.readers
    )
    return 2 * target.timing.handover_cycles + max(ways, default=0)


def _bursts(problem: MatmulProblem, phase: Phase, s: GemmSchedule) -> dict[str, float]:
    """Of one pass over each operand that is read from its tier, and as "lines" of one pass to fill A's line buffers.
    So many of A's as "busiest" leave one unit. "preloaded" is the share of a pass over B that earlier calls load."""
    operands = {name: name.partition(LINES)[0] for name in phase.windows}
    issued = window_bursts(phase, {name: problem.source_words(operands[name]) for name in phase.windows})
    copies = Tiling(problem.gemm, s).copies
    bursts = {operands[name]: count / int(copies.get(name, 1)) for name, count in issued.items()}
    if s.b_preloaded:
        bursts["preloaded"] = preloaded_bursts(phase, problem.source_words("B")) / bursts["B"]
    if problem.lines:
        passes = int(copies["A"]) if s.outer_b else 1
        bands = {name: count / passes for name, count in issued.items() if operands[name] == "A"}
        bursts |= {"lines": sum(bands.values()), "busiest": busiest_unit(problem, phase, bands)}
        del bursts["A"]
    elif most_streams(problem, "A") > 1:
        bursts["busiest"] = busiest_unit(problem, phase, {"A": bursts["A"]})
    return bursts
